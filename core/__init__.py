"""The vocabulary that tasks and policies share: key names, settings and errors."""
