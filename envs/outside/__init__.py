"""Environments that other libraries or users wrote, behind the keys of a built-in task."""
