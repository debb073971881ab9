"""The rules of the built-in tasks, as batched tensor code."""
