"""Policies, losses, settings and the services of a run."""
