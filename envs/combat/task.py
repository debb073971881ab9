"""A battle as a task."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from commrl.core.compiling import Compiled
from commrl.core.errors import InputError
from commrl.envs.combat import protocol, roster, terrain, tick
from commrl.envs.combat.battle import SIDE, Army, read_armies, read_point, read_regions
from commrl.envs.combat.roster import Shape, Stats, Units
from commrl.envs.combat.tick import ENERGY_START, FIRST_TARGET
from commrl.envs.tasks.base import DOOR, FLOOR, WALL, Bodies, Scene, Task, World

TICKS = 8  # in a step
LANES = 16  # floats in the widest CPU vector
CACHED_PAIRS = 2**17  # of units, whose values in a tick fit a CPU's cache
JITTER = 0.1  # of a starting place, along each axis


class Combat(Task):
    """Defeat a scripted army. The world holds `units` [B, field, U] and what agents last saw."""

    bounded_state = False
    deaths = True
    skips_idle = True
    stats = ("dead_allies", "dead_enemies")

    def setup(self) -> None:
        options, device = self.options, self.device
        allies, enemies = read_armies(options)
        units = allies.units + enemies.units
        layers = tuple(dict.fromkeys(["ground", *(unit.moves for unit in units)]))
        ground, cliffs = (
            read_regions("ground", options.ground),
            read_regions("cliffs", options.cliffs),
        )
        self._ground = ground, cliffs
        field = terrain.build(ground, cliffs, layers)
        stats, pairs = roster.tables(allies, enemies, layers, options.enemy_hunts)

        self.n_agents = count = len(allies.units)
        healers = any(unit.healing for unit in allies.units)
        self.n_actions = FIRST_TARGET + max(len(enemies.units), count * healers)
        kinds = max(allies.kinds + enemies.kinds) + 1
        self.shape = Shape(
            allies=count,
            actions=self.n_actions,
            shields=(_has_shields(allies), _has_shields(enemies)),
            type_bits=kinds if kinds > 1 else 0,
            heals=any(unit.healing for unit in units),
            splashers=tuple(i for i, unit in enumerate(units) if unit.splash),
            has_corners=bool((field.paths != terrain.STRAIGHT).any()),
        )
        ally, enemy = (5 + shields + self.shape.type_bits for shields in self.shape.shields)
        self.obs_size = count * ally + len(enemies.units) * enemy

        places = [
            _formation(name, army, getattr(options, name), rows, field, layers)
            for name, army, rows in [
                ("ally_start", allies, None),
                ("enemy_start", enemies, options.enemy_rows),
            ]
        ]
        apart = (
            torch.cdist(places[0], places[1])
            - Stats(*stats).radius[:count]
            - Stats(*stats).radius[count:].T
        )
        if apart.min() < 0:
            raise InputError("the armies overlap; move env.ally_start and env.enemy_start apart")
        goal = options.ally_start if options.enemy_goal is None else options.enemy_goal
        # The enemies march in formation; making for one point, they would block each other.
        goals = torch.tensor(read_point("enemy_goal", goal)) + places[1] - places[1].mean(0)
        self._goals = goals.T[..., None].contiguous().to(device)
        self._sight = torch.tensor(options.sight, device=device)
        own = Stats(*stats[..., 0])
        x, y = torch.cat(places).T
        zero, energy = torch.zeros_like(own.health), ENERGY_START * (own.healing > 0)
        fresh = Units(x, y, own.health, own.shield, energy, zero, zero - 1)
        self._fresh, self._type_rank, self._stats, self._pairs = (
            x.to(device) for x in (torch.stack(fresh), 2 * SIDE * own.kind[:count], stats, pairs)
        )
        self._terrain = terrain.Terrain(*(table.to(device) for table in field))
        self._possible = self._possible_orders(Stats(*stats), roster.Pairs(*pairs)).to(device)
        pairs_at_once = CACHED_PAIRS if device.type == "cpu" else 2**40
        self._blocks_at_once = max(2, pairs_at_once // (LANES * len(units) ** 2))
        self._tick: Callable[..., Sequence[Tensor]]
        self._tick, self._outcome = (
            Compiled(rule, self.shape, 3, (roster, terrain, tick, protocol))
            if options.compile
            else partial(rule, fixed=self.shape)
            for rule in (tick.tick, protocol.outcome)
        )

    def _possible_orders(self, own: Stats, pair: roster.Pairs) -> Tensor:
        possible = torch.ones(self.n_agents, self.n_actions, dtype=torch.bool)
        for ally, row in enumerate(pair.may_target[: self.n_agents, :, 0]):
            targets = row[: self.n_agents] if own.healing[ally] else row[self.n_agents :]
            possible[ally, FIRST_TARGET : FIRST_TARGET + len(targets)] = targets > 0
        return possible

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        units = self._fresh.repeat(count, 1, 1)
        places = units[:, :2]
        places += torch.empty_like(places).uniform_(-JITTER, JITTER, generator=generator)
        # SMAC numbers allies by type and then from west to east.
        allies = places[..., : self.n_agents]
        rank = (self._type_rank + allies[:, :1]).argsort(stable=True)
        allies.copy_(allies.gather(2, rank.expand_as(allies)))
        # An environment that is only being made or inspected does not wait for the compiler.
        return self.world_of(units, eagerly=previous is None)

    def world_of(self, units: Tensor, eagerly: bool = True) -> World:
        """The world as it starts with these `units`, [B, field of `Units`, U]."""
        state = self._in_lanes(units)
        action = state.new_full((len(state), self.n_agents, state.shape[-1]), -1)
        outcome = partial(protocol.outcome, fixed=self.shape) if eagerly else self._outcome
        tables = (self._sight, self._stats, self._terrain.open)
        return self._world(outcome(state, state, action, *tables), len(units))[0]

    def draw(self, count: int, generator: Generator) -> World:
        return {
            "luck": torch.rand(count, self._fresh.shape[1], generator=generator, device=self.device)
        }

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        count = len(action)
        # An illegal order does nothing, nor does a marauder's on a medivac, which is legal.
        obeyed = (world["legal"] & self._possible).gather(-1, action.unsqueeze(-1)).squeeze(-1)
        before, order, action, luck = (
            self._in_lanes(x.float())
            for x in (world["units"], action * obeyed, action, noise["luck"])
        )
        pieces = max(1, len(before) // self._blocks_at_once)
        if pieces == 1:
            state = self._ticked(before, order, luck)
        else:
            parts = (value.tensor_split(pieces) for value in (before, order, luck))
            state = torch.cat(list(map(self._ticked, *parts)))
        outcome = self._outcome(before, state, action, self._sight, self._stats, self._terrain.open)
        return self._world(outcome, count)

    def _ticked(self, state: Tensor, order: Tensor, luck: Tensor) -> Tensor:
        tables = (self._goals, self._stats, self._pairs, *self._terrain)
        for _ in range(TICKS):
            (state,) = self._tick(state, order, luck, *tables)
        return state

    def _in_lanes(self, rows: Tensor) -> Tensor:
        """[B, ...] -> [blocks, ..., lanes]. Compiled rules take two or more blocks of `LANES`."""
        lanes = LANES if self.options.compile else len(rows)
        if self.options.compile and (missing := max(-len(rows) % lanes, 2 * lanes - len(rows))):
            rows = torch.cat([rows, rows[:1].expand(missing, *rows.shape[1:])])
        return rows.unflatten(0, (-1, lanes)).movedim(1, -1).contiguous()

    def _world(self, outcome: Sequence[Tensor], count: int) -> tuple[World, Tensor]:
        found = protocol.Outcome(*(value.flatten(0, 1)[:count] for value in outcome))
        reward, over, won, dead_allies, dead_enemies = found.totals.unbind(1)
        world = {
            "units": found.units,
            "observation": found.observation,
            "state": found.state,
            "legal": found.legal.bool(),
            "left": found.left.bool(),
            "terminated": over.bool(),
            "success": won.bool(),
            "dead_allies": dead_allies,
            "dead_enemies": dead_enemies,
        }
        return world, reward[:, None].expand(-1, self.n_agents).contiguous()

    def how_run(self) -> dict[str, Any]:
        return {"compiled": getattr(self._outcome, "active", False)}

    def observe(self, world: World) -> Tensor:
        return world["observation"].clone()

    def state(self, world: World) -> Tensor:
        return world["state"].clone()

    def legal(self, world: World) -> Tensor:
        return world["legal"].clone()

    def lives(self, world: World) -> tuple[Tensor, Tensor, Tensor]:
        alive = ~world["legal"][..., 0]
        return alive, alive & (world["step"] == 0)[:, None], world["left"].clone()

    def positions(self, world: World) -> Tensor:
        return world["units"][:, :2, : self.n_agents].mT.clone()

    def scene(self, world: World, action: Tensor | None) -> Scene:
        open_to = terrain.build(*self._ground, ("ground", "cliffs")).open.view(2, SIDE, SIDE) > 0
        tiles = torch.where(open_to[0], FLOOR, torch.where(open_to[1], DOOR, WALL)).T.flip(0)
        units, own = Units(*world["units"][0].cpu()), Stats(*self._stats[..., 0].cpu())
        places = torch.stack([SIDE - units.y, units.x], 1) - 0.5
        strength = (units.health + units.shield) / (own.health + own.shield)
        bodies = Bodies(places, own.radius, strength, units.target.long())
        return Scene(tiles, places[: self.n_agents], bodies=bodies)


def _has_shields(army: Army) -> bool:
    return any(unit.shield for unit in army.units)


def _formation(
    option: str,
    army: Army,
    given: object,
    rows: int | None,
    field: terrain.Terrain,
    layers: tuple[str, ...],
) -> Tensor:
    """[units, 2]: the points of a grid nearest to the start that are open and in view of it."""
    start = torch.tensor(read_point(option, given))
    radius = max(unit.radius for unit in army.units)
    spacing = 2 * (radius + JITTER)
    reach = torch.arange(-SIDE // spacing, SIDE // spacing + 1)
    depth = reach if rows is None else torch.arange(rows) - (rows - 1) / 2
    offsets = spacing * torch.cartesian_prod(reach, depth)
    points = start + offsets[offsets.norm(dim=1).argsort(stable=True)]
    for layer in {layers.index(unit.moves) for unit in army.units}:
        walls = field.walls.split(terrain.SQUARES, 1)[layer]
        points = points[terrain.wall_at(walls, *points.T)[0] >= radius + JITTER]
        points = points[terrain.in_view(walls, start, points, berth=JITTER)]
    if len(points) < len(army.units):
        raise InputError(
            f"the ground at env.{option} = {given} has room for {len(points)} of its "
            f"{len(army.units)} units"
        )
    return points[: len(army.units)]
