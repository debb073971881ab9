"""An episode as an animation of who speaks, who listens and who is distrusted."""
