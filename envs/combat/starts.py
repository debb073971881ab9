"""Where a battle's units start, and where the enemies then make for."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from commrl.core.errors import InputError, unknown_name
from commrl.envs.combat import terrain
from commrl.envs.combat.battle import (
    MAX_REGIONS,
    MAX_UNITS,
    SIDE,
    Army,
    CombatOptions,
    read_point,
    read_regions,
    read_tables,
)
from commrl.envs.combat.roster import Stats

JITTER = 0.1  # of a starting place, along each axis
LAYOUTS = ("reflect", "surround", "reflect-or-surround")
SIDES = ("allies", "enemies")
MIDDLE = SIDE / 2
NO_MANS_LAND = 1.0  # on each side of the middle, in `reflect`
NEAREST_GROUP = 2.0  # along each axis from the middle, in `surround`
DIAGONALS = 4
SHIFTS = 3  # pushes that move a unit out of walls; in a corner, one is not enough


class Group(NamedTuple):
    """One table of `env.starts`: some kinds of unit, and the areas where they may start."""

    members: Tensor  # [K], True for its kinds
    areas: Tensor  # [areas, x and y, lowest and highest]
    together: bool


class Starts:
    """The kinds that `env.starts` names are placed at random, and the rest in formation."""

    def __init__(
        self, options: CombatOptions, armies: Sequence[Army], table: Tensor, field: terrain.Terrain
    ) -> None:
        self._device = table.device
        self._allies, self._units = len(armies[0]), sum(map(len, armies))
        self._of_kind, self._walls = Stats(*table), field.walls.to(table.device)
        given, self._waits = options.starts, options.enemy_waits
        self._layout = given if isinstance(given, str) else None
        if self._layout not in (None, *LAYOUTS):
            raise unknown_name("layout in env.starts", given, LAYOUTS)
        tables = read_tables("starts", [] if self._layout else given or [], MAX_UNITS)
        self._groups = [_read_group(fields, armies, table.device) for fields in tables]
        named = sum((group.members.cpu() for group in self._groups), torch.zeros(table.shape[1]))
        if named.max() > 1:
            raise InputError("env.starts places one kind in two tables")
        self._random = bool(self._layout or self._groups)
        sizes = [len(army.kinds) for army in armies]
        formed = [not (self._layout or side.all()) for side in named.split(sizes)]
        places = [
            _formation(options, side, len(army), Stats(*kinds), field)
            if stands
            else torch.zeros(len(army), 2)
            for side, army, kinds, stands in zip(
                SIDES, armies, table.cpu().split(sizes, 1), formed, strict=True
            )
        ]
        ours, theirs = map(_radii, armies)
        if all(formed) and (torch.cdist(places[0], places[1]) < ours[:, None] + theirs).any():
            raise InputError("the armies overlap; move env.ally_start and env.enemy_start apart")
        self._formation = torch.cat(places).T.to(table.device)
        # The enemies keep their formation, since they would block each other at a single point.
        self._ranks = self._formation[:, self._allies :]
        self._centre = places[1].mean(0)[:, None].to(table.device)
        self._goal = None  # None means the allies' mean starting place
        if not self._waits and (options.enemy_goal is not None or formed[0]):
            goal = options.ally_start if options.enemy_goal is None else options.enemy_goal
            self._goal = torch.tensor(read_point("enemy_goal", goal), device=table.device)[:, None]

    def draw(self, kinds: Tensor, generator: Generator) -> Tensor:
        """The starting x and y, `[B, 2, U]`, for units of `kinds` `[B, U]`."""
        places = self._formation.expand(len(kinds), -1, -1)
        if self._layout:
            places = self._laid_out(len(kinds), generator)
        for members, areas, together in self._groups:
            uniform = self._uniform(generator, len(kinds), 3, 1 if together else self._units)
            low, high = areas[(uniform[:, 2] * len(areas)).long()].permute(3, 0, 2, 1)
            places = low.lerp(high, uniform[:, :2]).where(members[kinds][:, None], places)
        jitter = places.new_empty(places.shape).uniform_(-JITTER, JITTER, generator=generator)
        if not self._random:
            return places + jitter
        radius, footing = self._of_kind.radius[kinds] + JITTER, self._of_kind.footing[kinds]
        for _ in range(SHIFTS):
            room, *out = terrain.wall_at(self._walls, places[:, 0], places[:, 1], footing)
            places = places + (radius - room).clamp(min=0)[:, None] * torch.stack(out, 1)
        return places + jitter

    def goals(self, places: Tensor) -> Tensor:
        """Where each enemy walks to, `[B, 2, enemies]`, if the units start at `places`."""
        enemies = places[..., self._allies :]
        if self._waits:
            return enemies.clone()
        goal = self._goal
        if goal is None:
            goal = places[..., : self._allies].mean(-1, keepdim=True)
        return (goal + self._ranks - self._centre).expand_as(enemies).clone()

    def _laid_out(self, count: int, generator: Generator) -> Tensor:
        reflected = self._reflected(count, generator)
        surrounded = self._surrounded(count, generator)
        chance = {"reflect": 1.0, "surround": 0.0}.get(str(self._layout), 0.5)
        return reflected.where(self._uniform(generator, count, 1, 1) < chance, surrounded)

    def _reflected(self, count: int, generator: Generator) -> Tensor:
        """Each enemy mirrors an ally, and any more are anywhere on their half."""
        x, y = self._uniform(generator, 2, count, self._units)
        allies, twins = self._allies, min(self._allies, self._units - self._allies)
        west, extra = (MIDDLE - NO_MANS_LAND) * x[:, :allies], slice(allies + twins, None)
        x = torch.cat([west, SIDE - west[:, :twins], MIDDLE * (1 + x[:, extra])], 1)
        return torch.stack([x, SIDE * torch.cat([y[:, :allies], y[:, :twins], y[:, extra]], 1)], 1)

    def _surrounded(self, count: int, generator: Generator) -> Tensor:
        """The allies are in the middle, and the enemies in groups on one to four diagonals."""
        order, along = self._uniform(generator, 2, count, DIAGONALS)
        groups = (DIAGONALS * self._uniform(generator, count, 1)).floor() + 1
        group = (groups * self._uniform(generator, count, self._units - self._allies)).long()
        diagonal = order.argsort(1).gather(1, group)
        signs = 2 * torch.stack([diagonal // 2, diagonal % 2], 1) - 1
        away = NEAREST_GROUP + (MIDDLE - NEAREST_GROUP) * along.gather(1, group)
        return MIDDLE + torch.nn.functional.pad(signs * away[:, None], [self._allies, 0])

    def _uniform(self, generator: Generator, *shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=self._device)


def _read_group(fields: Mapping[str, Any], armies: Sequence[Army], device: torch.device) -> Group:
    for name in fields.keys() - (known := {*SIDES, "areas", "together"}):
        raise unknown_name("entry in env.starts", name, sorted(known))
    members = []
    for side, army in zip(SIDES, armies, strict=True):
        named = str(fields.get(side, "")).replace(",", " ").split()
        for name in set(named) - {*army.kinds, "all"}:
            raise unknown_name(f"kind of {side} in env.starts", name, [*army.kinds, "all"])
        members += [name in named or "all" in named for name in army.kinds]
    given, together = fields.get("areas"), fields.get("together", False)
    listed = isinstance(given, list | tuple) and 0 < len(given) <= MAX_REGIONS
    if not (any(members) and listed and isinstance(together, bool)):
        raise InputError(
            f"each of env.starts needs kinds of allies or enemies, 1 to {MAX_REGIONS} areas, and "
            f"perhaps together = true; got {fields!r}"
        )
    areas = torch.tensor([_read_area(area) for area in fields["areas"]], device=device)
    return Group(torch.tensor(members, device=device), areas.float().clamp(0, SIDE), together)


def _read_area(given: Any) -> Sequence[Sequence[float]]:
    if not isinstance(given, Mapping):
        return [(value, value) for value in read_point("starts' point", given)]
    if not given.keys() <= {"x", "y"}:
        raise InputError(f"an area in env.starts bounds only x and y, got {given!r}")
    return read_regions("starts", [given])[0][:2]


def _radii(army: Army) -> Tensor:
    """The largest radius that each slot may hold."""
    radii = [unit.radius for unit in army.kinds.values()]
    return torch.tensor([radii[kind] for kind in army.fixed] + [max(radii)] * army.drawn)


def _formation(
    options: CombatOptions, side: str, count: int, kinds: Stats, field: terrain.Terrain
) -> Tensor:
    """`[count, 2]`: the points of a grid nearest to the start that are open and in view of it."""
    option, rows = ("ally_start", None) if side == "allies" else ("enemy_start", options.enemy_rows)
    start = torch.tensor(read_point(option, getattr(options, option)))
    radius = float(kinds.radius.max())
    spacing = 2 * (radius + JITTER)
    reach = torch.arange(-SIDE // spacing, SIDE // spacing + 1)
    depth = reach if rows is None else torch.arange(rows) - (rows - 1) / 2
    offsets = spacing * torch.cartesian_prod(reach, depth)
    points = start + offsets[offsets.norm(dim=1).argsort(stable=True)]
    for layer in kinds.layer.unique().int().tolist():
        walls = field.walls.split(terrain.SQUARES, 1)[layer]
        points = points[terrain.wall_at(walls, *points.T)[0] >= radius + JITTER]
        points = points[terrain.in_view(walls, start, points, clearance=JITTER)]
    if len(points) < count:
        raise InputError(
            f"the ground at env.{option} = {getattr(options, option)} has room for {len(points)} "
            f"of its {count} units"
        )
    return points[:count]
