"""Whole episodes, one per environment."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.envs.utils import ExplorationType, set_exploration_type

from commrl.core import keys
from commrl.core.errors import TaskError
from commrl.core.keys import Key
from commrl.envs import TaskEnv
from commrl.pipelines.learning.episodes import trimmed
from commrl.pipelines.policy.policy import Policy, State

OUTCOMES = (keys.REWARD, keys.AGENT_TERMINATED, keys.TERMINATED)
CHECK_EVERY = 8  # steps between asking a GPU whether any episode still runs
REPLAYS = 5  # of a collection that the simulator lost whole

# Called before each step and after the last, with the action that led there.
Watcher = Callable[[TaskEnv, Tensor | None], None]


class Lasting:
    """The part of a policy's state that outlives episodes, with a row for each environment."""

    def __init__(self) -> None:
        self.state: State = {}

    def state_dict(self) -> dict[Key, Any]:
        return dict(self.state)

    def load_state_dict(self, state: State) -> None:
        self.state = dict(state)


def play(
    env: TaskEnv,
    policy: Policy,
    explore: bool,
    max_steps: int | None = None,
    lasting: Lasting | None = None,
    watch: Watcher | None = None,
    training: bool = False,
) -> TensorDictBase:
    """Reset every environment and run each to its end, or for `max_steps`; finished ones idle.

    The result is [B, T + 1], where T is the longest episode and `valid` marks the real steps.
    The step after an episode's last holds its final observation, with the policy's draws for it,
    so nothing is stored twice under "next". Episodes that the simulator lost are left out.
    In `training` the policy may run compiled, and what it does in an idle step means nothing.
    """
    lost = 0
    for _ in range(REPLAYS):
        episodes = _play(env, policy, explore, max_steps, lasting or Lasting(), watch, training)
        if not env.task.drops:
            return episodes
        kept = ~episodes.pop(keys.DROPPED)[:, -1, 0]
        lost += int((~kept).sum())
        if kept.any():
            episodes = trimmed(episodes[kept])
            share = torch.full(episodes[keys.VALID].shape, lost / len(episodes), device=env.device)
            return episodes.set((keys.STATS, keys.DROPPED), share)
    raise TaskError(f"the simulator lost its connection in each of {lost} episodes in a row")


def _play(
    env: TaskEnv,
    policy: Policy,
    explore: bool,
    max_steps: int | None,
    lasting: Lasting,
    watch: Watcher | None,
    training: bool,
) -> TensorDictBase:
    mode = ExplorationType.RANDOM if explore else ExplorationType.DETERMINISTIC
    leaves = env.observation_spec.keys(True, True)
    whole = [keys.OBSERVATION if key[:2] == keys.OBSERVATION else key for key in leaves]
    seen = [key for key in dict.fromkeys(whole) if key not in OUTCOMES]
    steps: list[dict[Key, Any]] = []
    acts: list[dict[Key, Any]] = []
    state = {key: rows[: env.batch_size[0]].to(env.device) for key, rows in lasting.state.items()}
    with torch.inference_mode(), set_exploration_type(mode):
        now = env.reset()
        needed = running = torch.ones_like(now[keys.DONE])
        while True:
            if watch is not None:
                watch(env, acts[-1][keys.ACTION] if acts else None)
            before = state
            chosen, state = policy.act(now, state, needed if training else None)
            for key in policy.graph.lasting:  # idle steps must leave no trace
                state[key] = state[key].where(running.unsqueeze(-1), before.get(key, 0))
            acts.append(chosen)
            steps.append({key: now.get(key) for key in seen} | {keys.VALID: running})
            count = int(running.sum()) if running.is_cpu or len(steps) % CHECK_EVERY == 0 else None
            if count == 0:
                break
            mask = None if count == len(running) else running.squeeze(-1)
            now = _stepped(env, now, chosen[keys.ACTION], mask)
            steps[-1] |= {keys.after(key): now.get(key) for key in OUTCOMES}
            needed, running = running, running & ~now[keys.DONE] & (len(steps) != max_steps)
        steps[-1] |= {keys.after(key): torch.zeros_like(now[key]) for key in OUTCOMES}
    lasting.state = {key: state[key] for key in sorted(policy.graph.lasting)}
    episodes = _stacked(steps) | policy.record(_stacked(acts))
    for name, figure in env.task.figures().items():
        episodes[keys.FIGURES, name] = figure.view(-1, 1, 1).expand(-1, len(steps), 1)
    stacked = TensorDict(episodes, [len(running), len(steps)], device=env.device)
    return stacked if running.is_cpu else trimmed(stacked)


def _stepped(env: Any, now: Any, action: Tensor, mask: Tensor | None) -> Any:
    if isinstance(env, TaskEnv):  # and not one under TorchRL's transforms
        return env.advance_flat(action, mask)
    if mask is not None:
        now.set("_step", mask)
    return env.step(now.set(keys.ACTION, action))["next"]


def _stacked(steps: list[dict[Key, Any]]) -> dict[Key, Any]:
    return {key: torch.stack([step[key] for step in steps], 1) for key in steps[0]}


class EpisodeCollector(Collector):
    """A TorchRL collector whose batches are those of `play`, with exploration on."""

    def __init__(
        self, env: TaskEnv, policy: Policy, max_steps: int | None = None, **options: Any
    ) -> None:
        self.max_steps, self.lasting = max_steps, Lasting()
        super().__init__(
            env,
            policy,
            frames_per_batch=env.batch_size[0] * env.horizon,
            track_traj_ids=False,
            use_buffers=False,
            return_same_td=True,
            trust_policy=True,
            auto_register_policy_transforms=False,
            **options,
        )

    def rollout(self) -> TensorDictBase:
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        self.policy.check_fusion()
        explore = self.exploration_type == ExplorationType.RANDOM
        return play(self.env, self.policy, explore, self.max_steps, self.lasting, training=explore)
