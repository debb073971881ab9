"""A built-in task as a PettingZoo parallel environment."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from commrl import envs
from commrl.core import keys


class TaskParallelEnv(ParallelEnv):
    """A built-in task behind PettingZoo's parallel interface. `parallel_env` builds one.

    The agents are `agent_0`, `agent_1` and so on. Each observes a float32 array `[obs_size]` and
    takes a discrete action. Its info has `alive`, `success` and `action_mask`, which is 1 where an
    action is legal. Every slot stays in `agents` until the episode ends, because PettingZoo does
    not let a dead agent return.
    """

    def __init__(self, task: str, **options: Any) -> None:
        self._env = env = envs.make(task, **options)
        self.metadata = {"name": task, "render_modes": []}
        self.render_mode, self.max_cycles = None, env.horizon
        self.possible_agents = [f"agent_{slot}" for slot in range(env.n_agents)]
        self.agents: list[str] = []
        self.state_space = _box(env.observation_spec[keys.STATE].shape[-1])
        self.observation_spaces = {name: _box(env.obs_size) for name in self.possible_agents}
        self.action_spaces = {name: spaces.Discrete(env.n_actions) for name in self.possible_agents}

    def observation_space(self, agent: str) -> spaces.Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Discrete:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        if seed is not None:
            self._env.set_seed(seed)
        self._now, self.agents = self._env.reset(), list(self.possible_agents)
        return self._each(self._now[keys.OBSERVATION][0].numpy()), self._infos()

    def step(self, actions: dict[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        if not self.agents:
            return {}, {}, {}, {}, {}
        action = torch.tensor([[int(actions[name]) for name in self.possible_agents]])
        self._now = now = self._env.advance(action)
        terminated, truncated = (
            dict.fromkeys(self.agents, now[key].item()) for key in ("terminated", "truncated")
        )
        self.agents = [] if now[keys.DONE].item() else self.agents
        observations, rewards = (
            now[keys.OBSERVATION][0].numpy(),
            now[keys.REWARD].flatten().tolist(),
        )
        return self._each(observations), self._each(rewards), terminated, truncated, self._infos()

    def state(self) -> np.ndarray:
        return np.array(self._now[keys.STATE][0].numpy())

    def _each(self, rows: Any) -> dict[str, Any]:
        return dict(zip(self.possible_agents, rows, strict=True))

    def _infos(self) -> dict[str, Any]:
        now = self._now
        masks, alive = now[keys.ACTION_MASK][0].to(torch.int8).numpy(), now[keys.ALIVE].flatten()
        return self._each(
            {"action_mask": mask, "alive": lives, "success": now[keys.SUCCESS].item()}
            for mask, lives in zip(masks, alive.tolist(), strict=True)
        )


def parallel_env(task: str, **options: Any) -> TaskParallelEnv:
    """Build one copy of the built-in `task` as a PettingZoo parallel environment.

    `options` are the task's options, as for `commrl.envs.make`.
    """
    return TaskParallelEnv(task, **options)


def _box(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)
