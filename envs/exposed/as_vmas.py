"""A built-in task as a VMAS scenario. The task's rules take the place of VMAS's physics."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vmas.simulator.core import Agent, World
from vmas.simulator.dynamics.static import Static
from vmas.simulator.scenario import BaseScenario

from commrl import envs
from commrl.core import keys


class _RuledWorld(World):
    def __init__(self, batch_dim: int, device: torch.device, rules: Callable[[], None]) -> None:
        super().__init__(batch_dim, device)
        self._rules = rules

    def step(self) -> None:
        self._rules()


class Scenario(BaseScenario):
    """The built-in `task` as a VMAS scenario.

    Pass it to `vmas.make_env`, whose extra arguments are the task's options. An agent's info has
    `action_mask` (True where legal), `alive`, `state`, `success` and `truncated`. A continuous
    action in [-1, 1] is rounded to the nearest discrete one, on VMAS's own scale.
    """

    def __init__(self, task: str) -> None:
        super().__init__()
        self._task = task

    def make_world(self, batch_dim: int, device: torch.device, **options: Any) -> World:
        # VMAS has seeded the global generator, as it does again when a reset is given a seed.
        self.env = env = envs.make(self._task, batch_dim, _drawn_seed(), device, **options)
        world, teams = _RuledWorld(batch_dim, device, self._advance), env.teams
        for slot in range(env.n_agents):
            agent = Agent(
                f"agent_{slot}",
                action_size=1,
                discrete_action_nvec=[max(2, env.n_actions)],
                dynamics=Static(),
                adversary=bool(teams[slot]),
            )
            world.add_agent(agent)
        self._slots = {agent: slot for slot, agent in enumerate(world.agents)}
        self._reward = torch.zeros(batch_dim, env.n_agents, 1, device=device)
        return world

    def reset_world_at(self, env_index: int | None = None) -> None:
        if env_index is None:
            self.env.set_seed(_drawn_seed())
            self._now = self.env.reset()
        else:
            chosen = torch.zeros_like(self._now[keys.DONE])
            chosen[env_index] = True
            self._now = self.env.restart(chosen)

    def observation(self, agent: Agent) -> Tensor:
        return self._now[keys.OBSERVATION][:, self._slots[agent]]

    def reward(self, agent: Agent) -> Tensor:
        return self._reward[:, self._slots[agent], 0]

    def done(self) -> Tensor:
        return self._now[keys.DONE][:, 0]

    def info(self, agent: Agent) -> dict[str, Tensor]:
        own = {
            key[1]: self._now[key][:, self._slots[agent]] for key in (keys.ACTION_MASK, keys.ALIVE)
        }
        return own | {key: self._now[key] for key in (keys.STATE, keys.SUCCESS, keys.TRUNCATED)}

    def _advance(self) -> None:
        count = self.env.n_actions
        pushed = torch.cat([agent.action.u for agent in self.world.agents], 1)
        level = ((pushed + 1) / 2 * (count - 1)).round().long()
        if count % 2:  # VMAS moves the middle level, no push, to action 0
            level = torch.where(level == count // 2, 0, level + (level < count // 2))
        self._now = self.env.advance(level, ~self.done())
        self._reward = self._now[keys.REWARD]


def _drawn_seed() -> int:
    return int(torch.randint(2**31, ()))
