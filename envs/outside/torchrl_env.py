"""A TorchRL environment whose agents are in groups, each with an axis of agents and its actions."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import one_hot
from torchrl.data import Categorical, Composite, MultiCategorical, OneHot
from torchrl.envs import PettingZooWrapper, TransformedEnv, VmasWrapper
from torchrl.envs.batched_envs import BatchedEnvBase
from torchrl.envs.utils import step_mdp

from commrl.core import choices, keys
from commrl.core.errors import InputError, TaskError
from commrl.envs.outside.base import OutsideTask, require_limits, restrict
from commrl.envs.outside.description import Actions, ActionSpace, Description
from commrl.envs.outside.figures import MASK, SUCCESS_KEYS
from commrl.envs.outside.finding import Source, as_task_error
from commrl.envs.outside.game import Game, Outputs, blank, declared_limit
from commrl.envs.outside.observations import Flattener
from commrl.envs.outside.reported import read_batched
from commrl.envs.outside.rng import IsolatedRNG
from commrl.envs.outside.trying import Trial, try_out
from commrl.envs.tasks.base import World

# A group's keys that are not what its agents observe.
_NOT_OBSERVED = {MASK, "alive", "mask", "info", "is_init", "terminated", "team"}
_NOT_OBSERVED |= {"reward", "episode_reward"}


@dataclass(frozen=True)
class _Group:
    key: tuple[str, ...]
    slots: slice
    action_specs: dict[Any, Any]  # each action's key and spec, in the order that its values have
    observation_keys: list[Any]
    mask: Any  # the key of its action mask, if it has one


class Groups:
    """Translates between an environment's tensordicts and padded agents, for any batch shape."""

    def __init__(self, env: Any, source: Source) -> None:
        self.env, self._axis = env, len(env.batch_size)
        self._base = _unwrapped(env)
        self._groups = list(self._found_groups())
        self._turns: bool | None = None
        names, spaces, shapes, own = [], [], [], (0,) * self._axis
        for group in self._groups:
            seen, declared = env.observation_spec[group.key], vars(self._base).get("group_map", {})
            listed = declared.get(keys.name(group.key)) if not source.format_1 else None
            for agent in range(group.slots.stop - group.slots.start):
                names.append(str(listed[agent]) if listed else f"{keys.name(group.key)}_{agent}")
                spaces.append(
                    _joined([_action_space(x[*own, agent]) for x in group.action_specs.values()])
                )
                shapes.append(
                    [tuple(seen[k].shape[self._axis + 1 :]) for k in group.observation_keys]
                )
        self._flattener = flat = Flattener(shapes, source.image_side)
        state = env.observation_spec.get(keys.STATE, None)
        self._state: list[tuple[str, ...]] = []
        if isinstance(state, Composite):
            if not source.format_1:
                self._state = [(keys.STATE, *keys.path(k)) for k in state.keys(True, True)]
        elif state is not None:
            self._state = [(keys.STATE,)]
        size = sum(env.observation_spec[key].shape[self._axis :].numel() for key in self._state)
        origins = {"state": "the key `state`"}
        if any(group.mask for group in self._groups):
            origins["masks"] = f"the key `{MASK}`"
        counters = env.transform.modules() if env is not self._base else ()
        limits = [vars(t).get("max_steps") for t in counters] + [declared_limit(self._base)]
        self.description = Description(
            "a TorchRL environment",
            names,
            Actions(spaces),
            flat.size,
            min(filter(None, limits), default=None),
            flat.image,
            size,
            origins=origins,
        )

    def _found_groups(self) -> Iterator[_Group]:
        env, action_specs, first = self.env, dict[tuple[str, ...], dict[Any, Any]](), 0
        for key in env.action_keys:
            # The shortest path to an axis of agents: below it, an action may be nested.
            paths = (keys.path(key)[:end] for end in range(1, len(keys.path(key))))
            axes = (x for x in paths if len(env.full_action_spec[x].shape) == self._axis + 1)
            if (group := next(axes, None)) is None:
                raise InputError(
                    f"the action {key!r} must be in a group whose spec has an axis of agents, as "
                    'in ("agents", "action")'
                )
            action_specs.setdefault(group, {})[key] = env.full_action_spec[key]
        for group, own in action_specs.items():
            outputs = list(env.observation_spec[group].keys(True, True))
            observation_keys = [key for key in outputs if not _NOT_OBSERVED & set(keys.path(key))]
            if not observation_keys:
                raise InputError(f"the group {keys.name(group)} needs observations")
            mask = next((key for key in outputs if keys.path(key)[-1] == MASK), None)
            count = env.full_action_spec[group].shape[self._axis]
            yield _Group(group, slice(first, first := first + count), own, observation_keys, mask)

    def reset(self, seed: int) -> dict[str, Any]:
        self.env.set_seed(seed)
        # PettingZoo's wrapper uses that seed up in a reset of its own, so it needs it again.
        self._now = self.env.reset(
            **{"seed": seed} if isinstance(self._base, PettingZooWrapper) else {}
        )
        if self._turns is None:
            masks = [self._now[group.key].get("mask", None) for group in self._groups]
            acting = sum(0 if x is None else int(x.sum()) for x in masks)
            self._turns = acting == self._now.numel() and hasattr(self._base, "agent_selection")
        return self._outputs(self._now)

    def reset_some(self, chosen: Tensor) -> dict[str, Any]:
        self._now = self.env.reset(self._now.set("_reset", chosen.view_as(self._now[keys.DONE])))
        return self._outputs(self._now)

    def step(self, action: Tensor) -> dict[str, Any]:
        for group in self._groups:
            self._now.update(dict(self._native_actions(action, group)))
        stepped = self.env.step(self._now)
        outputs, self._now = self._outputs(stepped["next"]), step_mdp(stepped, exclude_reward=False)
        if self._axis:  # one that has ended must not be stepped again
            self._now = self.env.maybe_reset(self._now.clone())
        return outputs

    def legal_now(self) -> Tensor:
        return self._outputs(self._now)["legal"]

    def _native_actions(self, action: Tensor, group: _Group) -> Iterator[tuple[Any, Tensor]]:
        actions, slots = self.description.actions, group.slots
        action = action.narrow(self._axis, slots.start, slots.stop - slots.start)
        if (parts := len(actions.spaces[slots.start].counts)) and actions.continuous:
            action = choices.best(action[..., : parts * actions.width], parts)
        action = action.reshape(*action.shape[: self._axis + 1], -1)
        if not parts:  # the values of an agent who waits are not used, but must be in range
            action = action.nan_to_num(neginf=0)
        for key, spec in group.action_specs.items():
            size = 1 if isinstance(spec, OneHot) else spec.shape[self._axis + 1 :].numel()
            own, action = action[..., :size], action[..., size:]
            own = one_hot(own, spec.shape[-1]) if isinstance(spec, OneHot) else own
            own = own.reshape(spec.shape).to(spec.dtype)
            yield key, own + spec.space.low if _is_integer_box(spec) else own

    def _outputs(self, step: Any) -> dict[str, Any]:
        batch, found, done = step.batch_size, self.description, step[keys.DONE]
        outputs: dict[str, Any] = {
            name: torch.from_numpy(x).to(done.device).expand(batch + x.shape).clone()
            for name, x in blank(found).items()
        }
        outputs["terminated"] = step[keys.TERMINATED].reshape(batch).clone()
        if isinstance(self._base, VmasWrapper) and self._base.max_steps:
            # VMAS reports its time limit as a termination.
            outputs["terminated"] &= (self._base.steps < self._base.max_steps).view(batch)
        outputs["truncated"] = done.reshape(batch) & ~outputs["terminated"]
        common = {key: step[key] for key in SUCCESS_KEYS if key in step.keys()}  # noqa: SIM118
        common |= step["info"].to_dict() if "info" in step.keys() else {}  # noqa: SIM118
        infos = []
        for group in self._groups:
            infos += [common | own for own in self._read_group(step, group, outputs)]
        if found.state_size:
            outputs["state"] = torch.cat(
                [step[k].reshape(*batch, -1).float() for k in self._state], -1
            )
        return outputs | read_batched(infos, outputs["reward"][..., 0] * 0, found.origins)

    def _read_group(
        self, step: Any, group: _Group, outputs: dict[str, Any]
    ) -> list[dict[str, Any]]:
        """Fill in the group's slots, and return its agents' infos."""
        own, slots, found, axis = step[group.key], group.slots, self.description, self._axis

        def flags(key: str, default: bool) -> Tensor:
            value = own.get(key, None)
            like = outputs["alive"][..., slots]
            return (
                torch.full_like(like, default)
                if value is None
                else value.reshape(like.shape).bool()
            )

        acting = flags("alive" if "alive" in own.keys() else "mask", True)  # noqa: SIM118
        ended, cut = flags(keys.TERMINATED, False), flags(keys.TRUNCATED, False)
        playing = (acting | bool(self._turns)) & ~ended & ~cut
        # Agents stay alive when the whole episode is truncated, so their value is bootstrapped.
        stopped, over = cut & ~ended, step[keys.DONE].reshape(*step.batch_size, 1)
        outputs["alive"][..., slots] = playing | (stopped & over)
        outputs["stopped"][..., slots] = stopped & ~over
        if (reward := own.get("reward", step.get("reward", None))) is not None:
            outputs["reward"][..., slots] = reward.reshape(*step.batch_size, -1)
        arrays = [self._observed(own, group.key, name) for name in group.observation_keys]
        reported = own.select("info", *SUCCESS_KEYS, strict=False)
        infos = []
        for agent, slot in enumerate(range(slots.start, slots.stop)):
            seen, legal = [x.select(axis, agent) for x in arrays], outputs["legal"][..., slot, :]
            self._flattener.write(slot, seen, outputs["observation"][..., slot, :])
            if group.mask and found.actions.spaces[slot].counts:
                mask = own[group.mask].select(axis, agent).reshape(*step.batch_size, -1)
                restrict(legal, mask, found, slot)
            if self._turns:
                waiting = torch.from_numpy(found.actions.waiting(slot)).to(legal.device)
                legal.copy_(legal.where((acting | ~playing)[..., agent, None], waiting))
            info = reported[(slice(None),) * axis + (agent,)].to_dict() if reported.keys() else {}
            infos.append(info | info.pop("info", {}))
        return infos

    def _observed(self, own: Any, group: tuple[str, ...], name: Any) -> Tensor:
        full = (*group, *keys.path(name))
        value, shape = own.get(name, None), self.env.observation_spec[full].shape
        if value is None or value.shape != shape:
            found = "is missing" if value is None else f"has shape {tuple(value.shape)}"
            raise TaskError(f"{keys.name(full)} {found}, but its spec has {tuple(shape)}")
        return value / 255 if value.dtype == torch.uint8 else value.float()


class TorchRLGame(Game):
    """An environment with no batch, or with a batch of one."""

    def __init__(self, source: Source, env: Any) -> None:
        super().__init__(source, env)
        self._groups = Groups(env, source)
        self.description = self._groups.description

    def begin(self, seed: int) -> Outputs:
        return self._to_numpy(self._groups.reset(seed))

    def advance(self, action: np.ndarray) -> Outputs:
        chosen = torch.as_tensor(action, device=self.env.device)
        return self._to_numpy(self._groups.step(chosen.expand(*self.env.batch_size, *chosen.shape)))

    def close(self) -> None:
        self.env.close(raise_if_closed=False)

    def _to_numpy(self, outputs: dict[str, Any]) -> Outputs:
        numbers = {name: x.item() for name, x in outputs.pop("numbers").items()}
        first = (0,) * len(self.env.batch_size)
        return {name: x[first].cpu().numpy() for name, x in outputs.items()} | {"numbers": numbers}


class TorchRLTask(OutsideTask):
    """A batched environment, whose factory takes `num_envs` and perhaps `device`."""

    reused_in_evaluation = True

    def describe(self) -> tuple[Description, Trial]:
        self._by_size: dict[int, Groups] = {}
        with as_task_error(self.source.name, "being made"):
            game = TorchRLGame(self.source, self._made(1))
        # A large evaluation batch of a `ParallelEnv` would start as many processes.
        if isinstance(_unwrapped(game.env), BatchedEnvBase):
            self.eval_batch, self.batched = None, False

        def call(row: int, method: str, argument: object) -> Outputs:
            with as_task_error(self.source.name, f"{method}()"):
                return getattr(game, method)(argument)

        with closing(game):
            found = require_limits(game.description)
            return found, try_out(call, lambda: found, self.options.horizon)

    def for_evaluation(self) -> TorchRLTask:
        return self if self.repeatable else self.clone()

    def clone(self) -> Self:
        clone = super().clone()
        clone._by_size = {}
        return clone

    def close(self) -> None:
        super().close()
        while self._by_size:
            self._by_size.popitem()[1].env.close(raise_if_closed=False)

    def reset_simulator(self, count: int, generator: Generator) -> dict[str, Any]:
        with as_task_error(self.source.name, "reset()"):
            (seed,) = self.seeds(1, generator)
            if count not in self._by_size:
                with IsolatedRNG(seed):
                    self._by_size[count] = Groups(self._made(count), self.source)
            if self.chosen is None:
                self._rng = IsolatedRNG(seed)
            groups = self._by_size[count]
            with self._rng:
                chosen = self.chosen
                return self._to_device(
                    groups.reset(seed) if chosen is None else groups.reset_some(chosen)
                )

    def step_simulator(self, world: World, action: Tensor) -> dict[str, Any]:
        groups = self._by_size[len(action)]
        if self.chosen is not None and "masks" in self.description.origins:
            action = self.legal_when_idle(action, groups.legal_now().to(self.device))
        with as_task_error(self.source.name, "step()"), self._rng:
            return self._to_device(groups.step(action.to(groups.env.device)))

    def _to_device(self, outputs: dict[str, Any]) -> dict[str, Any]:
        return {
            k: self._to_device(v) if k == "numbers" else v.to(self.device)
            for k, v in outputs.items()
        }

    def _made(self, count: int) -> Any:
        env = self.source.make(num_envs=count, device=self.device)
        if not self.source.takes("num_envs") or env.batch_size != (count,):
            raise InputError(
                f"{self.source.name} must give an environment with no batch, or take num_envs and "
                f"give a batch of that size; it gave {tuple(env.batch_size)}"
            )
        return env


def _unwrapped(env: Any) -> Any:
    return env.base_env if isinstance(env, TransformedEnv) else env


def _joined(spaces: list[ActionSpace]) -> ActionSpace:
    """One agent's several actions, end to end."""
    counts, low, high, firsts = (
        sum((getattr(space, name) for space in spaces), ())
        for name in ("counts", "low", "high", "firsts")
    )
    if counts and low:
        raise InputError("an agent's actions must be all choices or all continuous, not both")
    return ActionSpace(counts, low, high, firsts if len(firsts) == len(counts) else ())


def _is_integer_box(spec: Any) -> bool:
    return not spec.dtype.is_floating_point and hasattr(spec.space, "low")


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
    if not hasattr(spec.space, "low"):
        raise InputError(f"an action must be categorical, one-hot or between bounds, not {spec}")
    low, high = (bound.expand(spec.shape).cpu() for bound in (spec.space.low, spec.space.high))
    if _is_integer_box(spec):
        counts = (high.double() - low.double() + 1).flatten().tolist()
        return ActionSpace(tuple(map(int, counts)), firsts=tuple(low.flatten().tolist()))
    # An unbounded spec has the ends of its type as its bounds.
    return ActionSpace.between(
        *(x.where(x.abs() < 1e30, x * torch.inf).numpy() for x in (low, high))
    )
