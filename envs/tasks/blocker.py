"""Blocker: one of three agents must slip through a gap that moves away from them."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from commrl.core.settings import Settings, setting
from commrl.envs.tasks import grid
from commrl.envs.tasks.base import FLOOR, GOAL, MAX_HORIZON, WALL, Scene, Task, World
from commrl.envs.tasks.spread import ACTIONS

HEIGHT, WIDTH = 4, 7
LAST_ROW = (HEIGHT - 1) * WIDTH  # the first cell of the closed row
FIRST, MIDDLE, LAST = 0, 3, 6  # the columns that the gap visits


@dataclass(frozen=True, kw_only=True)
class BlockerOptions(Settings):
    fresh: bool = setting(True, "redraw the starts and centre the gap at every reset")
    horizon: int = setting(40, "steps before an episode is truncated", 1, MAX_HORIZON)


class Blocker(Task):
    """Get one agent past the blockers."""

    def setup(self) -> None:
        self.n_agents, self.n_actions, self.obs_size = 3, len(ACTIONS), 2
        self.state_high = HEIGHT * WIDTH - 1
        self._moves = grid.moves(HEIGHT, WIDTH, ACTIONS).to(self.device)
        self._observations = grid.scaled_coordinates(HEIGHT, WIDTH).to(self.device)
        self._guarded = LAST_ROW - WIDTH + torch.tensor([FIRST, MIDDLE, LAST], device=self.device)

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        fresh = self.options.fresh
        if previous is not None and not fresh:
            return {"cell": previous["home"], "home": previous["home"], "gap": previous["gap"]}
        home = grid.distinct(count if fresh else 1, self.n_agents, WIDTH, generator)
        home = home.expand(count, -1)
        return {"cell": home, "home": home, "gap": torch.full_like(home[:, 0], MIDDLE)}

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        before, gap = world["cell"], world["gap"]
        opening = (LAST_ROW + gap)[:, None]
        targets = self._moves[before, action]
        wants = (targets != before) & ((targets < LAST_ROW) | (targets == opening))
        # Agents move in turn, and cannot enter a marked cell. The marks are the bits of an integer.
        # As in the original, the cells where agents stand start marked only on the first step.
        left, entered = 1 << before, 1 << targets
        marked, moved = left.sum(1) * (world["step"] == 0), []
        for tries, old, new in zip(wants.T, left.T, entered.T, strict=True):
            moved.append(tries & (marked & new == 0))
            marked = (marked & ~old | new).where(moved[-1], marked)
        cell = targets.where(torch.stack(moved, 1), before)

        won = (cell == opening).any(1)
        at_first, at_middle, at_last = (cell[..., None] == self._guarded).any(1).unbind(1)
        centred = gap == MIDDLE
        shifts = at_middle.where(centred, at_first | at_last) & ~won
        gap = (at_first * LAST).where(centred, MIDDLE).where(shifts, gap)
        reward = (2.0 * won - 1)[:, None].repeat(1, self.n_agents)
        return {"cell": cell, "gap": gap, "terminated": won, "success": won}, reward

    def observe(self, world: World) -> Tensor:
        return self._observations[world["cell"]]

    def positions(self, world: World) -> Tensor:
        return grid.places(world["cell"], WIDTH)

    def facts(self, world: World) -> World:
        return {"gap": world["gap"]}

    def scene(self, world: World, action: Tensor | None) -> Scene:
        tiles = torch.full((HEIGHT, WIDTH), FLOOR)
        tiles[-1] = WALL
        tiles[-1, int(world["gap"][0])] = GOAL
        return Scene(tiles, self.positions(world)[0], "gap")

    def state(self, world: World) -> Tensor:
        return world["cell"].float()
