"""Level-Based Foraging, by the rules of the lbforaging package."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Generator, Tensor

from commrl.core import lanes
from commrl.core.compiling import Compiled
from commrl.core.errors import InputError
from commrl.core.settings import Settings, setting
from commrl.envs.tasks import foraging_rules, grid
from commrl.envs.tasks.base import GOAL, MAX_HORIZON, Scene, Task, World

COMPILES_FROM = 1024  # environments; with fewer, a step is mostly overhead
STRONGEST = 3  # no food needs more than this many agents
# The offsets from a food at which no other is placed, so that no cell is beside two foods.
_SPAN = range(-2, 3)
TOO_NEAR = [(row, col) for row in _SPAN for col in _SPAN if abs(row) + abs(col) <= 2]
_ID = re.compile(
    r"(?:Foraging-)?(?P<grid>grid-)?(?:(?P<sight>\d{1,9})s-)?(?P<size>\d{1,9})x(?P=size)"
    r"-(?P<agents>\d{1,9})p-(?P<foods>\d{1,9})f(?P<coop>-coop)?(?P<ind>-ind)?(?P<pen>-pen)?(?:-v3)?",
    re.ASCII,
)
EXAMPLES = (
    "2s-10x10-3p-3f",
    "8x8-2p-2f-coop",
    "grid-1s-8x8-2p-2f-coop",
    "grid-1s-11x11-6p-4f-coop",
)


@dataclass(frozen=True, kw_only=True)
class ForagingOptions(Settings):
    size: int = setting(8, "side of the grid", 3, 100)
    agents: int = setting(2, "team size", 1, 128)
    foods: int = setting(2, "foods, if there is room for so many", 1, 128)
    sight: int = setting(8, "cells seen in each direction", 0, 100)
    coop: bool = setting(False, "every food has the highest level")
    max_level: int = setting(2, "an agent's level is from 1 to this", 1, 100)
    max_food_level: int | None = setting(None, "none: the three weakest agents' sum", 1, 1000)
    penalty: float = setting(0.0, "the cost of a load that fails", 0, 1e6)
    observation: Literal["list", "grid"] = setting("list", "of things in sight, or three layers")
    compile: bool = setting(True, f"compile the rules for {COMPILES_FROM:,} or more environments")
    horizon: int = setting(50, "steps before an episode ends", 1, MAX_HORIZON)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.agents >= self.size**2:
            raise InputError(f"{self.agents} agents and a food do not fit in {self.size**2} cells")


def read_id(text: str) -> ForagingOptions:
    """The options that an lbforaging id, such as "8x8-2p-2f-coop", stands for."""
    if not (found := _ID.fullmatch(text)):
        raise InputError(
            f"cannot read the foraging id {text!r}; its form is "
            "[grid-][2s-]10x10-3p-3f[-coop][-ind][-pen]: sight, a square grid, agents and foods"
        )
    return ForagingOptions(
        size=int(found["size"]),
        agents=int(found["agents"]),
        foods=int(found["foods"]),
        sight=int(found["sight"] or found["size"]),
        coop=bool(found["coop"]),
        max_food_level=1 if found["ind"] else None,
        penalty=0.1 if found["pen"] else 0.0,
        observation="grid" if found["grid"] else "list",
    )


class Foraging(Task):
    """Load foods together. The world holds `things` `[B, 3, F + N]`; see `foraging_rules`."""

    skips_idle = True
    stats = ("summed_return",)

    def setup(self) -> None:
        options, device = self.options, self.device
        side, agents, foods = options.size, options.agents, options.foods
        self.n_agents, self.n_actions, self._foods = agents, foraging_rules.LOAD + 1, foods
        layered = options.observation == "grid"
        self.obs_size = 3 * ((2 * options.sight + 1) ** 2 if layered else foods + agents)
        self._rules = foraging_rules.Rules(side, foods, options.sight, options.penalty, layered)
        self._compiles = options.compile
        advance, observe = foraging_rules.advance, foraging_rules.observe
        modules = (foraging_rules, lanes)
        self._compiled: dict[Callable[..., list[Tensor]], Compiled] = {
            advance: Compiled(advance, self._rules, 3, modules),
            observe: Compiled(observe, self._rules, 1, modules),
        }
        self._too_near = grid.neighbours(side, side, TOO_NEAR).to(device)
        where = grid.coordinates(side, side)
        self._inner = ((where > 0) & (where < side - 1)).all(1).to(device)
        highest = max(options.max_food_level or STRONGEST * options.max_level, options.max_level)
        each = torch.tensor([side - 1, side - 1, highest]).repeat_interleave(foods + agents)
        self._highest = torch.tensor([*each, self.horizon], device=device).float()

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        options, cells, foods = self.options, self.options.size**2, self._foods
        uniform = 1 - torch.rand(
            count, cells + foods + self.n_agents, generator=generator, device=self.device
        )
        priorities, food_draws, agent_draws = uniform.split([cells, foods, self.n_agents], 1)
        agent_cell = priorities.topk(self.n_agents)[1]
        agent_level = (agent_draws * options.max_level).ceil()
        # Each food takes the allowed cell of highest random priority, which is a uniform choice.
        priorities = torch.nn.functional.pad(
            priorities.scatter(1, agent_cell, 0) * self._inner, [0, 1]
        )
        placed = []
        for _ in range(foods):
            priority, cell = priorities.max(1)
            placed.append(cell.where(priority > 0, cells))
            priorities.scatter_(1, self._too_near[cell], 0)
        food_cell = torch.stack(placed, 1).sort(1)[0]
        most = options.max_food_level or agent_level.sort(1)[0][:, :STRONGEST].sum(1, keepdim=True)
        food_level = (most if options.coop else (food_draws * most).ceil()) * (food_cell < cells)
        cell = torch.cat([food_cell % cells, agent_cell], 1)
        level = torch.cat([food_level, agent_level], 1)
        return {
            "things": torch.stack([cell // options.size, cell % options.size, level], 1),
            "spawned": food_level.sum(1).float(),
            "summed_return": uniform.new_zeros(count),
        }

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        given = (world["things"], action.float(), world["spawned"])
        things, reward, summed, left = self._apply(foraging_rules.advance, *given)
        changes = {
            "things": things,
            "summed_return": world["summed_return"] + summed,
            "success": left == 0,
            "terminated": (left == 0) | (world["step"] >= self.horizon - 1),
        }
        return changes, reward

    def observe(self, world: World) -> Tensor:
        return self._apply(foraging_rules.observe, world["things"])[0]

    def _apply(self, rule: Callable[..., list[Tensor]], *rows: Tensor) -> list[Tensor]:
        compiled = self._compiles and len(rows[0]) >= COMPILES_FROM
        function = self._compiled[rule] if compiled else partial(rule, fixed=self._rules)
        results = function(*(lanes.in_lanes(value, compiled) for value in rows))
        return lanes.as_rows(results, len(rows[0]))

    def state(self, world: World) -> Tensor:
        clock = world["step"].clamp(max=self.horizon).float()[:, None]
        return torch.cat([world["things"].flatten(1), clock], 1).div_(self._highest)

    def positions(self, world: World) -> Tensor:
        return world["things"][:, :2, self._foods :].mT.clone()

    def facts(self, world: World) -> World:
        return {"foods left": (world["things"][:, 2, : self._foods] > 0).sum(1)}

    def scene(self, world: World, action: Tensor | None) -> Scene:
        row, column, level = world["things"][0, :, : self._foods].long().cpu()
        tiles = torch.zeros(self.options.size, self.options.size, dtype=torch.long)
        tiles[row[level > 0], column[level > 0]] = GOAL
        return Scene(tiles, self.positions(world)[0], "food")
