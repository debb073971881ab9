"""Predator-Prey: short-sighted predators search a grid for a motionless prey."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Generator, Tensor

from commrl.core.errors import InputError
from commrl.core.settings import Settings, setting
from commrl.envs.tasks import grid
from commrl.envs.tasks.base import GOAL, MAX_AGENTS, MAX_HORIZON, CompactTask, Scene, World

Mode = Literal["mixed", "competitive", "cooperative"]
ACTIONS = (grid.UP, grid.RIGHT, grid.DOWN, grid.LEFT, grid.STAY)
UNIT = 0.05  # the cost of a step spent searching, and the unit of every reward


@dataclass(frozen=True, kw_only=True)
class PredatorPreyOptions(Settings):
    predators: int = setting(3, "team size", 1, MAX_AGENTS)
    size: int = setting(5, "side of the grid", 2, 100)
    vision: int = setting(0, "cells seen in each direction", 0, 5)
    horizon: int = setting(20, "steps before an episode is truncated", 1, MAX_HORIZON)
    mode: Mode = setting("mixed", "what a predator on the prey earns")
    prey_is_agent: bool = setting(False, "give the prey a slot, on a team of its own")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.predators >= self.size**2:
            raise InputError(
                f"{self.predators} predators and the prey do not fit on a grid of size {self.size}"
            )


_SIZES = {
    "easy": PredatorPreyOptions(),
    "medium": PredatorPreyOptions(predators=5, size=10, vision=1, horizon=40),
    "hard": PredatorPreyOptions(predators=10, size=20, vision=1, horizon=80),
}
PRESETS = {
    size if mode == "mixed" else f"{size}-{mode}": replace(options, mode=mode)
    for size, options in _SIZES.items()
    for mode in get_args(Mode)
}


class PredatorPrey(CompactTask):
    """Find the prey, and tell the others where it is."""

    def setup(self) -> None:
        side = self.options.size
        self.n_agents = len(self.team_of_each_agent())
        self.n_actions = len(ACTIONS)
        self._cells = cells = side * side
        window = grid.windows(side, self.options.vision)
        channels = cells + 4  # one per cell, one unused, off the grid, prey, predators
        self.obs_size, self.entries = window.shape[1] * channels, window.shape[1] * 3
        first = channels * torch.arange(window.shape[1]).expand_as(window)
        place = window.where(window < cells, cells + 1)
        index = torch.cat([first + place, first + cells + 2, first + cells + 3], 1)
        self._index, self._window = index.int().to(self.device), window.to(self.device)
        self._moves = grid.moves(side, side, ACTIONS).to(self.device)
        self._scaled = (grid.coordinates(side, side) / (side - 1)).to(self.device)

    def team_of_each_agent(self) -> list[int]:
        predators = [0] * self.options.predators
        return [*predators, 1] if self.options.prey_is_agent else predators

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        cell = grid.distinct(count, self.options.predators + 1, self._cells, generator)
        return {"cell": cell[:, :-1], "prey": cell[:, -1:]}

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        cell, prey, mode = world["cell"], world["prey"], self.options.mode
        cell = cell.where(cell == prey, self._moves[cell, action[:, : self.options.predators]])
        arrived = cell == prey
        crowd = arrived.sum(1, keepdim=True)
        changes = {"cell": cell, "success": arrived.all(1)}
        if mode == "mixed":
            changes["terminated"] = changes["success"]
            reward = torch.where(arrived, 0.0, -UNIT)
        else:
            prize = UNIT * crowd if mode == "cooperative" else UNIT / crowd
            reward = prize.where(arrived, -UNIT)
        if self.options.prey_is_agent:
            reward = torch.cat([reward, UNIT * (crowd == 0)], 1)
        return changes, reward

    def observe_compact(self, world: World) -> tuple[Tensor, Tensor]:
        cell, prey = world["cell"], world["prey"]
        viewer = self._viewers(world)
        window = self._window[viewer]
        crowd = grid.occupancy(cell, torch.ones_like(cell, dtype=torch.float), self._cells)
        predators = crowd.gather(1, window.flatten(1)).view_as(window)
        value = torch.cat([torch.ones_like(predators), window == prey[..., None], predators], -1)
        return self._index[viewer], value

    def positions(self, world: World) -> Tensor:
        return grid.places(self._viewers(world), self.options.size)

    def facts(self, world: World) -> World:
        found = (world["cell"] == world["prey"]).any(1)
        row, column = (
            grid.places(world["prey"][:, 0], self.options.size).where(found[:, None], torch.nan).T
        )
        return {
            "prey found": found,
            "prey's row, once found": row,
            "prey's column, once found": column,
        }

    def scene(self, world: World, action: Tensor | None) -> Scene:
        tiles = GOAL * (torch.arange(self._cells) == int(world["prey"][0]))
        return Scene(tiles.view(self.options.size, -1), self.positions(world)[0], "prey")

    def state(self, world: World) -> Tensor:
        return self._scaled[torch.cat([world["cell"], world["prey"]], 1)].flatten(1)

    def _viewers(self, world: World) -> Tensor:
        cell = world["cell"]
        return torch.cat([cell, world["prey"]], 1) if self.options.prey_is_agent else cell
