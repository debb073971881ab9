"""A VMAS scenario as a task, with its discrete actions."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import vmas
from torch import Generator, Tensor
from torch.nn.functional import pad
from vmas.simulator.environment import Environment

from commrl.core.errors import InputError
from commrl.envs.outside.base import OutsideTask
from commrl.envs.tasks.base import Scene, World

STOCK = (*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios)


class ScenarioTask(OutsideTask):
    """`source()` gives a scenario, or a stock one's name, and the arguments of its world.

    The time limit is commrl's, because VMAS would report its own as a termination.
    """

    def setup(self) -> None:
        self._streams = [torch.get_rng_state(), np.random.get_state(), random.getstate()]
        self._env = self._built(1, 0)
        with self._own_streams():
            sizes = [_flat(seen).shape[1] for seen in self._env.reset()]
        self.set_sizes(sizes, (space.n for space in self._env.action_space), None)

    def team_of_each_agent(self) -> list[int]:
        return [int(agent.adversary != self._env.agents[0].adversary) for agent in self._env.agents]

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        (seed,) = self.seeds(1, generator)
        if self.chosen is None:
            # Built anew, since some scenarios carry more than their reset clears.
            self._env = self._built(count, seed)
        with self._own_streams():
            for row in self.rows(count) if self.chosen is not None else ():
                self._env.reset_at(row, return_observations=False)
            (seen,) = self._env.get_from_scenario(True, False, False, False)
        return {"observation": self._stacked(seen)}

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        with self._own_streams():
            seen, rewards, done, _ = self._env.step(list(action.T.clone()))
        reward = torch.stack([paid.reshape(len(action)) for paid in rewards], 1).float()
        return {"observation": self._stacked(seen), "terminated": done}, reward

    def legal(self, world: World) -> Tensor:
        return self.offered.repeat(len(world["step"]), 1, 1)

    def positions(self, world: World) -> Tensor:
        return torch.stack([agent.state.pos for agent in self._env.agents], 1)

    def scene(self, world: World, action: Tensor | None) -> Scene:
        try:
            with self._own_streams():
                return Scene.of_picture(self._env.render("rgb_array"))
        except ImportError as error:
            raise InputError(f"VMAS needs OpenGL, EGL and GLU to draw ({error})") from None

    def _built(self, count: int, seed: int) -> Any:
        scenario, arguments = self.source()
        with self._own_streams():
            return vmas.make_env(scenario, count, self.device, False, seed=seed, **arguments)

    @contextmanager
    def _own_streams(self) -> Iterator[None]:
        """All VMAS environments in a process would otherwise draw from one stream."""
        others = list(Environment.vmas_random_state)
        Environment.vmas_random_state[:] = self._streams
        try:
            yield
        finally:
            self._streams = list(Environment.vmas_random_state)
            Environment.vmas_random_state[:] = others

    def _stacked(self, observations: list[Any]) -> Tensor:
        flat = map(_flat, observations)
        return torch.stack([pad(seen, [0, self.obs_size - seen.shape[1]]) for seen in flat], 1)


def _flat(seen: Any) -> Tensor:
    if isinstance(seen, dict):
        return torch.cat([_flat(part) for part in seen.values()], 1)
    return seen.reshape(len(seen), -1).float()
