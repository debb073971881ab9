"""Spread: four agents must cover the four corners of a 6 × 6 grid."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from commrl.core.settings import Settings, setting
from commrl.envs.tasks import grid
from commrl.envs.tasks.base import GOAL, MAX_HORIZON, Scene, Task, World

SIDE = 6
STARTS = ((3, 3), (2, 3), (3, 2), (2, 2))
CORNERS = (0, SIDE - 1, SIDE * (SIDE - 1), SIDE * SIDE - 1)
ACTIONS = (grid.DOWN, grid.LEFT, grid.UP, grid.RIGHT, grid.STAY)


@dataclass(frozen=True, kw_only=True)
class SpreadOptions(Settings):
    horizon: int = setting(50, "steps before an episode is truncated", 1, MAX_HORIZON)


class Spread(Task):
    """Cover the four corners."""

    def setup(self) -> None:
        self.n_agents, self.n_actions, self.obs_size = len(STARTS), len(ACTIONS), 2
        self.state_high = SIDE * SIDE - 1
        self._moves = grid.moves(SIDE, SIDE, ACTIONS).to(self.device)
        self._observations = grid.scaled_coordinates(SIDE, SIDE).to(self.device)
        self._corner = torch.isin(torch.arange(SIDE * SIDE), torch.tensor(CORNERS)).to(self.device)
        self._starts = torch.tensor([row * SIDE + col for row, col in STARTS], device=self.device)

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        cell = self._starts.repeat(count, 1)
        return {"cell": cell, "finished": torch.zeros_like(cell, dtype=torch.bool)}

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        before, finished = world["cell"], world["finished"]
        targets = before.where(finished, self._moves[before, action])
        cell, covered = before.clone(), []
        # Agents move one at a time, so each meets the moves of those before it.
        for agent, target in enumerate(targets.unbind(1)):
            taken = (cell == target[:, None]).any(1)
            cell[:, agent] = before[:, agent].where(taken, target)
            covered.append(self._corner[cell].all(1))
        reward = (self._corner[cell] & ~finished).float() - 1
        finished = finished | torch.stack(covered, 1)
        won = finished.all(1)
        return {"cell": cell, "finished": finished, "terminated": won, "success": won}, reward

    def observe(self, world: World) -> Tensor:
        return self._observations[world["cell"]]

    def positions(self, world: World) -> Tensor:
        return grid.places(world["cell"], SIDE)

    def scene(self, world: World, action: Tensor | None) -> Scene:
        tiles = GOAL * self._corner.view(SIDE, SIDE)
        return Scene(tiles, self.positions(world)[0], "corner")

    def state(self, world: World) -> Tensor:
        return world["cell"].float()
