"""A battle as data: its options, and the checks on them. The built-in ones are in battles.toml."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

from commrl.core.errors import InputError, unknown_name
from commrl.core.settings import Settings, override, setting
from commrl.envs.tasks.base import MAX_HORIZON

SIDE = 32  # of the field
MAX_UNITS = 128  # on one side
MAX_REGIONS = 256
BOUNDS = ("x", "y", "y_minus_x", "x_plus_y")

# For each of BOUNDS, its lowest and highest value.
Region = tuple[tuple[float, float], ...]


@dataclass(frozen=True, kw_only=True)
class Unit(Settings):
    health: float = setting(1.0, "hit points", 1, 1e5)
    shield: float = setting(0.0, "points that take damage first, and grow back", 0, 1e5)
    armour: float = setting(0.0, "taken off what each hit does to health", 0, 1e5)
    regeneration: float = setting(0.0, "health regained a second", 0, 1e5)
    damage: float = setting(0.0, "of each hit", 0, 1e5)
    bonus: float = setting(0.0, "added to each hit on an armoured target", 0, 1e5)
    hits: int = setting(1, "in one attack", 1, 100)
    splash: float = setting(0.0, "length of a strip across the line of fire that is hit", 0, SIDE)
    healing: float = setting(0.0, "health given a second, in place of a weapon", 0, 1e5)
    range: float = setting(0.1, "of the weapon or the healing", 0.1, SIDE)
    cooldown: float = setting(1.0, "seconds between attacks", 0.125, 1000)
    cooldown_scale: float = setting(15.0, "divides the cooldown's ticks in the state", 1, 1e5)
    # At these limits a unit still cannot step through a wall.
    speed: float = setting(2.25, "distance a second", 0, 6)
    radius: float = setting(0.5, "of its body", 0.25, 1)
    armoured: bool = setting(False, "takes bonus damage")
    biological: bool = setting(True, "can be healed")
    hits_air: bool = setting(False, "can hit units that fly")
    moves: Literal["ground", "cliffs", "air"] = setting("ground", "what it can cross")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.damage) == bool(self.healing):
            raise InputError("a unit needs either damage or healing")


@dataclass(frozen=True, kw_only=True)
class CombatOptions(Settings):
    allies: str = setting("", "the agents, as in '2 stalker, 3 zealot'")
    enemies: str = setting("", "the scripted side, in the same form")
    horizon: int = setting(100, "steps before an episode is truncated", 1, MAX_HORIZON)
    sight: float = setting(9.0, "agents see units nearer than this", 0.1, 2 * SIDE)
    units: Any = setting(None, "kinds of your own: tables with a name and a unit's fields")
    ground: Any = setting(None, f"walkable regions: tables that bound {', '.join(BOUNDS)}")
    cliffs: Any = setting(None, "regions that only units that move over cliffs can cross")
    ally_start: Any = setting(None, "[x, y] round which the allies start")
    enemy_start: Any = setting(None, "[x, y] round which the enemies start")
    enemy_goal: Any = setting(None, "[x, y] to which they walk; none: the allies' start")
    enemy_hunts: bool = setting(False, "enemies make for the nearest ally, however far")
    enemy_rows: int | None = setting(None, "rows in which they start; none: a disc", 1, MAX_UNITS)
    compile: bool = setting(True, "compile the rules, if the machine has a compiler")


@dataclass(frozen=True)
class Army:
    """One side. `kinds` is each unit's place among the side's kinds, in the order listed."""

    units: tuple[Unit, ...]
    kinds: tuple[int, ...]


_DATA = tomllib.loads((resources.files(__package__) / "battles.toml").read_text("utf-8"))
UNITS = {name: Unit(**fields) for name, fields in _DATA["units"].items()}
PRESETS = {name: CombatOptions(**_DATA["plain"] | own) for name, own in _DATA["maps"].items()}


def read_armies(options: CombatOptions) -> tuple[Army, Army]:
    known = dict(UNITS)
    for fields in _tables("units", options.units, MAX_UNITS):
        own = dict(fields)
        name, like = own.pop("name", None), own.pop("like", None)
        if not (isinstance(name, str) and re.fullmatch(r"\w+", name)):
            raise InputError(f"each of env.units needs a name of one word, got {name!r}")
        if like is not None and str(like) not in known:
            raise unknown_name("unit", str(like), known)
        try:
            known[name] = override(known[like] if like else Unit(damage=1), own)
        except InputError as error:
            raise InputError(f"in the unit {name!r}: {error}") from None
    return _army("allies", options.allies, known), _army("enemies", options.enemies, known)


def _army(option: str, text: str, known: Mapping[str, Unit]) -> Army:
    counts: dict[str, int] = {}
    for group in text.split(","):
        if not (found := re.fullmatch(r"\s*([1-9]\d{0,8})\s*(\w+)\s*", group)):
            raise InputError(f"env.{option} must read like '2 stalker, 3 zealot', got {text!r}")
        if (name := found[2]) not in known:
            raise unknown_name("unit", name, known)
        counts[name] = counts.get(name, 0) + int(found[1])
    if (total := sum(counts.values())) > MAX_UNITS:
        raise InputError(f"env.{option} has {total:,} units, over the limit of {MAX_UNITS}")
    if all(known[name].healing for name in counts):
        raise InputError(f"env.{option} has only healers, so it has lost before it starts")
    members = [(known[name], kind) for kind, name in enumerate(counts) for _ in range(counts[name])]
    return Army(*zip(*members, strict=True))


def read_regions(option: str, given: Any) -> tuple[Region, ...]:
    regions = []
    for table in _tables(option, given, MAX_REGIONS):
        for name, pair in table.items():
            if name not in BOUNDS:
                raise unknown_name(f"bound in env.{option}", name, BOUNDS)
            if not (_is_pair(pair) and pair[0] <= pair[1]):
                raise InputError(f"{name} in env.{option} must be [lowest, highest], got {pair!r}")
        regions.append(tuple(tuple(table.get(name, (-SIDE, 2 * SIDE))) for name in BOUNDS))
    return tuple(regions)


def read_point(option: str, given: Any) -> tuple[float, float]:
    if not (_is_pair(given) and all(0 <= value < SIDE for value in given)):
        raise InputError(f"env.{option} must be [x, y], each from 0 to below {SIDE}; got {given!r}")
    return float(given[0]), float(given[1])


def _tables(option: str, given: Any, most: int) -> list[Mapping[str, Any]]:
    if not (isinstance(given, list | tuple) and all(isinstance(x, Mapping) for x in given)):
        raise InputError(f"env.{option} must be a list of tables, got {given!r}")
    if len(given) > most:
        raise InputError(f"env.{option} has {len(given):,} tables, over the limit of {most}")
    return list(given)


def _is_pair(given: Any) -> bool:
    numbers = isinstance(given, list | tuple) and all(type(x) in (int, float) for x in given)
    return numbers and len(given) == 2
