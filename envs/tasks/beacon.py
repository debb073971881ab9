"""Beacon: one agent glimpses which door pays, and all must pick it at the end."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn.functional import one_hot

from commrl.core.settings import Settings, setting
from commrl.envs.tasks.base import DOOR, FLOOR, GOAL, MAX_AGENTS, WALL, Scene, Task, World

ROUTINE_SYMBOLS = 4


@dataclass(frozen=True, kw_only=True)
class BeaconOptions(Settings):
    agents: int = setting(4, "team size", 1, MAX_AGENTS)
    doors: int = setting(5, "doors, of which one pays", 2, 256)
    horizon: int = setting(8, "steps; the cue comes in the first half", 2, 1000)


class Beacon(Task):
    """One agent sees one rare cue, which the others can learn only from a message."""

    def setup(self) -> None:
        self.n_agents, self.n_actions = self.options.agents, self.options.doors
        self.obs_size = self.horizon + ROUTINE_SYMBOLS + self.n_actions
        # The extra row, all zeros, is the clock once the episode is over.
        self._clock = torch.eye(self.horizon + 1, self.horizon, device=self.device)

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        sizes = {"door": self.n_actions, "witness": self.n_agents, "moment": self.horizon // 2}
        secret = {name: self._uniform(size, (count, 1), generator) for name, size in sizes.items()}
        return secret | self.draw(count, generator)

    def draw(self, count: int, generator: Generator) -> World:
        return {"routine": self._uniform(ROUTINE_SYMBOLS, (count, self.n_agents), generator)}

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        last = world["step"] >= self.horizon - 1
        right = (action == world["door"]) & last[:, None]
        reward = right.float().mean(1, keepdim=True).repeat(1, self.n_agents)
        return noise | {"terminated": last, "success": right.all(1)}, reward

    def observe(self, world: World) -> Tensor:
        agents = torch.arange(self.n_agents, device=self.device)
        cued = (agents == world["witness"]) & (world["step"][:, None] == world["moment"])
        symbol = (ROUTINE_SYMBOLS + world["door"]).where(cued, world["routine"])
        clock = self.state(world)[:, None].expand(-1, self.n_agents, -1)
        return torch.cat([clock, one_hot(symbol, ROUTINE_SYMBOLS + self.n_actions)], -1)

    def facts(self, world: World) -> World:
        door, cued = world["door"][:, 0].float(), world["step"] >= world["moment"][:, 0]
        return {
            "door, before the cue": door.where(~cued, torch.nan),
            "door, after the cue": door.where(cued, torch.nan),
        }

    def scene(self, world: World, action: Tensor | None) -> Scene:
        """Draw doors above the agents. The witness steps forward when it sees the cue."""
        width, step = max(self.n_actions, self.n_agents), int(world["step"][0])
        tiles = torch.full((4, width), FLOOR)
        tiles[0] = torch.where(torch.arange(width) < self.n_actions, DOOR, WALL)
        if step >= world["moment"][0]:
            tiles[0, int(world["door"][0])] = GOAL
        columns = torch.linspace(0, width - 1, self.n_agents)
        places = torch.stack([torch.full_like(columns, 3), columns], 1)
        places[int(world["witness"][0]), 0] -= float(step == world["moment"][0])
        if action is not None and step >= self.horizon:
            places = torch.stack([torch.zeros_like(columns), action[0].cpu()], 1)
        return Scene(tiles, places, "paying door")

    def state(self, world: World) -> Tensor:
        # A mixer that knew the door could explain the reward without the agents' help.
        return self._clock[world["step"].clamp(max=self.horizon)]

    def _uniform(self, size: int, shape: tuple[int, int], generator: Generator) -> Tensor:
        return torch.randint(size, shape, generator=generator, device=self.device)
