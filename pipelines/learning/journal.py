"""An outside simulator's running episodes, as the calls that led to them."""

from typing import Any

import torch
from torch import Tensor

from commrl.envs import TaskEnv

EPISODES = 4  # the journal holds about this many in a row; then all environments restart


class Journal:
    """Records each step and reset since all environments last began together, for resuming."""

    def __init__(self, env: TaskEnv) -> None:
        self._env = env
        self._calls: list[tuple[Tensor | None, Tensor | None]] = []  # an action or none, and a mask
        self._generator: Tensor | None = None
        self._committed: dict[str, Any] = {"calls": [], "generator": None}
        env.task.reserve_for_training()
        env.on_call = self._note

    def is_full(self, longest: int) -> bool:
        """Whether it is time to restart. `longest` is the length of the longest running episode."""
        steps = sum(action is not None for action, _ in self._calls)
        return steps >= EPISODES * max(self._env.task.steps_kept(), longest)

    def _note(self, action: Tensor | None, mask: Tensor | None) -> None:
        if action is None and (mask is None or mask.all()):
            self._calls, self._generator = [], self._env.generator.get_state()
        self._calls.append((action, mask))

    def commit(self) -> None:
        """Mark a window as complete. The calls of an interrupted one are never saved."""
        self._committed = {"calls": list(self._calls), "generator": self._generator}

    def state_dict(self) -> dict[str, Any]:
        """As a few tensors, since a checkpoint is slow to store thousands."""
        calls, env = self._committed["calls"], self._env
        every = torch.ones(env.batch_size, dtype=torch.bool, device=env.device)
        actions = [action for action, _ in calls if action is not None]
        return {
            "device": env.device.type,
            "generator": self._committed["generator"],
            "steps": [action is not None for action, _ in calls],
            "actions": torch.stack(actions) if actions else [],
            "masks": torch.stack([every, *(every if x is None else x for _, x in calls)])[1:],
        }

    def replay(self, state: dict[str, Any]) -> bool:
        """Bring the simulator to where it was. False if it would not play the same again."""
        env = self._env
        if not (state["steps"] and env.task.repeatable and state["device"] == env.device.type):
            return False
        env.generator.set_state(state["generator"])
        actions = iter(state["actions"])
        with torch.inference_mode():
            for is_step, mask in zip(state["steps"], state["masks"].to(env.device), strict=True):
                chosen = None if mask.all() else mask
                env.move(next(actions).to(env.device), chosen) if is_step else env.begin(chosen)
        self.commit()
        return True
