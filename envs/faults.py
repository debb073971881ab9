"""Robots that fail: a sensor that is stuck, noisy or dead, and a robot that drops out."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from commrl.core import choices, keys
from commrl.core.keys import Key
from commrl.envs.tasks.base import Task, World


@dataclass(frozen=True)
class Fault:
    """What happens to the agents in `slots`, from the step `after` on."""

    kind: str
    slots: slice
    after: int
    noise: float = 0.0

    def show(self, shown: dict[Key, Any], world: World) -> World:
        """Change what the task has `shown`. Return what the world must keep for that."""
        seen, failed = shown[keys.OBSERVATION], self._failed(world, shown[keys.ALIVE])
        if self.kind == "dropout":
            leaves = failed & shown[keys.ALIVE] & (world["step"] == self.after).view(-1, 1, 1)
            shown[keys.AGENT_TERMINATED] = shown[keys.AGENT_TERMINATED] | leaves
            shown[keys.ALIVE] = shown[keys.ALIVE] & ~failed
        if self.kind == "noisy":
            shown[keys.OBSERVATION] = seen + self.noise * failed * torch.randn_like(seen)
        elif self.kind == "stuck":
            stale = failed & (world["step"] > self.after).view(-1, 1, 1)
            shown[keys.OBSERVATION] = world.get("last_seen", seen).where(stale, seen)
            return {"last_seen": shown[keys.OBSERVATION].clone()}
        else:
            shown[keys.OBSERVATION] = seen * ~failed
        return {}

    def obeyed(self, action: Tensor, task: Task, world: World) -> Tensor:
        """A robot that has dropped out takes its first legal action, or zeros if continuous."""
        if self.kind != "dropout":
            return action
        legal = task.legal(world)
        idle = 0 * action if task.continuous else choices.best(legal.float(), task.action_parts)
        failed = self._failed(world, legal)
        return idle.where(failed if action.ndim == failed.ndim else failed.squeeze(-1), action)

    def _failed(self, world: World, per_agent: Tensor) -> Tensor:
        """[B, N, 1]."""
        failed = torch.zeros_like(per_agent[..., :1], dtype=torch.bool)
        failed[:, self.slots] = (world["step"] >= self.after).view(-1, 1, 1)
        return failed
