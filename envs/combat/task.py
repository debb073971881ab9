"""A battle as a task."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from commrl.core import lanes
from commrl.core.compiling import Compiled
from commrl.envs.combat import protocol, roster, spotting, terrain, tick
from commrl.envs.combat.battle import SIDE, Army, read_armies, read_regions
from commrl.envs.combat.roster import Shape, Stats, Units
from commrl.envs.combat.starts import Starts
from commrl.envs.combat.teams import Teams
from commrl.envs.combat.tick import ENERGY_START, FIRST_TARGET
from commrl.envs.tasks.base import DOOR, FLOOR, WALL, Bodies, Scene, Task, World

TICKS = 8  # in a step
CACHED_PAIRS = 2**17  # a tick over this many pairs of units still fits in a CPU's cache

Rule = Callable[..., Sequence[Tensor]]


class Combat(Task):
    """Defeat a scripted army.

    The world holds `units` `[B, field of Units, U]`, their `kinds` `[B, U]`, and the latest
    observations, masks and state.
    """

    bounded_state = False
    deaths = True
    skips_idle = True
    stats = ("dead_allies", "dead_enemies")

    def setup(self) -> None:
        options, device = self.options, self.device
        armies = allies, enemies = read_armies(options)
        kinds = [*allies.kinds.values(), *enemies.kinds.values()]
        layers = tuple(dict.fromkeys(["ground", *(unit.moves for unit in kinds)]))
        self._ground = (
            read_regions("ground", options.ground),
            read_regions("cliffs", options.cliffs),
        )
        field = terrain.build(*self._ground, layers)
        self._terrain = terrain.Terrain(*(table.to(device) for table in field))
        self._table = roster.kinds_table(armies, layers, options).to(device)
        self._teams = Teams(allies, enemies, device)
        self._starts = Starts(options, armies, self._table, field)

        self.n_agents, self._enemies = len(allies), len(enemies)
        healers = any(unit.healing for unit in allies.kinds.values())
        self.n_actions = FIRST_TARGET + max(len(enemies), len(allies) if healers else 0)
        types, self._epo = max(len(allies.kinds), len(enemies.kinds)), options.epo
        self.shape = shape = Shape(
            allies=len(allies),
            actions=self.n_actions,
            shields=(bool(_slots_with("shield", [allies])), bool(_slots_with("shield", [enemies]))),
            type_bits=types if types > 1 else 0,
            heals=any(unit.healing for unit in kinds),
            splashers=_slots_with("splash", armies),
            blasters=_slots_with("blast", armies),
            has_corners=bool((field.paths != terrain.STRAIGHT).any()),
            enemy_waits=options.enemy_waits,
            drawn=self._teams.drawn,
            smacv2=options.protocol == "smacv2",
            masks_by_range=self._epo is None,  # with EPO, such a mask would reveal the enemies
        )
        ally_row, self._enemy_row = (5 + shields + shape.type_bits for shields in shape.shields)
        self.obs_size = len(allies) * ally_row + len(enemies) * self._enemy_row
        if shape.smacv2:
            self.obs_size += 2  # the agent's own position

        of_kind = Stats(*self._table[:, None, :, None])
        self._may_target = roster.pairs_of(of_kind, len(allies.kinds)).may_target[0, :, :, 0] > 0
        # Teams that never change share one set of tables.
        self._stats = self._gathered(self._teams.draw(1, torch.Generator(device))[..., None])
        pairs = roster.pairs_of(Stats(*self._stats.unbind(1)), len(allies))
        self._pairs = torch.stack(pairs)
        pairs_at_once = CACHED_PAIRS if device.type == "cpu" else 2**40
        self._blocks_at_once = max(2, pairs_at_once // (lanes.LANES * pairs.damage.numel()))
        self._compiles = options.compile
        self._tick = self._prepared(tick.tick, 4)
        self._outcome = self._prepared(protocol.outcome, 3)

    def _prepared(self, rule: Rule, batched: int) -> Rule:
        """Bind `rule` to this battle, compiled if that is wanted.

        Its first `batched` arguments have a batch axis. The next is the stats, which have one only
        if each episode draws its teams.
        """
        if not self._compiles:
            return partial(rule, fixed=self.shape)
        modules = (lanes, roster, terrain, tick, protocol)
        return Compiled(rule, self.shape, batched + 1 if self.shape.drawn else batched, modules)

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        kinds = self._teams.draw(count, generator)
        places, allies = self._starts.draw(kinds, generator), self.n_agents
        # SMAC numbers allies by type and then from west to east.
        rank = (2 * SIDE * kinds[:, :allies] + places[:, 0, :allies]).argsort(stable=True)
        kinds[:, :allies] = kinds.gather(1, rank)
        places[..., :allies] = places.gather(2, rank[:, None].expand(-1, 2, -1))
        own, zero = Stats(*self._table), torch.zeros_like(places[:, 0])
        energy = ENERGY_START * (own.healing > 0)
        x, y = places.unbind(1)
        fresh = Units(x, y, own.health[kinds], own.shield[kinds], energy[kinds], zero, zero - 1)
        noise = self._draw_grants(count, generator)
        # An environment that is only being made or inspected does not wait for the compiler.
        world = self.world_of(torch.stack(fresh, 1), kinds, noise, eagerly=previous is None)
        return world | {"goals": self._starts.goals(places), "possible": self._possible(kinds)}

    def world_of(self, units: Tensor, kinds: Tensor, noise: World, eagerly: bool = True) -> World:
        """The world as it starts with these `units`, `[B, field of Units, U]`."""
        state = self._in_lanes(units)
        action = state.new_full((len(state), self.n_agents, state.shape[-1]), -1)
        outcome = partial(protocol.outcome, fixed=self.shape) if eagerly else self._outcome
        found = outcome(state, state, action, self._stats_of(kinds), self._terrain.open)
        world = self._world(found, len(units))[0] | {"kinds": kinds}
        if self._epo is not None:
            unseen = spotting.unseen(len(units), self.n_agents, self._enemies, self.device)
            world |= spotting.restrict(world, unseen, noise["granted"], self._enemy_row)
        return world

    def draw(self, count: int, generator: Generator) -> World:
        units = self.n_agents + self._enemies
        cooldown_noise = torch.rand(count, units, generator=generator, device=self.device)
        return {"cooldown_noise": cooldown_noise} | self._draw_grants(count, generator)

    def _draw_grants(self, count: int, generator: Generator) -> World:
        if self._epo is None:
            return {}
        shape = (count, self.n_agents, self._enemies)
        return {"granted": torch.rand(shape, generator=generator, device=self.device) < self._epo}

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        count, stats = len(action), self._stats_of(world["kinds"])
        # An illegal action does nothing. Nor does a legal attack on a target that the unit cannot
        # hit, such as a marauder's on a medivac.
        effective = (
            (world["legal"] & world["possible"]).gather(-1, action.unsqueeze(-1)).squeeze(-1)
        )
        before, order, cooldown_noise, goals, action = (
            self._in_lanes(x.float())
            for x in (
                world["units"],
                action * effective,
                noise["cooldown_noise"],
                world["goals"],
                action,
            )
        )
        pieces = max(1, len(before) // self._blocks_at_once)
        if pieces == 1:
            state = self._run_ticks(before, order, cooldown_noise, goals, stats)
        else:
            parts = [value.tensor_split(pieces) for value in (before, order, cooldown_noise, goals)]
            parts.append(stats.tensor_split(pieces) if self.shape.drawn else (stats,) * pieces)
            state = torch.cat(list(map(self._run_ticks, *parts, strict=True)))
        outcome = self._outcome(before, state, action, stats, self._terrain.open)
        changes, reward = self._world(outcome, count)
        if self._epo is not None:
            changes |= spotting.restrict(changes, world, noise["granted"], self._enemy_row)
        return changes, reward

    def _run_ticks(self, state: Tensor, *constants: Tensor) -> Tensor:
        for _ in range(TICKS):
            (state,) = self._tick(state, *constants, self._pairs, *self._terrain)
        return state

    def _possible(self, kinds: Tensor) -> Tensor:
        """`[B, N, actions]`: False for a target that the agent's kind can neither hit nor heal."""
        allies, targets = self.n_agents, self.n_actions - FIRST_TARGET
        may = self._may_target[kinds[:, :allies, None], kinds[:, None]]
        heals, hits = (
            pad(side, [0, targets - side.shape[-1]]) for side in may.tensor_split([allies], -1)
        )
        return pad(heals | hits, [FIRST_TARGET, 0], value=True)

    def _stats_of(self, kinds: Tensor) -> Tensor:
        return self._gathered(self._in_lanes(kinds)) if self.shape.drawn else self._stats

    def _gathered(self, kinds: Tensor) -> Tensor:
        """Look up stats: `[blocks, U, lanes]` -> `[blocks, field of Stats, U, lanes]`."""
        table = self._table.expand(len(kinds), -1, -1)
        found = table.gather(2, kinds.flatten(1)[:, None].expand(-1, len(self._table), -1))
        return found.unflatten(2, kinds.shape[1:])

    def _in_lanes(self, rows: Tensor) -> Tensor:
        return lanes.in_lanes(rows, self._compiles)

    def _world(self, outcome: Sequence[Tensor], count: int) -> tuple[World, Tensor]:
        found = protocol.Outcome(*lanes.as_rows(outcome, count))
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

    def runtime_info(self) -> dict[str, Any]:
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

    def facts(self, world: World) -> World:
        x, y, health = world["units"][:, :3, self.n_agents :].unbind(1)
        living = health > 0
        centre = {
            f"enemies' mean {name}": (z * living).sum(1) / living.sum(1)
            for name, z in [("x", x), ("y", y)]
        }
        return super().facts(world) | centre

    def scene(self, world: World, action: Tensor | None) -> Scene:
        open_to = terrain.build(*self._ground, ("ground", "cliffs")).open.view(2, SIDE, SIDE) > 0
        tiles = torch.where(open_to[0], FLOOR, torch.where(open_to[1], DOOR, WALL)).T.flip(0)
        units = Units(*world["units"][0].cpu())
        own = Stats(*self._table[:, world["kinds"][0]].cpu())
        places = torch.stack([SIDE - units.y, units.x], 1) - 0.5
        strength = (units.health + units.shield) / (own.health + own.shield)
        bodies = Bodies(places, own.radius, strength, units.target.long())
        return Scene(tiles, places[: self.n_agents], bodies=bodies)


def _slots_with(field: str, armies: Sequence[Army]) -> tuple[int, ...]:
    """The slots that may hold a unit whose `field` is not zero."""
    flags = []
    for army in armies:
        has = [bool(getattr(unit, field)) for unit in army.kinds.values()]
        flags += [has[kind] for kind in army.fixed] + [any(has)] * army.drawn
    return tuple(slot for slot, flag in enumerate(flags) if flag)
