"""A VMAS scenario as a task."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import vmas
from torch import Generator, Tensor
from vmas.simulator.environment import Environment

from commrl.core.errors import InputError, TaskError, unknown_name
from commrl.envs.outside.base import OutsideTask
from commrl.envs.outside.description import Actions, ActionSpace, Description
from commrl.envs.outside.finding import blaming
from commrl.envs.outside.observations import Flattener
from commrl.envs.tasks.base import Scene, World

STOCK = (*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios)
LIMIT = 100  # steps; scenarios have no limit of their own


class ScenarioTask(OutsideTask):
    """The time limit is commrl's, because VMAS would report its own as a termination."""

    deaths = births = False

    def describe(self) -> Description:
        self._streams = [torch.get_rng_state(), np.random.get_state(), random.getstate()]
        given = self.source.arguments
        if self.options.discrete and given.get("continuous_actions"):
            raise InputError("env.continuous_actions needs --learner mappo or reinforce")
        self._discrete = self.options.discrete or not given.get("continuous_actions", True)
        self._env = env = self._built(1, 0)
        limit = given.get("max_steps") or LIMIT
        self._shapes = [[tuple(x.shape[1:]) for x in _leaves(seen)] for seen in self._seen()]
        self._flattener = flat = Flattener(self._shapes, self.source.image_side)
        spaces = [
            ActionSpace((int(x.n),)) if self._discrete else ActionSpace.between(x.low, x.high)
            for x in env.action_space
        ]
        names = [agent.name for agent in env.agents]
        # Football's second side is marked only by its name.
        teams = [agent.adversary or agent.name.startswith("agent_red") for agent in env.agents]
        return Description(names, Actions(spaces), flat.size, limit, flat.image, teams=teams)

    def restarted(self, count: int, generator: Generator) -> World:
        (seed,) = self.seeds(1, generator)
        with blaming(self.source.name, "reset"):
            if self.chosen is None:
                # Built anew, since some scenarios carry more than their reset clears.
                self._env = self._built(count, seed)
            else:
                with self._own_streams():
                    for row in self.rows(count):
                        self._env.reset_at(row, return_observations=False)
            return self._shown(self._seen(), count)

    def stepped(self, world: World, action: Tensor) -> World:
        spaces, count = self.description.actions.spaces, len(action)
        orders = [
            (own[:, : len(space.low)] if self.continuous else own).clone()
            for own, space in zip(action.unbind(1), spaces, strict=True)
        ]
        with blaming(self.source.name, "a step"), self._own_streams():
            seen, rewards, done, _ = self._env.step(orders)
            reward = torch.stack([paid.reshape(count) for paid in rewards], 1).float()
            return self._shown(seen, count) | {"terminated": done, "reward": reward}

    def positions(self, world: World) -> Tensor:
        places = torch.stack([agent.state.pos for agent in self._env.agents], 1)
        return places.expand(len(world["step"]), -1, -1)

    def scene(self, world: World, action: Tensor | None) -> Scene:
        try:
            with self._own_streams():
                return Scene.of_picture(self._env.render("rgb_array"))
        except ImportError as error:
            raise InputError(f"VMAS needs OpenGL, EGL and GLU to draw ({error})") from None

    def _built(self, count: int, seed: int) -> Any:
        source = self.source
        if source.name.startswith("vmas/"):
            if (scenario := source.name.removeprefix("vmas/")) not in STOCK:
                raise unknown_name("VMAS scenario", scenario, STOCK)
            arguments = source.arguments
        else:
            scenario, arguments = source.make(), {} if source.takes() else source.arguments
        arguments = {
            k: v for k, v in arguments.items() if k not in ("continuous_actions", "max_steps")
        }
        with self._own_streams():
            return vmas.make_env(
                scenario,
                count,
                self.device,
                not self._discrete,
                seed=seed,
                clamp_actions=True,
                **arguments,
            )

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

    def _seen(self) -> Any:
        with self._own_streams():
            return self._env.get_from_scenario(True, False, False, False)[0]

    def _shown(self, observations: list[Any], count: int) -> World:
        flat = torch.zeros(count, self.n_agents, self.obs_size, device=self.device)
        for slot, seen in enumerate(observations):
            arrays = list(_leaves(seen))
            if (shapes := [tuple(x.shape[1:]) for x in arrays]) != self._shapes[slot]:
                name, first = self.description.names[slot], self._shapes[slot]
                raise TaskError(f"the observation of {name} changed shape from {first} to {shapes}")
            self._flattener.write(slot, arrays, flat[:, slot])
        return {"observation": flat, "alive": flat.new_ones(flat.shape[:2], dtype=torch.bool)}


def _leaves(seen: Any) -> Iterator[Tensor]:
    if isinstance(seen, dict):
        for part in seen.values():
            yield from _leaves(part)
    else:
        yield seen.float()
