"""The `commrl` command."""
