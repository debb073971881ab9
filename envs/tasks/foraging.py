"""Level-Based Foraging, by the rules of the lbforaging package.

Foods and agents are `things`, each a row, a column and a level. The rules put environments on the
last axis and use floats as flags, which is what a CPU vectorises.
"""

import re
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Generator, Tensor

from commrl.core.errors import InputError
from commrl.core.settings import Settings, setting
from commrl.envs.tasks import grid
from commrl.envs.tasks.base import GOAL, MAX_HORIZON, Scene, Task, World

ACTIONS = (grid.STAY, grid.UP, grid.DOWN, grid.LEFT, grid.RIGHT, grid.STAY)
LOAD = 5
STRONGEST = 3  # no food needs more than this many agents
# No two foods lie this near, so no cell is beside two.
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
    horizon: int = setting(50, "steps before an episode ends", 1, MAX_HORIZON)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.agents >= self.size**2:
            raise InputError(f"{self.agents} agents and a food do not fit in {self.size**2} cells")


def read_id(text: str) -> ForagingOptions:
    """The options that one of the package's ids stands for."""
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
    """The world's `things` [B, 3, F + N] are the foods in row-major order, and then the agents.

    A food that has been eaten, or that found no room, has level 0.
    """

    stats = ("summed_return",)

    def setup(self) -> None:
        options, device = self.options, self.device
        side, agents, foods = options.size, options.agents, options.foods
        self.n_agents, self.n_actions, self._foods = agents, len(ACTIONS), foods
        self._window = 2 * options.sight + 1
        self.obs_size = 3 * (self._window**2 if options.observation == "grid" else foods + agents)
        self._moves = torch.tensor(ACTIONS, device=device).T.float()
        self._too_near = grid.neighbours(side, side, TOO_NEAR).to(device)
        where = grid.coordinates(side, side)
        self._inner = ((where > 0) & (where < side - 1)).all(1).to(device)
        # Each agent lists the foods, itself, and then the others.
        order = [[me, *range(me), *range(me + 1, agents)] for me in range(agents)]
        order = [[*range(foods), *(foods + agent for agent in row)] for row in order]
        self._order = torch.tensor(order, device=device)
        lists = [torch.ones(count, count, device=device) for count in (foods, agents)]
        self._earlier = torch.block_diag(*(ones.tril(-1) for ones in lists))
        self._later = torch.block_diag(*(ones.triu(1) for ones in lists))
        self._slot = torch.arange(foods + agents, device=device).float()[:, None]
        highest = max(options.max_food_level or STRONGEST * options.max_level, options.max_level)
        self._scale = 1 / torch.tensor([side - 1, side - 1, highest], device=device)[:, None]

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        options, cells, foods = self.options, self.options.size**2, self._foods
        luck = 1 - torch.rand(
            count, cells + foods + self.n_agents, generator=generator, device=self.device
        )
        lots, food_luck, agent_luck = luck.split([cells, foods, self.n_agents], 1)
        agent_cell, agent_level = (
            lots.topk(self.n_agents)[1],
            (agent_luck * options.max_level).ceil(),
        )
        # The best lot that is still allowed is uniform among the allowed cells.
        lots = torch.nn.functional.pad(lots.scatter(1, agent_cell, 0) * self._inner, [0, 1])
        placed = []
        for _ in range(foods):
            lot, cell = lots.max(1)
            placed.append(cell.where(lot > 0, cells))
            lots.scatter_(1, self._too_near[cell], 0)
        food_cell = torch.stack(placed, 1).sort(1)[0]
        most = options.max_food_level or agent_level.sort(1)[0][:, :STRONGEST].sum(1, keepdim=True)
        food_level = (most if options.coop else (food_luck * most).ceil()) * (food_cell < cells)
        cell = torch.cat([food_cell % cells, agent_cell], 1)
        level = torch.cat([food_level, agent_level], 1)
        return {
            "things": torch.stack([cell // options.size, cell % options.size, level], 1),
            "spawned": food_level.sum(1).float(),
            "summed_return": luck.new_zeros(count),
        }

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        things, foods, action = _lanes(world["things"]), self._foods, action.T
        food_place, food_level = things[:2, None, :foods], things[2, :foods]
        place, level, there = things[:2, foods:], things[2, foods:], food_level.sign()

        move = self._moves.index_select(1, action.flatten()).view_as(place)
        goal = (place + move).clamp_(0, self.options.size - 1)
        onto_food = (_apart(goal, food_place).eq_(0) * there).sum(1)
        goal.lerp_(place, onto_food)
        sole_claim = _apart(goal, goal[:, None]).eq_(0).sum(1).eq_(1)
        place.lerp_(goal, sole_claim)

        loads = _apart(place, food_place).eq_(1) * there * (action == LOAD)[:, None]
        lifts = loads * level[:, None]
        strength = lifts.sum(0)
        taken = food_level * (strength - food_level).ge_(0)
        reward = (lifts * (taken / (strength * world["spawned"]).clamp_(min=1))).sum(1)
        if self.options.penalty:
            reward -= self.options.penalty * (loads * (1 - taken.sign())).sum(1)
        food_level -= taken
        cleared = food_level.sum(0) == 0
        changes = {
            "things": things.permute(2, 0, 1),
            "summed_return": world["summed_return"] + reward.sum(0),
            "success": cleared,
            "terminated": cleared | (world["step"] >= self.horizon - 1),
        }
        return changes, reward.T.contiguous()

    def observe(self, world: World) -> Tensor:
        things = world["things"].permute(1, 2, 0).contiguous()
        return self._layers(things) if self.options.observation == "grid" else self._listed(things)

    def _listed(self, things: Tensor) -> Tensor:
        """What is in sight first, then (-1, -1, 0) for the rest of the foods, and of the agents."""
        sight, foods, count = self.options.sight, self._foods, things.shape[-1]
        own = things[:2, foods:, None]
        seen = things.index_select(1, self._order.flatten()).unflatten(1, self._order.shape)
        corner = (own - sight).clamp_(min=0)
        place = seen[:2].sub_(corner)
        # Agents are seen in a whole window from the clipped corner, so farther off than foods.
        room = 2 * sight - place
        room[:, :, :foods] += own - sight - corner
        margin = torch.minimum(room, place, out=room)
        visible = margin[0].minimum(margin[1]).ge_(0).mul_(seen[2].sign())
        place.add_(1).mul_(visible).sub_(1)
        seen[2] *= visible
        # One in sight moves up past the hidden before it, and a hidden one down past those after.
        slot = self._slot + (self._later @ visible).lerp_(self._earlier @ (visible - 1), visible)
        listed = things.new_empty(count, *self._order.shape, 3)
        listed.permute(3, 1, 2, 0).scatter_(2, slot.long().expand_as(seen), seen)
        return listed.flatten(2)

    def _layers(self, things: Tensor) -> Tensor:
        """Agents' levels, foods' levels, and 1 where a cell is free, in a centred window."""
        foods, window, count = self._foods, self._window, things.shape[-1]
        own, level = things[:2, foods:], things[2].clone()
        # Of agents that share a cell, the last is shown.
        covered = (_apart(own, own[:, None]).eq_(0) * self._later[foods:, foods:, None]).sum(1)
        level[foods:] *= covered.eq_(0)
        corner = own[:, :, None] - self.options.sight
        place = things[:2, None] - corner
        inside = place.clamp(0, window - 1)
        level = level * (place - inside).abs_().sum(0).eq_(0)
        index = (inside[0] * window + inside[1] + window**2 * (self._slot < foods)).long()
        layers = things.new_zeros(self.n_agents, 3 * window**2, count).scatter_add_(1, index, level)
        agents, food, free = layers.unflatten(1, (3, window, window)).unbind(1)
        reach = corner + torch.arange(window, device=self.device)[:, None]
        rows, columns = (reach.clamp(0, self.options.size - 1) - reach).eq_(0)
        torch.mul((agents + food).eq_(0) * rows[:, :, None], columns[:, None], out=free)
        return layers.flatten(0, 1).T.contiguous().view(count, self.n_agents, -1)

    def state(self, world: World) -> Tensor:
        things = world["things"] * self._scale * world["things"][:, 2:].sign()
        clock = world["step"][:, None].clamp(max=self.horizon) / self.horizon
        return torch.cat([things.flatten(1), clock], 1)

    def positions(self, world: World) -> Tensor:
        return world["things"][:, :2, self._foods :].mT.clone()

    def scene(self, world: World, action: Tensor | None) -> Scene:
        row, column, level = world["things"][0, :, : self._foods].long().cpu()
        tiles = torch.zeros(self.options.size, self.options.size, dtype=torch.long)
        tiles[row[level > 0], column[level > 0]] = GOAL
        return Scene(tiles, self.positions(world)[0], "food")


def _lanes(things: Tensor) -> Tensor:
    """A copy, as [3, F + N, B]."""
    return things.permute(1, 2, 0).clone(memory_format=torch.contiguous_format)


def _apart(places: Tensor, others: Tensor) -> Tensor:
    """[N, M, B]: the steps from each of `places` [2, N, B] to each of `others` [2, 1, M, B]."""
    rows, columns = (places[:, :, None] - others).abs_()
    return rows + columns
