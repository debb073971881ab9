"""Replay of whole episodes, or of windows."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchrl.data import ListStorage, ReplayBuffer

from commrl.core import keys
from commrl.core.devices import on_host, require_room
from commrl.core.keys import Key
from commrl.envs import TaskEnv
from commrl.pipelines.learning.episodes import from_state
from commrl.pipelines.policy.packing import is_window

REWARD = keys.after(keys.REWARD)
Steps = dict[Key, Tensor]  # each [steps, ...]


@dataclass
class _Stored:
    rows: Tensor
    start: Any  # one more row of bytes, for a window


class _Layout:
    """Steps as rows of bytes, so that sampling copies one tensor per episode, not per key."""

    def __init__(self, steps: Steps) -> None:
        widest_first = sorted(steps, key=lambda key: -steps[key].itemsize)
        self.fields = {key: (steps[key].dtype, steps[key].shape[1:]) for key in widest_first}
        self._sizes = [dtype.itemsize * shape.numel() for dtype, shape in self.fields.values()]
        self._sizes.append(-sum(self._sizes) % steps[widest_first[0]].itemsize)

    def rows(self, steps: Steps) -> Tensor:
        first = next(iter(steps.values()))
        rows = first.new_zeros(len(first), sum(self._sizes), dtype=torch.uint8)
        for key, field in self.steps(rows).items():
            field.copy_(steps[key])
        return rows

    def steps(self, rows: Tensor) -> Steps:
        columns = zip(self.fields.items(), rows.split(self._sizes, -1), strict=False)
        return {
            key: column.view(dtype).view(*rows.shape[:-1], *shape)
            for (key, (dtype, shape)), column in columns
        }


class EpisodeBuffer(ReplayBuffer):
    """A replay buffer of the latest episodes, each stored at its own length.

    `sample()` returns `[batch_size, T + 1]`, padded with rows that are not `VALID`. A window counts
    as an episode, and keeps the state that the policy had as it began. Rewards are stored as the
    task gave them, and sampled at the scale of the newest episodes.

    Args:
        env: The task, for its sizes and device.
        capacity: The number of episodes kept.
        batch_size: The number of episodes in a sample, drawn uniformly with replacement.
        max_steps: The collector's limit on an episode's steps, if it has one.

    Raises:
        InputError: If `capacity` episodes of the greatest length would not fit in memory.
    """

    def __init__(
        self, env: TaskEnv, capacity: int, batch_size: int, max_steps: int | None = None
    ) -> None:
        self._steps, self._device = env.rows_kept(max_steps), env.device
        self._reward_size: Tensor | None = None
        # 64 bytes an agent covers the action, the reward and the policy's stored draws.
        step = env.step_bytes + 64 * env.n_agents
        require_room("q.buffer", capacity, step * self._steps, env.device)
        super().__init__(
            storage=ListStorage(capacity), batch_size=batch_size, collate_fn=self._padded
        )

    def extend(self, episodes: TensorDictBase) -> Any:
        """Add a collected batch, `[B, T + 1]`. The oldest episodes make room."""
        episodes = episodes.exclude(keys.FIGURES, keys.EARNED, keys.LENGTH)
        episodes = episodes[-self.storage.max_size :]
        first = episodes.select(keys.START, strict=False)[:, 0]
        starts, episodes = dict(first.items(True, True)), episodes.exclude(keys.START)
        if not len(self):  # check again: a lossy channel may store more draws than was estimated
            size = episodes.bytes() // episodes.numel() * self._steps
            size += sum(x[0].numel() * x.itemsize for x in starts.values())
            require_room("q.buffer", self.storage.max_size, size, self._device)
        steps = {key: x.flatten(0, 1) for key, x in episodes.items(True, True)}
        lengths = [episodes.shape[1]] * len(episodes)
        if not is_window(episodes):
            counts = episodes[keys.VALID].sum((1, 2)) + 1
            kept = torch.arange(episodes.shape[1], device=counts.device) < counts[:, None]
            rows, lengths = kept.flatten().nonzero().squeeze(1), counts.tolist()
            steps = {key: x.index_select(0, rows) for key, x in steps.items()}
        size = steps.pop(keys.REWARD_SIZE, None)
        if len(self):
            self._conform(steps.keys(), size)
        if size is not None:
            self._reward_size = size[0].clone()
            steps[REWARD] = steps[REWARD] * self._reward_size
        return self._add(steps, lengths, starts)

    def _conform(self, recorded: Set[Key], size: Tensor | None) -> None:
        """Bring stored episodes into line with new ones, after an upgrade or a bonus's end."""
        scaled = size is not None and self._reward_size is None
        if scaled or not self._layout.fields.keys() <= recorded:
            state = self.state_dict()
            state["steps"] = steps = {k: v for k, v in state["steps"].items() if k in recorded}
            if scaled and size is not None:
                steps[REWARD] = steps[REWARD] * size[0]
            self.load_state_dict(state)

    def _add(self, steps: Steps, lengths: list[int], starts: Steps) -> Any:
        """Store concatenated episodes as views of one tensor, freed when the last is evicted."""
        if not len(self):
            self._layout, self._start_layout = _Layout(steps), starts and _Layout(starts)
        rows = self._layout.rows(steps).split(lengths)
        firsts = self._start_layout.rows(starts) if self._start_layout else [None] * len(rows)
        return super().extend(list(map(_Stored, rows, firsts, strict=True)))

    def _starts(self, stored: list[_Stored]) -> Steps:
        layout = self._start_layout
        return layout.steps(torch.stack([x.start for x in stored])) if layout else {}

    def _padded(self, stored: list[_Stored]) -> TensorDictBase:
        each = [x.rows for x in stored]
        if not on_host(self._device):
            # Every sample then has one shape, and takes one kernel rather than one an episode.
            longest = max(self._steps, *(x.shape[0] for x in each))
            zeros = each[0].new_zeros(longest, each[0].shape[1])
            pieces = [piece for x in each for piece in (x, zeros[x.shape[0] :])]
            rows = torch.cat(pieces).unflatten(0, (-1, longest))
        else:
            rows = pad_sequence(each, batch_first=True)
        steps = self._layout.steps(rows)
        for key, first in self._starts(stored).items():
            steps[key] = first[:, None].expand(-1, rows.shape[1], -1, -1)
        if self._reward_size is not None:
            steps[REWARD] = steps[REWARD] / self._reward_size
        return TensorDict(steps, rows.shape[:2], device=rows.device)

    def state_dict(self) -> dict[str, Any]:
        stored: list[_Stored] = self.storage[: len(self)] if len(self) else []
        return {
            "steps": self._layout.steps(torch.cat([x.rows for x in stored])) if stored else {},
            "starts": self._starts(stored) if stored else {},
            "lengths": [len(x.rows) for x in stored],
            "writer": self.writer.state_dict(),
            "reward_size": self._reward_size,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.empty()
        padded = from_state(state.get("episodes", {}))  # as release 0.1.0 stored them
        if padded is not None:
            self.extend(padded.to(self._device))
        elif state.get("lengths"):
            steps, starts = (
                {key: x.to(self._device) for key, x in state.get(name, {}).items()}
                for name in ("steps", "starts")
            )
            self._add(steps, state["lengths"], starts)
        self.writer.load_state_dict(state["writer"])
        size = state.get("reward_size")
        self._reward_size = None if size is None else size.to(self._device)
