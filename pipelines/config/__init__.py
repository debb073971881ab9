"""A run's settings: what they are, and how defaults, presets, files and flags combine."""

from commrl.pipelines.config.resolve import given_names, read_toml, resolve
from commrl.pipelines.config.schema import Config

__all__ = ["Config", "given_names", "read_toml", "resolve"]
