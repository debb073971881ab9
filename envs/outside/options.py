"""An outside task's options: the factory's own, and the few that tell commrl how to adapt it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from commrl.core.errors import InputError
from commrl.core.reading import unrecorded
from commrl.core.settings import OpenSettings, checked_as, read_flag, setting
from commrl.envs.tasks.base import MAX_AGENTS, MAX_HORIZON

PREFIX = "commrl_"
_COUNT = re.compile(r"N|(n|num)_(\w*agents|good|adversaries|obstacles|packages|targets|units)")


@dataclass(frozen=True, kw_only=True)
class OutsideOptions(OpenSettings):
    """commrl's options for an outside task. Any other name goes to the task's factory.

    The `commrl_` prefix may be left out, unless the factory has a parameter of that name.
    """

    commrl_horizon: int | None = setting(
        None, "steps before an episode is truncated; none: its own limit", 1, MAX_HORIZON
    )
    commrl_teams: Any = setting(None, "each agent's team, as in [0, 0, 1]; none: as inferred")
    commrl_discrete: bool = setting(False, "use a VMAS scenario's discrete actions")
    commrl_image_side: int = setting(48, "larger images are shrunk to this many pixels", 10, 256)
    commrl_workers: int | None = setting(
        None, "processes that step it; none: if it is slow", 0, 1024
    )
    commrl_timeout: float = setting(300.0, "seconds that one reset or step may take", 0.01, 1e6)
    commrl_format_1: bool = setting(False, "lay out teams and state as a run of format 1 has them")


OURS = tuple(field.name.removeprefix(PREFIX) for field in fields(OutsideOptions))


class AdapterOptions:
    """Reads commrl's options by their short names, unless the factory has `named` the same."""

    def __init__(self, given: OutsideOptions, named: Collection[str]) -> None:
        self._given, self._named = given, named

    def __getattr__(self, name: str) -> Any:
        if name not in OURS:
            raise AttributeError(name)
        if name in self._named or not hasattr(self._given, name):
            return getattr(self._given, PREFIX + name)
        value = getattr(self._given, name)
        value = read_flag(value) if isinstance(value, str) else value
        return checked_as(self._given, PREFIX + name, value, f"env.{name}")

    def for_factory(self) -> dict[str, Any]:
        """The options to pass to the factory."""
        with unrecorded():
            names = [name for name in vars(self._given) if name.removeprefix(PREFIX) not in OURS]
            names += [name for name in OURS if name in self._named and hasattr(self._given, name)]
        arguments = {name: getattr(self._given, name) for name in names}
        # Refuse a huge team now. The simulator would build every agent before we could count them.
        for name, value in arguments.items():
            if _COUNT.fullmatch(name) and type(value) in (int, float) and value > MAX_AGENTS:
                raise InputError(f"env.{name} is {value:,.0f}, over the limit of {MAX_AGENTS:,}")
        return arguments


def from_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Migrate a format 1 run's options, which stored commrl's own without the prefix."""
    renamed = {(PREFIX + name if name in OURS else name): value for name, value in stored.items()}
    return renamed | {PREFIX + "format_1": True}
