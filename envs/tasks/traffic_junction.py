"""Traffic Junction: cars that cannot see each other choose gas or brake at crossings."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch
from torch import Generator, Tensor

from commrl.core.settings import Settings, setting
from commrl.envs.tasks import grid
from commrl.envs.tasks.base import FLOOR, MAX_AGENTS, MAX_HORIZON, WALL, CompactTask, Scene, World
from commrl.envs.tasks.roads import MAPS

GAS = 0
AGE_COST, CRASH_COST = 0.01, 10.0
ADD_RATES = {"easy": (0.1, 0.3), "medium": (0.05, 0.2), "hard": (0.02, 0.05)}
RAMP_START, RAMP_EPOCHS = 250, 1000


@dataclass(frozen=True, kw_only=True)
class TrafficJunctionOptions(Settings):
    roads: Literal["easy", "medium", "hard"] = setting("easy", "the road map")
    slots: int = setting(5, "most cars at once", 1, MAX_AGENTS)
    vision: int = setting(0, "cells seen in each direction", 0, 5)
    horizon: int = setting(20, "steps before an episode is truncated", 1, MAX_HORIZON)
    add_rate: float | None = setting(
        None, "fixed chance of a car per entry and step; none: the map's curriculum", 0, 1
    )
    curriculum_epochs: int = setting(
        2000, "epochs of the curriculum that a run's schedule spans; more ends it sooner", 1, 10**9
    )


PRESETS = {
    "easy": TrafficJunctionOptions(),
    "medium": TrafficJunctionOptions(roads="medium", slots=10, horizon=40),
    "hard": TrafficJunctionOptions(roads="hard", slots=20, horizon=80),
}


def curriculum(low: float, high: float) -> list[float]:
    """The add rate at each epoch until it stops rising.

    The rate is summed and floored in floats as in the original, which stops easy at 0.29.
    """
    exact = list(accumulate([(high - low) / RAMP_EPOCHS] * RAMP_EPOCHS, initial=low))[1:]
    return [low] * RAMP_START + [round(0.01 * (rate // 0.01), 2) for rate in exact]


class TrafficJunction(CompactTask):
    """Cross without a crash."""

    stats = ("completed",)
    deaths = births = True

    def setup(self) -> None:
        roads, device = MAPS[self.options.roads], self.device
        low, high = ADD_RATES[self.options.roads]
        self._curriculum = curriculum(low, high)
        rate = high if self.options.add_rate is None else self.options.add_rate
        self.add_rate = torch.tensor(rate, dtype=torch.double, device=device)
        self.n_agents, self.n_actions = self.options.slots, 2
        self._cells, self._entry_count = roads.side**2, len(roads.entries)

        routes = [[row * roads.side + col for row, col in route] for route in roads.routes()]
        longest = max(map(len, routes))
        self._lengths = torch.tensor([len(route) for route in routes], device=device)
        self._routes = torch.tensor([r + [0] * (longest - len(r)) for r in routes], device=device)
        self._routes_per_entry = len(routes) // self._entry_count

        window = grid.windows(roads.side, self.options.vision)
        channels = roads.off_road_id + 3
        self.obs_size, self.entries = 2 + window.shape[1] * channels, 2 + 2 * window.shape[1]
        ids = torch.tensor([n for row in roads.cell_ids() for n in row] + [roads.off_road_id])
        first = 2 + channels * torch.arange(window.shape[1]).expand_as(window)
        own = torch.arange(2).expand(self._cells, 2)
        index = torch.cat([own, first + ids[window], first + channels - 1], 1)
        self._index, self._window = index.int().to(device), window.to(device)
        self._scaled = (grid.coordinates(roads.side, roads.side) / (roads.side - 1)).to(device)

    def set_progress(self, progress: float) -> None:
        if self.options.add_rate is None:
            epoch = int(progress * self.options.curriculum_epochs)
            self.add_rate.fill_(self._curriculum[min(epoch, len(self._curriculum) - 1)])

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        zeros = torch.zeros(count, self.n_agents, dtype=torch.long, device=self.device)
        none = zeros.bool()
        counters = dict.fromkeys(("cell", "route", "distance", "age", "last_action"), zeros)
        flags = {"alive": none, "born": ~none, "left": none, "success": ~none[:, 0]}
        return counters | flags | {"completed": zeros[:, 0]}

    def draw(self, count: int, generator: Generator) -> World:
        """Which entries get a car, on which route, and the order in which slots are filled."""
        sizes = [self._entry_count, self._entry_count, self.n_agents]
        uniform = torch.rand(count, sum(sizes), generator=generator, device=self.device)
        arrival, choice, priority = uniform.split(sizes, 1)
        entry = torch.arange(self._entry_count, device=self.device)
        route = entry * self._routes_per_entry + (choice * self._routes_per_entry).long()
        return {"arrives": arrival < self.add_rate, "route": route, "priority": priority}

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        distance = world["distance"] + (world["alive"] & (action == GAS))
        left = distance == self._lengths[world["route"]]
        stays = world["alive"] & ~left

        # The k-th arrival takes the k-th empty slot, while there is one.
        # Adding 2 ranks the occupied slots last.
        rank = (noise["priority"] + 2 * stays).argsort(1).argsort(1)
        arrivals = noise["arrives"].cumsum(1)
        born = ~stays & (rank < arrivals[:, -1:])
        entry = torch.searchsorted(arrivals, rank + 1).clamp(max=self._entry_count - 1)
        route = noise["route"].gather(1, entry).where(born, world["route"])

        alive = stays | born
        distance, age = distance * stays, (world["age"] + 1) * stays
        cell = self._routes[route, distance] * alive
        crashed = alive & (grid.occupancy(cell, alive.float(), self._cells).gather(1, cell) > 1)
        changes = {
            "cell": cell,
            "route": route,
            "distance": distance,
            "age": age,
            "last_action": action.where(stays, world["last_action"]),
            "alive": alive,
            "born": born,
            "left": left,
            "success": world["success"] & ~crashed.any(1),
            "completed": world["completed"] + left.sum(1),
        }
        return changes, -AGE_COST * age - CRASH_COST * crashed

    def lives(self, world: World) -> tuple[Tensor, Tensor, Tensor]:
        return world["alive"].clone(), world["born"].clone(), world["left"].clone()

    def observe_compact(self, world: World) -> tuple[Tensor, Tensor]:
        cell, alive = world["cell"], world["alive"].float()
        window = self._window[cell]
        cars = grid.occupancy(cell, alive, self._cells).gather(1, window.flatten(1)).view_as(window)
        own = [world["last_action"][..., None], self._route_share(world)]
        value = torch.cat([*own, torch.ones_like(cars), cars], -1)
        return self._index[cell], value * alive[..., None]

    def positions(self, world: World) -> Tensor:
        return grid.places(world["cell"], MAPS[self.options.roads].side)

    def scene(self, world: World, action: Tensor | None) -> Scene:
        tiles = torch.full((self._cells,), WALL)
        for route, length in zip(self._routes.cpu(), self._lengths.tolist(), strict=True):
            tiles[route[:length]] = FLOOR
        return Scene(tiles.view(MAPS[self.options.roads].side, -1), self.positions(world)[0])

    def state(self, world: World) -> Tensor:
        alive = world["alive"][..., None]
        cars = torch.cat([alive, self._scaled[world["cell"]], self._route_share(world)], -1)
        return (cars * alive).flatten(1)

    def _route_share(self, world: World) -> Tensor:
        return world["route"][..., None] / (len(self._routes) - 1)
