"""A run's settings: what they are, and how defaults, presets, files and flags combine."""

from commrl.pipelines.config.resolve import read_toml, resolve
from commrl.pipelines.config.schema import Config

__all__ = ["Config", "read_toml", "resolve"]
