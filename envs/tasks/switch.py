"""The switch riddle: prisoners must tell when all have been in a room that holds one bit."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from commrl.core.settings import Settings, setting
from commrl.envs.tasks.base import DOOR, FLOOR, GOAL, MAX_HORIZON, Medium, Scene, Task, World

TELL = 1  # action 0 passes


@dataclass(frozen=True, kw_only=True)
class SwitchOptions(Settings):
    agents: int = setting(3, "prisoners", 2, 256)
    horizon: int | None = setting(None, "days; none: 4 × agents - 6", 1, MAX_HORIZON)


class Switch(Task):
    """Only the day's occupant may tell, and it hears one bit from the occupant before."""

    medium = Medium(bits=1, delay=1)

    def setup(self) -> None:
        self.n_agents, self.n_actions, self.obs_size = self.options.agents, 2, 1
        self.horizon = self.horizon or 4 * self.n_agents - 6
        self._slots = torch.arange(self.n_agents, device=self.device)

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        today = self.draw(count, generator)
        return today | {"visited": today["inside"]}

    def draw(self, count: int, generator: Generator) -> World:
        drawn = torch.randint(self.n_agents, (count, 1), generator=generator, device=self.device)
        return {"inside": drawn == self._slots}

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        told = ((action == TELL) & world["inside"]).any(1)
        won = told & world["visited"].all(1)
        over = told | (world["step"] >= self.horizon - 1)
        inside = world["inside"].where(over[:, None], noise["inside"])
        changes = {"inside": inside, "visited": world["visited"] | inside}
        reward = (2.0 * won - told.float())[:, None].repeat(1, self.n_agents)
        return changes | {"terminated": over, "success": won}, reward

    def observe(self, world: World) -> Tensor:
        return world["inside"].unsqueeze(-1).float()

    def legal(self, world: World) -> Tensor:
        return torch.stack([torch.ones_like(world["inside"]), world["inside"]], -1)

    def linked(self, world: World) -> Tensor:
        return world["inside"].clone()

    def state(self, world: World) -> Tensor:
        day = world["step"][:, None].clamp(max=self.horizon) / self.horizon
        return torch.cat([world["inside"], world["visited"], day], 1)

    def facts(self, world: World) -> World:
        return {"prisoners who have been inside": world["visited"].sum(1)}

    def scene(self, world: World, action: Tensor | None) -> Scene:
        """The room is the top row, and the cells are below it."""
        tiles = torch.full((3, self.n_agents), FLOOR)
        tiles[0], tiles[2] = DOOR, GOAL * world["visited"][0].cpu()
        places = torch.stack([2.0 * ~world["inside"][0], self._slots], 1)
        return Scene(tiles, places, "has been inside")
