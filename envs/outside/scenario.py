"""A VMAS scenario as a task."""

import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor
from vmas.simulator.environment import Environment

from commrl.core.errors import InputError, TaskError
from commrl.envs.outside.base import MAX_ACTIONS, OutsideTask, restrict
from commrl.envs.outside.description import Actions, ActionSpace, Description
from commrl.envs.outside.figures import MASK, mask_origin
from commrl.envs.outside.finding import as_task_error, named_by, takes_any
from commrl.envs.outside.game import declared_limit
from commrl.envs.outside.observations import Flattener
from commrl.envs.outside.reported import read_batched
from commrl.envs.outside.trying import Trial
from commrl.envs.tasks.base import Scene, World

LIMIT = 100  # steps, for a scenario that declares no limit
_VMAS_OPTIONS = ("continuous_actions", "multidiscrete_actions", "max_steps")
# These change only the form in which VMAS hands over the same steps, and commrl has its own.
_IGNORED_OPTIONS = ("dict_spaces", "terminated_truncated", "clamp_actions", "grad_enabled")


class ScenarioTask(OutsideTask):
    """The time limit is commrl's, because VMAS would report its own as a termination."""

    deaths = births = False

    def describe(self) -> tuple[Description, Trial]:
        self._rng = [torch.get_rng_state(), np.random.get_state(), random.getstate()]
        given = self.source.arguments
        discrete = self.options.discrete or given.get("multidiscrete_actions")
        if discrete and given.get("continuous_actions"):
            raise InputError("env.continuous_actions needs --learner mappo, ippo or reinforce")
        self._discrete = self._multi_discrete = False
        with as_task_error(self.source.name, "being made"):
            self._env = env = self._built(1, 0)
            seen, infos = self._observe()
        # A mask is for discrete actions, so a scenario that has one is meant for those.
        masked = any(isinstance(x, Mapping) and MASK in x for x in (*seen, *infos))
        continuous_by_default = not masked or self.source.format_1
        self._discrete = bool(
            discrete or not given.get("continuous_actions", continuous_by_default)
        )
        counts = [_counts(agent, env.world) for agent in env.agents if self._discrete]
        too_many = any(math.prod(own) > MAX_ACTIONS for own in counts)
        self._multi_discrete = bool(given.get("multidiscrete_actions") or too_many)
        spaces = [ActionSpace(own if self._multi_discrete else (math.prod(own),)) for own in counts]
        spaces = spaces or [ActionSpace.between(x.low, x.high) for x in env.action_space]
        self._shapes = [[tuple(x.shape[1:]) for x in self._leaves(own)] for own in seen]
        self._flattener = flat = Flattener(self._shapes, self.source.image_side)
        state = None if self.source.format_1 else infos[0].get("state")
        self.description = found = Description(
            "a VMAS scenario",
            [agent.name for agent in env.agents],
            Actions(spaces),
            flat.size,
            image=flat.image,
            state_size=state.numel() if isinstance(state, Tensor) else 0,
            # Football's second side is marked only by its name.
            teams=[agent.adversary or agent.name.startswith("agent_red") for agent in env.agents],
            origins={"state": "`state` in the first agent's info"},
        )
        self._offered = torch.from_numpy(found.actions.offered).to(self.device)
        with as_task_error(self.source.name, "being made"):
            self._outputs(seen, infos, 1)
        own_limit = None if self.source.format_1 else declared_limit(env.scenario)
        if given.get("max_steps"):
            self.horizon_origin = "as given"
        elif not own_limit:
            self.horizon_origin = "since VMAS sets no limit"
        return found, Trial(given.get("max_steps") or own_limit or LIMIT)

    def reset_simulator(self, count: int, generator: Generator) -> dict[str, Any]:
        (seed,) = self.seeds(1, generator)
        with as_task_error(self.source.name, "reset"):
            if self.chosen is None:
                # Rebuild it, since some scenarios keep state that their reset does not clear.
                self._env = self._built(count, seed)
            else:
                with self._own_rng():
                    for row in self.rows(count):
                        self._env.reset_at(row, return_observations=False)
            return self._outputs(*self._observe(), count)

    def step_simulator(self, world: World, action: Tensor) -> dict[str, Any]:
        spaces, count = self.description.actions.spaces, len(action)
        action = self.legal_when_idle(action, self._legal)
        orders = [
            own.view(count, -1)[:, : len(space.low or space.counts)].clone()
            for own, space in zip(action.unbind(1), spaces, strict=True)
        ]
        with as_task_error(self.source.name, "a step"), self._own_rng():
            seen, rewards, done, infos = self._env.step(orders)
            for name, own in zip(self.description.names, rewards, strict=True):
                if own.numel() != count:
                    raise TaskError(
                        f"the reward of {name} has shape {list(own.shape)}, and must have one "
                        f"value for each of the {count} environments"
                    )
            reward = torch.stack([own.reshape(count) for own in rewards], 1).float()
            return self._outputs(seen, infos, count) | {"terminated": done, "reward": reward}

    def positions(self, world: World) -> Tensor:
        places = torch.stack([agent.state.pos for agent in self._env.agents], 1)
        return places.expand(len(world["step"]), -1, -1)

    def heuristic(self) -> Callable[[Tensor], Tensor]:
        kind = type(self._env.scenario).make_world.__globals__.get("HeuristicPolicy")
        if kind is None or self._discrete:
            lacks = "continuous actions" if kind else "a HeuristicPolicy beside its scenario"
            raise InputError(f"the heuristic needs {lacks}, which {self.source.name} lacks")
        with as_task_error(self.source.name, "its heuristic"):
            policy, ranges = kind(continuous_action=True), [x.u_range for x in self._env.agents]
        sizes = [sum(map(math.prod, shapes)) for shapes in self._shapes]

        def act(observation: Tensor) -> Tensor:
            seen = observation.flatten(0, -3)
            action = seen.new_zeros(*seen.shape[:2], self.n_actions)
            with as_task_error(self.source.name, "its heuristic"):
                for slot, (size, reach) in enumerate(zip(sizes, ranges, strict=True)):
                    own = policy.compute_action(seen[:, slot, :size].clone(), reach) / reach
                    action[:, slot, : own.shape[-1]] = own
            return action.view(*observation.shape[:-1], -1)

        return act

    def scene(self, world: World, action: Tensor | None) -> Scene:
        try:
            with self._own_rng():
                return Scene.of_picture(self._env.render("rgb_array"))
        except ImportError as error:
            raise InputError(f"VMAS needs OpenGL, EGL and GLU to draw ({error})") from None

    def _built(self, count: int, seed: int) -> Any:
        scenario = self.source.make()
        named = named_by(scenario.make_world) - {"batch_dim", "device"}
        left = self.source.left_over().items()
        options = {
            k: v for k, v in left if k in named or k not in (*_VMAS_OPTIONS, *_IGNORED_OPTIONS)
        }
        if not takes_any(scenario.make_world) and (unknown := options.keys() - named):
            raise self.source.unknown_option(min(unknown), named)
        # Bind the options here, or `Environment` would take those that share a name with its own.
        scenario.make_world = partial(scenario.make_world, **options)
        with self._own_rng(), warnings.catch_warnings():
            warnings.filterwarnings("error", "Scenario kwargs")
            try:
                return Environment(
                    scenario,
                    count,
                    self.device,
                    continuous_actions=not self._discrete,
                    multidiscrete_actions=self._multi_discrete,
                    seed=seed,
                    clamp_actions=True,
                )
            except UserWarning as unused:
                raise InputError(
                    f"{self.source.name}: {unused}".partition(" This will")[0]
                ) from None

    @contextmanager
    def _own_rng(self) -> Iterator[None]:
        """All VMAS environments in a process would otherwise draw from one stream."""
        others = list(Environment.vmas_random_state)
        Environment.vmas_random_state[:] = self._rng
        try:
            yield
        finally:
            self._rng = list(Environment.vmas_random_state)
            Environment.vmas_random_state[:] = others

    def _observe(self) -> tuple[Any, Any]:
        """Observations and infos. Some scenarios have no info until a reward has been computed."""
        with self._own_rng():
            seen = self._env.get_from_scenario(True, False, False, False)[0]
            try:
                return seen, self._env.get_from_scenario(False, False, True, False)[0]
            except AttributeError, KeyError:
                return seen, [{}] * len(seen)

    def _outputs(self, observations: list[Any], infos: list[Any], count: int) -> dict[str, Any]:
        found = self.description
        flat = torch.zeros(count, len(found.names), found.obs_size, device=self.device)
        self._legal = legal = self._offered.repeat(count, 1, 1)
        for slot, (seen, info) in enumerate(zip(observations, infos, strict=True)):
            arrays, name = list(self._leaves(seen)), found.names[slot]
            if (shapes := [tuple(x.shape[1:]) for x in arrays]) != self._shapes[slot]:
                first = self._shapes[slot]
                raise TaskError(f"the observation of {name} changed shape from {first} to {shapes}")
            self._flattener.write(slot, arrays, flat[:, slot])
            masked = isinstance(seen, Mapping) and MASK in seen
            if (mask := (seen if masked else info).get(MASK)) is not None:
                unused = "" if self._discrete else "; continuous actions ignore it"
                found.origins["masks"] = mask_origin(masked) + unused
                if self._discrete:
                    restrict(legal[:, slot], mask.reshape(count, -1), found, slot)
        outputs = {"observation": flat, "legal": legal, "alive": legal.any(-1)}
        if found.state_size:
            outputs["state"] = infos[0]["state"].reshape(count, -1).float()
        return outputs | read_batched(infos, flat.new_zeros(count), found.origins)

    def _leaves(self, seen: Any) -> Iterator[Tensor]:
        if isinstance(seen, Mapping):
            for key, part in seen.items():
                if key != MASK or self.source.format_1:
                    yield from self._leaves(part)
        else:
            yield seen.float()


def _counts(agent: Any, world: Any) -> tuple[int, ...]:
    """The number of options in each dimension of an agent's action, with VMAS's communication."""
    counts = tuple(agent.discrete_action_nvec)
    return (*counts, world.dim_c) if world.dim_c and not agent.silent else counts
