"""Replay of whole episodes."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchrl.data import ListStorage, ReplayBuffer

from commrl.core import keys
from commrl.core.devices import require_room
from commrl.core.keys import Key
from commrl.envs import TaskEnv
from commrl.pipelines.learning.episodes import from_state

Episode = dict[Key, Tensor]  # each [steps + 1, ...]


class EpisodeBuffer(ReplayBuffer):
    """The last `capacity` episodes, each at its own length. A sample is padded to its longest.

    It is refused unless it would fit with every episode as long as the time limit allows.
    """

    def __init__(
        self, env: TaskEnv, capacity: int, batch_size: int, max_steps: int | None = None
    ) -> None:
        self._steps, self._device = min(env.horizon, max_steps or env.horizon) + 1, env.device
        # 64 bytes an agent covers the action, the reward and the policy's stored draws.
        step = env.observation_spec[0].zero().bytes() + 64 * env.n_agents
        require_room("q.buffer", capacity, step * self._steps, env.device)
        super().__init__(storage=ListStorage(capacity), batch_size=batch_size, collate_fn=_padded)

    def extend(self, episodes: TensorDictBase) -> Any:
        episodes = episodes[-self.storage.max_size :]
        if not len(self):  # a faulty channel's draws may be more than was allowed
            size = episodes.bytes() // episodes.numel() * self._steps
            require_room("q.buffer", self.storage.max_size, size, self._device)
        lengths = episodes[keys.VALID].sum((1, 2)) + 1
        kept = torch.arange(episodes.shape[1], device=lengths.device) < lengths[:, None]
        rows = kept.flatten().nonzero().squeeze(1)
        steps = {k: v.flatten(0, 1).index_select(0, rows) for k, v in episodes.items(True, True)}
        return self._add(steps, lengths.tolist())

    def _add(self, steps: Episode, lengths: list[int]) -> Any:
        """Store episodes that lie end to end. They share memory, and leave in the same order."""
        pieces = zip(*(value.split(lengths) for value in steps.values()), strict=True)
        return super().extend([dict(zip(steps, episode, strict=True)) for episode in pieces])

    def state_dict(self) -> dict[str, Any]:
        stored: list[Episode] = self.storage[: len(self)] if len(self) else []
        return {
            "steps": {k: torch.cat([e[k] for e in stored]) for k in (stored[0] if stored else ())},
            "lengths": [len(episode[keys.VALID]) for episode in stored],
            "writer": self.writer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.empty()
        padded = from_state(state.get("episodes", {}))  # as release 0.1.0 stored them
        if padded is not None:
            self.extend(padded.to(self._device))
        elif state.get("lengths"):
            self._add({k: v.to(self._device) for k, v in state["steps"].items()}, state["lengths"])
        self.writer.load_state_dict(state["writer"])


def _padded(episodes: list[Episode]) -> TensorDictBase:
    batch = {key: pad_sequence([e[key] for e in episodes], batch_first=True) for key in episodes[0]}
    valid = batch[keys.VALID]
    return TensorDict(batch, valid.shape[:2], device=valid.device)
