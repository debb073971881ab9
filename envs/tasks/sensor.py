"""Sensor: three agents in a row, two of whom must scan a target together."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from commrl.core.settings import Settings, setting
from commrl.envs.tasks.base import FLOOR, GOAL, MAX_HORIZON, Scene, Task, World

PREVIOUS, NEXT, REST = 1, 3, 4  # actions 0 and 2 scan where nothing ever is
SCAN_COST, FIRST_PRIZE, SECOND_PRIZE = 5.0, 20.0, 30.0
NO_NEIGHBOUR = -1.0


@dataclass(frozen=True, kw_only=True)
class SensorOptions(Settings):
    chance: float = setting(0.5, "that the second target is there", 0, 1)
    horizon: int = setting(1, "steps, each with a new draw", 1, MAX_HORIZON)


class Sensor(Task):
    """The first agent should rest if the second target is there, which only the others see."""

    def setup(self) -> None:
        self.n_agents, self.n_actions, self.obs_size = 3, 5, 2

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        flawless = torch.ones(count, dtype=torch.bool, device=self.device)
        return self.draw(count, generator) | {"flawless": flawless}

    def draw(self, count: int, generator: Generator) -> World:
        uniform = torch.rand(count, generator=generator, device=self.device)
        return {"second": uniform < self.options.chance}

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        first, second = ((action[:, :-1] == NEXT) & (action[:, 1:] == PREVIOUS)).unbind(1)
        prize = FIRST_PRIZE * first + SECOND_PRIZE * (second & world["second"])
        reward = prize - SCAN_COST * (action != REST).sum(1)
        best = torch.where(world["second"], SECOND_PRIZE, FIRST_PRIZE) - 2 * SCAN_COST
        flawless, last = world["flawless"] & (reward == best), world["step"] >= self.horizon - 1
        changes = {"flawless": flawless, "terminated": last, "success": flawless & last}
        changes["second"] = world["second"].where(last, noise["second"])
        return changes, reward[:, None].repeat(1, self.n_agents)

    def observe(self, world: World) -> Tensor:
        gaps = torch.nn.functional.pad(self.state(world), [1, 1], value=NO_NEIGHBOUR)
        return torch.stack([gaps[:, :-1], gaps[:, 1:]], -1)

    def state(self, world: World) -> Tensor:
        second = world["second"].float()
        return torch.stack([torch.ones_like(second), second], 1)

    def positions(self, world: World) -> Tensor:
        places = torch.zeros(len(world["step"]), self.n_agents, 2, device=self.device)
        places[..., 1] = torch.arange(self.n_agents, device=self.device)
        return places

    def facts(self, world: World) -> World:
        return {"second target": world["second"]}

    def scene(self, world: World, action: Tensor | None) -> Scene:
        tiles = torch.tensor([[FLOOR, GOAL, FLOOR, GOAL if world["second"][0] else FLOOR, FLOOR]])
        return Scene(tiles, 2 * self.positions(world)[0], "target")
