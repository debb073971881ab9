"""A TorchRL environment whose agents are in groups, each with a key `(group, "action")`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import one_hot
from torchrl.data import Categorical, MultiCategorical, OneHot
from torchrl.envs import VmasWrapper
from torchrl.envs.utils import step_mdp

from commrl.core import choices, keys
from commrl.core.errors import InputError, TaskError
from commrl.envs.outside.base import OutsideTask
from commrl.envs.outside.description import Actions, ActionSpace, Description
from commrl.envs.outside.finding import blaming
from commrl.envs.outside.game import Game, Shown, blank
from commrl.envs.outside.observations import Flattener
from commrl.envs.tasks.base import World

# A group's keys that are not what its agents observe.
_NOT_OBSERVED = {"action_mask", "alive", "mask", "info", "is_init", "terminated", "team"}
_NOT_OBSERVED |= {"reward", "episode_reward"}


class Groups:
    """Translates between an environment's tensordicts and padded agents, for any batch shape."""

    def __init__(self, env: Any, image_side: int) -> None:
        self.env, self._axis = env, len(env.batch_size)
        self._acts = {key: env.full_action_spec[key] for key in env.action_keys}
        self._sees: dict[Any, list[Any]] = {}
        names, spaces, shapes = [], [], []
        for key, spec in self._acts.items():
            group = keys.path(key)[:-1]
            if not group or len(env.full_action_spec[group].shape) != self._axis + 1:
                raise InputError(
                    f"the action {key!r} must be in a group whose spec has an axis of agents, as "
                    'in ("agents", "action")'
                )
            seen = env.observation_spec[group]
            self._sees[key] = [
                k for k in seen.keys(True, True) if not _NOT_OBSERVED & set(keys.path(k))
            ]
            if not self._sees[key] or sum(keys.path(k)[:-1] == group for k in self._acts) > 1:
                raise InputError(f"the group {keys.name(group)} needs observations and one action")
            for agent in range(spec.shape[self._axis]):
                names.append(f"{keys.name(group)}_{agent}")
                spaces.append(_action_space(spec[(0,) * self._axis + (agent,)]))
                shapes.append([tuple(seen[k].shape[self._axis + 1 :]) for k in self._sees[key]])
        self._flattener = flat = Flattener(shapes, image_side)
        state = env.observation_spec.get(keys.STATE, None)
        size = state.shape[self._axis :].numel() if hasattr(state, "space") else 0
        limit = min(
            filter(None, (getattr(t, "max_steps", None) for t in env.modules())), default=None
        )
        self.description = Description(names, Actions(spaces), flat.size, limit, flat.image, size)

    def reset(self, seed: int) -> World:
        self._stream = torch.Generator().manual_seed(seed).get_state()
        with self._own_stream():
            self.env.set_seed(seed)
            self._now = self.env.reset()
        return self._shown(self._now)

    def reset_some(self, chosen: Tensor) -> World:
        with self._own_stream():
            self._now = self.env.reset(
                self._now.set("_reset", chosen.view_as(self._now[keys.DONE]))
            )
        return self._shown(self._now)

    def step(self, action: Tensor) -> World:
        for key, spec, slots in self._each():
            own = action.narrow(self._axis, slots.start, slots.stop - slots.start)
            self._now.set(key, self._order(own, spec, slots.start))
        with self._own_stream():
            stepped = self.env.step(self._now)
            shown, self._now = self._shown(stepped["next"]), step_mdp(stepped, exclude_reward=False)
            if self._axis:  # one that has ended must not be stepped again
                self._now = self.env.maybe_reset(self._now.clone())
        return shown

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        """Environments often seed and draw from the global generator, which is the policy's."""
        with torch.random.fork_rng([]):
            torch.set_rng_state(self._stream)
            yield
            self._stream = torch.get_rng_state()

    def _order(self, action: Tensor, spec: Any, slot: int) -> Tensor:
        actions = self.description.actions
        space = actions.spaces[slot]
        if (parts := len(space.counts)) and actions.continuous:
            action = choices.best(action[..., : parts * actions.width], parts)
        action = action.reshape(*spec.shape[: self._axis + 1], -1)[..., : parts or len(space.low)]
        action = one_hot(action, space.counts[0]) if isinstance(spec, OneHot) else action
        return action.reshape(spec.shape).to(spec.dtype)

    def _each(self) -> Iterator[tuple[Any, Any, slice]]:
        first = 0
        for key, spec in self._acts.items():
            yield key, spec, slice(first, first := first + spec.shape[self._axis])

    def _shown(self, step: Any) -> World:
        batch, found = step.batch_size, self.description
        shown = {
            name: torch.from_numpy(x).to(step[keys.DONE].device).expand(batch + x.shape).clone()
            for name, x in blank(found).items()
        }
        for key, _, slots in self._each():
            group = step[keys.path(key)[:-1]]
            arrays = [self._observed(group, key, name) for name in self._sees[key]]
            for agent, slot in enumerate(range(slots.start, slots.stop)):
                own = [array.select(self._axis, agent) for array in arrays]
                self._flattener.write(slot, own, shown["observation"][..., slot, :])
            alive = group.get("alive", group.get("mask", None))
            if "mask" in group and keys.TRUNCATED in group:
                # PettingZoo's mask drops those whom a time limit stops, but their value goes on.
                stopped = group[keys.TRUNCATED] & ~group[keys.TERMINATED]
                alive = alive | (stopped.view_as(alive) & step[keys.DONE])
            shown["alive"][..., slots] = True if alive is None else alive.reshape(*batch, -1)
            if (reward := group.get("reward", step.get("reward", None))) is not None:
                shown["reward"][..., slots] = reward.reshape(*batch, -1)
            counts = found.actions.spaces[slots.start].counts
            if counts and (mask := group.get("action_mask", None)) is not None:
                parts = mask.bool().flatten(self._axis + 1).split(counts, -1)
                for index, part in enumerate(parts):
                    legal = shown["legal"][..., slots, index * found.actions.width :]
                    legal[..., : part.shape[-1]] &= part | ~part.any(-1, keepdim=True)
        if found.state_size:
            shown["state"] = step[keys.STATE].reshape(*batch, -1).float()
        done = step[keys.DONE].reshape(batch)
        shown["terminated"] = step[keys.TERMINATED].reshape(batch).clone()
        base = getattr(self.env, "base_env", self.env)
        if isinstance(base, VmasWrapper) and base.max_steps:  # it calls its time limit an end
            shown["terminated"] &= (base.steps < base.max_steps).view(batch)
        shown["truncated"] = done & ~shown["terminated"]
        if (success := step.get(keys.SUCCESS, None)) is not None:
            shown["success"] = success.reshape(batch).bool().clone()
        return shown

    def _observed(self, group: Any, key: Any, name: Any) -> Tensor:
        full = (*keys.path(key)[:-1], *keys.path(name))
        value, shape = group.get(name, None), self.env.observation_spec[full].shape
        if value is None or value.shape != shape:
            found = "is missing" if value is None else f"has shape {tuple(value.shape)}"
            raise TaskError(f"{keys.name(full)} {found}, but its spec has {tuple(shape)}")
        return value / 255 if value.dtype == torch.uint8 else value.float()


class TorchRLGame(Game):
    """An environment with no batch."""

    def __init__(self, make: Callable[..., Any], env: Any, image_side: int) -> None:
        super().__init__(make, env, image_side)
        self._groups = Groups(env, image_side)
        self.description = self._groups.description

    def reset(self, seed: int) -> Shown:
        return {name: x.cpu().numpy() for name, x in self._groups.reset(seed).items()}

    def step(self, action: np.ndarray) -> Shown:
        shown = self._groups.step(torch.as_tensor(action, device=self.env.device))
        return {name: x.cpu().numpy() for name, x in shown.items()}


class TorchRLTask(OutsideTask):
    """A batched environment, whose factory takes `num_envs` and perhaps `device`."""

    def describe(self) -> Description:
        self._groups = self._made(1)
        return self._groups.description

    def close(self) -> None:
        self._groups.env.close(raise_if_closed=False)

    def restarted(self, count: int, generator: Generator) -> World:
        with blaming(self.source.name, "reset()"):
            if self._groups.env.batch_size[0] != count:
                self.close()
                self._groups = self._made(count)
            (seed,) = self.seeds(1, generator)
            groups, chosen = self._groups, self.chosen
            return self._here(groups.reset(seed) if chosen is None else groups.reset_some(chosen))

    def stepped(self, world: World, action: Tensor) -> World:
        with blaming(self.source.name, "step()"):
            return self._here(self._groups.step(action.to(self._groups.env.device)))

    def _here(self, shown: World) -> World:
        return {name: value.to(self.device) for name, value in shown.items()}

    def _made(self, count: int) -> Groups:
        env = self.source.make(num_envs=count, device=self.device)
        if not self.source.takes("num_envs") or env.batch_size != (count,):
            raise InputError(
                f"{self.source.name} must give an environment with no batch, or take num_envs and "
                f"give a batch of that size; it gave {tuple(env.batch_size)}"
            )
        return Groups(env, self.source.image_side)


def _action_space(spec: Any) -> ActionSpace:
    if isinstance(spec, MultiCategorical):
        return ActionSpace(tuple(spec.nvec.flatten().tolist()))
    if isinstance(spec, Categorical):  # Binary is one too
        return ActionSpace(
            (int(spec.space.n) if spec.dtype != torch.bool and type(spec) is Categorical else 2,)
            * spec.shape.numel()
        )
    if type(spec) is OneHot and len(spec.shape) == 1:
        return ActionSpace((spec.shape[0],))
    if not spec.dtype.is_floating_point:
        raise InputError(f"an action must be categorical, one-hot or floating-point, not {spec}")
    low, high = (bound.expand(spec.shape).cpu() for bound in (spec.space.low, spec.space.high))
    # An unbounded spec has the ends of its type as its bounds.
    return ActionSpace.between(
        *(x.where(x.abs() < 1e30, x * torch.inf).numpy() for x in (low, high))
    )
