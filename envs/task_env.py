"""A task's rules as a TorchRL environment."""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from commrl.core import choices, keys
from commrl.core import compact as compact_form
from commrl.core.devices import on_host, require_room
from commrl.core.errors import InputError
from commrl.core.keys import Key
from commrl.envs.faults import Fault
from commrl.envs.tasks.base import CompactTask, Task, World


class TaskEnv(EnvBase):
    """`num_envs` copies of a task, stepped together as one TorchRL environment.

    `commrl.envs.make` builds one by name. Its keys are those of `commrl.core.keys`, and it honours
    TorchRL's `_reset` and `_step` masks. Below, `B` is `num_envs` and `N` is `n_agents`. A `mask`
    is a bool tensor `[B]` or `[B, 1]`, True for the environments that a call applies to; None
    means all.

    Args:
        task: The rules.
        num_envs: The batch size.
        seed: The seed of `generator`.
        compact: Give observations as index and value, if the task can and there is no `fault`.
        positions: Also give `agents/position`.
        fault: A failure to apply to some agents.

    Attributes:
        task: The rules, which also tell the kind of action, as in `task.continuous`.
        n_agents: The number of agent slots.
        n_actions: The width of the action mask: the number of discrete actions, summed over the
            parts of a multi-discrete one, or of values in a continuous one.
        obs_size: The number of values in one agent's full observation.
        horizon: The most steps in an episode.
        teams: Each agent's team, counted from 0.
        world: The current state of all environments, as tensors `[B, ...]`.
        generator: The source of the task's random numbers.
    """

    def __init__(
        self,
        task: Task,
        num_envs: int,
        seed: int,
        *,
        compact: bool = False,
        positions: bool = False,
        fault: Fault | None = None,
    ) -> None:
        super().__init__(device=task.device, batch_size=[num_envs])
        self.task, self._positions, self.fault = task, positions, fault
        compact = compact and fault is None
        self.window: int | None = None  # steps in a collection, or None for whole episodes
        # Called with (action, mask) before each step, and with (None, mask) before each reset.
        self.on_call: Callable[[Tensor | None, Tensor | None], None] | None = None
        self.n_agents, self.n_actions = task.n_agents, task.n_actions
        self.teams: list[int] = task.team_of_each_agent()
        self.obs_size, self.horizon = task.obs_size, task.horizon
        self._compact_task = task if compact and isinstance(task, CompactTask) else None
        width = 2 * self._compact_task.entries if self._compact_task else task.obs_size
        require_room("num_envs", num_envs, 16 * task.n_agents * width, task.device)
        self.generator = torch.Generator(task.device).manual_seed(seed)
        self.world = self._new_world(num_envs, None)
        self._set_seed(seed)
        self._make_specs()

    def set_progress(self, progress: float) -> None:
        """Move the task's curriculum, if it has one, to `progress`, from 0 to 1."""
        self.task.set_progress(progress)

    def rows_kept(self, max_steps: int | None = None) -> int:
        """The length of the time axis to allocate for a collection, with its final observation."""
        return self.window + 1 if self.window else self.task.steps_kept(max_steps)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Write a uniformly random legal action for each agent into `tensordict`, or a new one."""
        legal, task = self.task.legal(self.world), self.task
        uniform = torch.rand_like(legal, dtype=torch.float)
        action = (
            2 * uniform - 1 if task.continuous else choices.best(uniform + legal, task.action_parts)
        )
        if tensordict is None:
            tensordict = self.full_action_spec.zero()
        return tensordict.set(keys.ACTION, action)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Release an outside task's simulators and worker processes."""
        self.task.close()

    def state_dict(self) -> dict[str, Any]:
        """The generator's state and the world. An outside simulator's own state is not included."""
        generator = self.generator.get_state()
        return {"device": self.device.type, "generator": generator, "world": dict(self.world)}

    def load_state_dict(self, state: dict[str, Any], **unused: Any) -> None:
        """Restore what `state_dict` returned, which may come from another kind of device."""
        if not state:  # TorchRL's collectors save an empty state for an environment
            return
        if state["device"] == self.device.type:
            self.generator.set_state(state["generator"])
        else:
            # Another device's generator cannot be continued, but its state makes a fresh seed.
            self._set_seed(zlib.crc32(state["generator"].numpy()))
        self.world = self.world | {name: x.to(self.device) for name, x in state["world"].items()}

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.generator.manual_seed(seed)

    def _new_world(self, num_envs: int, previous: World | None) -> World:
        world = {
            "step": torch.zeros(num_envs, dtype=torch.long, device=self.device),
            "terminated": torch.zeros(num_envs, dtype=torch.bool, device=self.device),
            "success": torch.zeros(num_envs, dtype=torch.bool, device=self.device),
        }
        return world | self.task.start(num_envs, self.generator, previous)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        return self.restart(None if tensordict is None else tensordict.get("_reset", None))

    def restart(self, mask: Tensor | None = None) -> TensorDictBase:
        """Begin new episodes where `mask` is True, and return `outputs` for all environments."""
        self.begin(mask)
        return self.outputs()

    def begin(self, mask: Tensor | None = None) -> None:
        """Begin new episodes where `mask` is True, without computing observations."""
        if self.on_call:
            self.on_call(None, mask)
        self.task.select_envs(mask)
        if (rows := self._rows(mask)) is None:
            self._update_world(self._new_world(self.batch_size[0], self.world), mask)
        else:
            self._update_rows(self._new_world(len(rows), self.world), rows)

    def draw_starts(self, count: int) -> Iterator[World]:
        """`count` new worlds for `move`, drawn in one call. A simulator cannot do this."""
        size = self.batch_size[0]
        previous = {name: x.expand(count, *x.shape).flatten(0, 1) for name, x in self.world.items()}
        drawn = self._new_world(count * size, previous)
        each = zip(*(x.split(size) for x in drawn.values()), strict=True)
        return (dict(zip(drawn, values, strict=True)) for values in each)

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Reset the environments that are done, and update `tensordict` in place."""
        # TorchRL's version merges the old and new tensordicts, which takes longer than a step.
        done = tensordict[keys.DONE]
        return tensordict.update(self.restart(done)) if done.any() else tensordict

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.advance(tensordict.get(keys.ACTION), tensordict.get("_step", None))

    def advance(self, action: Tensor, mask: Tensor | None = None) -> TensorDictBase:
        """Take a step, and return what `step` would put under "next".

        This skips TorchRL's bookkeeping and its waits for a GPU. `action` is `[B, N]` if discrete,
        `[B, N, parts]` if multi-discrete, or `[B, N, n_actions]` in [-1, 1] if continuous.
        Environments where `mask` is False do not change, and get a reward of zero.
        """
        reward = self.move(action, mask)
        return self._nested(self.flat() | {keys.REWARD: reward})

    def move(
        self, action: Tensor, mask: Tensor | None = None, start: World | None = None
    ) -> Tensor:
        """Take a step as `advance` does, but return only the reward, `[B, N, 1]`.

        With one of `draw_starts`, the environments where `mask` is False begin anew from it.
        """
        self._check(action)
        if self.on_call:
            self.on_call(action, mask)
        if self.fault:
            action = self.fault.effective_action(action, self.task, self.world)
        noise = self.task.draw(len(action), self.generator)
        self.task.select_envs(mask)
        if start or (rows := self._rows(mask)) is None:
            changes, reward = self.task.step(self.world, action, noise)
            changes = changes | {"step": self.world["step"] + 1}
            if start:
                changes = {name: self.world[name] for name in start} | changes
                self.world = self.world | start
            self._update_world(changes, mask)
            if mask is not None:
                reward = reward * mask.view(-1, 1)
        else:
            world, noise = _select_rows(self.world, rows), _select_rows(noise, rows)
            changes, reward = self.task.step(world, action.index_select(0, rows), noise)
            self._update_rows(changes | {"step": world["step"] + 1}, rows)
            reward = reward.new_zeros(action.shape).index_copy_(0, rows, reward)
        return reward.unsqueeze(-1)

    def _rows(self, mask: Tensor | None) -> Tensor | None:
        """The indices where `mask` is True, or None if it is cheaper to compute every row."""
        if mask is None or not (self.task.skips_idle and on_host(mask.device)):
            return None
        rows = mask.flatten().nonzero().squeeze(1)
        return rows if len(rows) else None

    def _update_rows(self, changes: World, rows: Tensor) -> None:
        changes = {name: self.world[name].index_copy(0, rows, new) for name, new in changes.items()}
        self.world = self.world | changes

    def _check(self, action: Tensor | None) -> None:
        spec, name = self._action_leaf, keys.name(keys.ACTION)
        if action is None or action.shape != spec.shape or action.dtype != spec.dtype:
            raise InputError(f"{name} must be a tensor of {spec.dtype}, shaped {tuple(spec.shape)}")
        # Reading values would stall an accelerator at every step.
        if on_host(action.device) and not self.task.continuous:
            low, high = action.aminmax()
            if int(low) < 0 or int(high) >= spec.n:
                raise InputError(f"{name} must be in [0, {spec.n - 1}]")

    def _update_world(self, changes: World, mask: Tensor | None) -> None:
        if mask is not None:
            changes = {
                name: value.where(mask.view(-1, *[1] * (value.ndim - 1)), self.world[name])
                for name, value in changes.items()
            }
        self.world = self.world | changes

    def outputs(self) -> TensorDictBase:
        """The current observations, masks, state and end flags, with batch size `[B]`."""
        return self._nested(self.flat())

    def _nested(self, flat: dict[Key, Any]) -> TensorDictBase:
        agents = {key[1]: flat.pop(key) for key in list(flat) if key[0] == keys.AGENTS}
        flat[keys.AGENTS] = TensorDict(agents, [*self.batch_size, self.n_agents], self.device)
        return TensorDict(flat, self.batch_size, self.device)

    def flat(self) -> dict[Key, Any]:
        """`outputs` as a plain dictionary, which is much cheaper to make than a tensordict."""
        # TorchRL writes into what it is given, so no output may share memory with the world.
        world, task = self.world, self.task
        shape = (*self.batch_size, self.n_agents)
        terminated = world["terminated"].unsqueeze(-1).clone()
        done = terminated | (world["step"] >= self.horizon).unsqueeze(-1)
        if "truncated" in world:
            done = done | world["truncated"].unsqueeze(-1)
        alive, born, left = task.lives(world)
        if self._compact_task:
            index, value = self._compact_task.observe_compact(world)
            observation = TensorDict({compact_form.INDEX: index, compact_form.VALUE: value}, shape)
        else:
            observation = task.observe(world)
        flat: dict[Key, Any] = {
            keys.OBSERVATION: observation,
            keys.ACTION_MASK: task.legal(world),
            keys.ALIVE: alive.unsqueeze(-1),
            keys.IS_INIT: born.unsqueeze(-1),
            keys.AGENT_TERMINATED: left.unsqueeze(-1),
            keys.TEAM: task.teams.expand(shape).clone(),
            keys.STATE: task.state(world),
            keys.SUCCESS: world["success"].unsqueeze(-1).clone(),
            keys.DONE: done,
            keys.TERMINATED: terminated,
            keys.TRUNCATED: done ^ terminated,
        }
        if self.fault:
            self.world = world | self.fault.apply(flat, world)
        if self._positions:
            flat[keys.POSITION] = task.positions(world)
        if task.medium:
            flat[keys.LINKED] = task.linked(world).unsqueeze(-1)
        if "stopped" in world:
            flat[keys.AGENT_TRUNCATED] = world["stopped"].unsqueeze(-1).clone()
        if task.drops:
            flat[keys.DROPPED] = world["dropped"].unsqueeze(-1).clone()
        for name in task.stats:
            flat[keys.STATS, name] = world[name].unsqueeze(-1).to(torch.float, copy=True)
        return flat

    def _make_specs(self) -> None:
        device, batch = self.device, self.batch_size
        shape = (*batch, self.n_agents)
        sample = self.outputs()
        ends = (keys.DONE, keys.TERMINATED, keys.TRUNCATED)
        self.done_spec = _spec_like(sample.select(*ends))
        # An agent's own `terminated` is an observation. As a done key, it would trigger resets.
        spec = _spec_like(sample.exclude(*ends))
        spec[keys.TEAM] = Categorical(max(self.teams) + 1, shape, device=device)
        if self.task.bounded_state:
            high = self.task.state_high
            spec[keys.STATE] = Bounded(0, high, sample[keys.STATE].shape, device=device)
        self.observation_spec = spec
        self.step_bytes: int = sample.bytes() // batch[0]  # of one environment's outputs

        def per_agent(key: tuple[str, str], leaf: Any) -> Composite:
            group = Composite({key[1]: leaf}, shape=shape, device=device)
            return Composite({key[0]: group}, shape=batch, device=device)

        if self.task.continuous:
            action = Bounded(-1, 1, (*shape, self.n_actions), device=device)
        else:
            parts = [self.task.action_parts] if self.task.action_parts else []
            action = Categorical(
                self.n_actions // math.prod(parts), (*shape, *parts), device=device
            )
        self._action_leaf = action
        self.action_spec = per_agent(keys.ACTION, action)
        self.reward_spec = per_agent(keys.REWARD, Unbounded((*shape, 1), device=device))


def _select_rows(world: World, rows: Tensor) -> World:
    return {name: value.index_select(0, rows) for name, value in world.items()}


def _spec_like(sample: TensorDictBase | Tensor) -> Any:
    if not isinstance(sample, Tensor):
        specs = {name: _spec_like(value) for name, value in sample.items()}
        return Composite(specs, shape=sample.shape, device=sample.device)
    if sample.dtype == torch.bool:
        return Categorical(2, sample.shape, dtype=torch.bool, device=sample.device)
    return Unbounded(sample.shape, dtype=sample.dtype, device=sample.device)
