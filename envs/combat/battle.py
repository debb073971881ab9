"""A battle as data: its options, and the checks on them. The built-in ones are in battles.toml."""

import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

from commrl.core.errors import InputError, unknown_name
from commrl.core.settings import Settings, override, setting
from commrl.envs.tasks.base import MAX_HORIZON

SIDE = 32  # of the field
MAX_UNITS = 128  # on one side
MAX_REGIONS = 256
DRAWN = "random"  # in an army, a kind that is drawn from the mix for each episode
BOUNDS = ("x", "y", "y_minus_x", "x_plus_y")

# For each of BOUNDS, its lowest and highest value.
Region = tuple[tuple[float, float], ...]


@dataclass(frozen=True, kw_only=True)
class Unit(Settings):
    """One kind of unit. `env.units` may set any of these fields."""

    health: float = setting(1.0, "hit points", 1, 1e5)
    shield: float = setting(0.0, "points that take damage first, and grow back", 0, 1e5)
    armour: float = setting(0.0, "taken off what each hit does to health", 0, 1e5)
    regeneration: float = setting(0.0, "health regained a second", 0, 1e5)
    damage: float = setting(0.0, "of each hit", 0, 1e5)
    bonus: float = setting(0.0, "added to each hit on an armoured target", 0, 1e5)
    light_bonus: float = setting(0.0, "added to each hit on a light target", 0, 1e5)
    hits: int = setting(1, "in one attack", 1, 100)
    splash: float = setting(0.0, "length of a strip across the line of fire that is hit", 0, SIDE)
    blast: float = setting(0.0, "it dies as it attacks, and in dying hits all this near", 0, SIDE)
    healing: float = setting(0.0, "health given a second, in place of a weapon", 0, 1e5)
    range: float = setting(0.1, "of the weapon or the healing", 0.1, SIDE)
    sight: float | None = setting(None, "as an agent; none: the battle's", 0.1, 2 * SIDE)
    order_range: float = setting(6.0, "within which an agent may name a target", 0.1, 2 * SIDE)
    scan: float | None = setting(
        None, "as an enemy, how far off it notices; none: by its range", 0, 2 * SIDE
    )
    cooldown: float = setting(1.0, "seconds between attacks", 0.125, 1000)
    cooldown_scale: float = setting(15.0, "divides the cooldown's ticks in the state", 1, 1e5)
    # At these limits a unit still cannot step through a wall.
    speed: float = setting(2.25, "distance a second", 0, 6)
    radius: float = setting(0.5, "of its body", 0.25, 1)
    armoured: bool = setting(False, "takes bonus damage")
    light: bool = setting(False, "takes the light bonus")
    biological: bool = setting(True, "can be healed")
    hits_air: bool = setting(False, "can hit units that fly")
    moves: Literal["ground", "cliffs", "air"] = setting("ground", "what it can cross")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.damage and self.healing:
            raise InputError("a unit may have damage or healing, but not both")

    @property
    def can_win_alone(self) -> bool:
        """Whether it can attack and survive doing so, so that a side of such units could win."""
        return bool(self.damage) and not self.blast


@dataclass(frozen=True, kw_only=True)
class CombatOptions(Settings):
    """The options that define a battle. Each built-in map is one set of them."""

    allies: str = setting("", "the agents, as in '2 stalker, 3 zealot'")
    enemies: str = setting("", "the scripted side, in the same form")
    mix: str = setting("", f"what a {DRAWN} unit is, with weights, as in '9 marine, 1 medivac'")
    horizon: int = setting(100, "steps before an episode is truncated", 1, MAX_HORIZON)
    sight: float = setting(
        9.0, "agents with no sight of their own see units nearer than this", 0.1, 2 * SIDE
    )
    units: Any = setting(None, "kinds of your own: tables with a name and a unit's fields")
    ground: Any = setting(None, f"walkable regions: tables that bound {', '.join(BOUNDS)}")
    cliffs: Any = setting(None, "regions that only units that move over cliffs can cross")
    ally_start: Any = setting(None, "[x, y] round which the allies start")
    enemy_start: Any = setting(None, "[x, y] round which the enemies start")
    starts: Any = setting(None, "random starts: tables of kinds and areas, or a SMACv2 layout")
    enemy_goal: Any = setting(None, "[x, y] to which they walk; none: the allies' start")
    enemy_hunts: bool = setting(False, "enemies make for the nearest ally, however far")
    enemy_waits: bool = setting(False, "their goal is where they start")
    enemy_rows: int | None = setting(None, "rows in which they start; none: a disc", 1, MAX_UNITS)
    protocol: Literal["smac", "smacv2"] = setting(
        "smac", "smacv2: agents observe their own place, and an enemy's healing does not pay"
    )
    epo: float | None = setting(
        None,
        "the chance that an agent may see an enemy whom another saw first; none: all may",
        0,
        1,
    )
    compile: bool = setting(True, "compile the rules, if the machine has a compiler")


@dataclass(frozen=True)
class Army:
    """One side's kinds of unit, in the order listed, and how its slots are filled."""

    kinds: Mapping[str, Unit]
    fixed: tuple[int, ...]  # the index of the kind in each of the first slots
    drawn: int  # the number of further slots, whose kinds are drawn for each episode
    weights: tuple[float, ...]  # each kind's weight in that draw

    def __len__(self) -> int:
        return len(self.fixed) + self.drawn


def _read_units(tables: Iterable[Mapping[str, Any]], known: Mapping[str, Unit]) -> dict[str, Unit]:
    known = dict(known)
    for fields in tables:
        own = dict(fields)
        name, like = own.pop("name", None), own.pop("like", None)
        if not (isinstance(name, str) and re.fullmatch(r"\w+", name)) or name == DRAWN:
            raise InputError(f"each of env.units needs a name of one word, got {name!r}")
        if like is not None and str(like) not in known:
            raise unknown_name("unit", str(like), known)
        try:
            known[name] = override(known[like] if like else Unit(damage=1), own)
        except InputError as error:
            raise InputError(f"in the unit {name!r}: {error}") from None
    return known


_DATA = tomllib.loads((resources.files(__package__) / "battles.toml").read_text("utf-8"))
UNITS = _read_units(({"name": name} | own for name, own in _DATA["units"].items()), {})
_MAPS = _DATA["maps"] | {
    f"{race}_{allies}_vs_{enemies}": _DATA["smacv2"]
    | {"mix": mix, "allies": f"{allies} {DRAWN}", "enemies": f"{enemies} {DRAWN}"}
    for race, mix in _DATA["races"].items()
    for allies, enemies in [(5, 5), (10, 10), (10, 11), (20, 20), (20, 23)]
}
PRESETS = {name: CombatOptions(**_DATA["plain"] | own) for name, own in _MAPS.items()}


def read_armies(options: CombatOptions) -> tuple[Army, Army]:
    """Parse and check the options that describe the allies and the enemies."""
    known = _read_units(read_tables("units", options.units, MAX_UNITS), UNITS)
    return _army("allies", options, known), _army("enemies", options, known)


def _army(option: str, options: CombatOptions, known: Mapping[str, Unit]) -> Army:
    counts = _counted(option, getattr(options, option), [*known, DRAWN])
    if (total := sum(counts.values())) > MAX_UNITS:
        raise InputError(f"env.{option} has {total:,} units, over the limit of {MAX_UNITS}")
    drawn = counts.pop(DRAWN, 0)
    mix = _counted("mix", options.mix, known) if drawn else {}
    if mix and not any(known[name].can_win_alone for name in mix):
        raise InputError("env.mix needs a kind that can attack and live")
    kinds = {name: known[name] for name in [*counts, *mix]}
    if all(unit.healing for unit in kinds.values()):
        raise InputError(f"env.{option} has only healers, so it has lost before it starts")
    fixed = tuple(kind for kind, count in enumerate(counts.values()) for _ in range(count))
    return Army(kinds, fixed, drawn, tuple(float(mix.get(name, 0)) for name in kinds))


def _counted(option: str, text: str, known: Collection[str]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for group in text.split(","):
        if not (found := re.fullmatch(r"\s*([1-9]\d{0,8})\s*(\w+)\s*", group)):
            raise InputError(f"env.{option} must read like '2 stalker, 3 zealot', got {text!r}")
        if (name := found[2]) not in known:
            raise unknown_name("unit", name, known)
        counts[name] = counts.get(name, 0) + int(found[1])
    return counts


def read_regions(option: str, given: Any) -> tuple[Region, ...]:
    regions = []
    for table in read_tables(option, given, MAX_REGIONS):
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


def read_tables(option: str, given: Any, most: int) -> list[Mapping[str, Any]]:
    if not (isinstance(given, list | tuple) and all(isinstance(x, Mapping) for x in given)):
        raise InputError(f"env.{option} must be a list of tables, got {given!r}")
    if len(given) > most:
        raise InputError(f"env.{option} has {len(given):,} tables, over the limit of {most}")
    return list(given)


def _is_pair(given: Any) -> bool:
    numbers = isinstance(given, list | tuple) and all(type(x) in (int, float) for x in given)
    return numbers and len(given) == 2
