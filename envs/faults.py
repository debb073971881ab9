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
    """A failure of the agents in `slots`, from the step `after` on.

    Attributes:
        kind: "noisy" adds Gaussian noise to their observations, "stuck" freezes them and "blind"
            zeroes them. "dropout" also ends the agents' lives.
        slots: The agents that fail.
        after: The first step at which they have failed.
        noise: The standard deviation for "noisy".
    """

    kind: str
    slots: slice
    after: int
    noise: float = 0.0

    def apply(self, outputs: dict[Key, Any], world: World) -> World:
        """Apply the fault to a task's `outputs`, in place. Return entries to keep in the world."""
        seen, failed = outputs[keys.OBSERVATION], self._failed(world, outputs[keys.ALIVE])
        if self.kind == "dropout":
            leaves = failed & outputs[keys.ALIVE] & (world["step"] == self.after).view(-1, 1, 1)
            outputs[keys.AGENT_TERMINATED] = outputs[keys.AGENT_TERMINATED] | leaves
            outputs[keys.ALIVE] = outputs[keys.ALIVE] & ~failed
        if self.kind == "noisy":
            outputs[keys.OBSERVATION] = seen + self.noise * failed * torch.randn_like(seen)
        elif self.kind == "stuck":
            stale = failed & (world["step"] > self.after).view(-1, 1, 1)
            outputs[keys.OBSERVATION] = world.get("last_seen", seen).where(stale, seen)
            return {"last_seen": outputs[keys.OBSERVATION].clone()}
        else:
            outputs[keys.OBSERVATION] = seen * ~failed
        return {}

    def effective_action(self, action: Tensor, task: Task, world: World) -> Tensor:
        """Replace the action of a robot that dropped out: its first legal one, or zeros."""
        if self.kind != "dropout":
            return action
        legal = task.legal(world)
        idle = 0 * action if task.continuous else choices.best(legal.float(), task.action_parts)
        failed = self._failed(world, legal)
        return idle.where(failed if action.ndim == failed.ndim else failed.squeeze(-1), action)

    def _failed(self, world: World, per_agent: Tensor) -> Tensor:
        """`[B, N, 1]`, True for the agents that have failed by now."""
        failed = torch.zeros_like(per_agent[..., :1], dtype=torch.bool)
        failed[:, self.slots] = (world["step"] >= self.after).view(-1, 1, 1)
        return failed
