"""One agent of a trained team, as models that run without commrl."""
