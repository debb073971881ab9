"""A batch `[B, T]` as one flat axis of steps, ordered by time."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from commrl.core import keys
from commrl.core.devices import on_host
from commrl.core.keys import Key
from commrl.core.products import rounding_step


class Packing:
    """A batch's steps on one axis, as in torch's `PackedSequence`.

    Whole episodes on a CPU are sorted longest first, and their padding is dropped. Otherwise
    every row is kept. With `rounded`, some padding and some dead agents are kept, so that a
    compiled step meets few sizes. Padding that is kept repeats its episode's final observation.
    """

    def __init__(self, episodes: TensorDictBase, rounded: bool = False) -> None:
        self.episodes, self.rounded, valid = episodes, rounded, episodes[keys.VALID]
        (count, span), device = valid.shape[:2], valid.device
        lengths = valid.sum((1, 2)) + 1
        if is_window(episodes):
            lengths = torch.full_like(lengths, span)
        lengths, self._order = lengths.sort(descending=True, stable=True)
        if on_host(device):
            sizes = (torch.arange(span)[:, None] < lengths).sum(1).tolist()
            self.sizes = [rounded_up(size, count) if rounded else size for size in sizes if size]
            present = torch.arange(count) < torch.tensor(self.sizes)[:, None]
            self._times, ranks = present.nonzero(as_tuple=True)
        else:
            self.sizes, every = [count] * span, torch.arange(count * span, device=device)
            self._times, ranks = every // count, every % count
        first, last = self._order[ranks] * span, lengths[ranks] - 1
        self._real = self._times <= last
        self._index, self._read = first + self._times, first + self._times.minimum(last)
        self._packed: dict[Key, Any] = {}

    def __getitem__(self, key: Key) -> Any:
        """An entry of the episodes, packed."""
        if key not in self._packed:
            value = self.episodes.get(key, None)
            if value is None and keys.path(key)[0] == keys.DRAWS:  # the part will draw afresh
                value = self.episodes[keys.VALID][..., :0].float()
            self._packed[key] = self.pack(self.episodes[key] if value is None else value)
        return self._packed[key]

    def first_state(self, key: Key, width: int) -> Tensor:
        """What the policy carried under `key` into the first row: `[B, N, width]`."""
        if (stored := self.episodes.get(keys.at_start(key), None)) is not None:
            return stored[:, 0].index_select(0, self._order)
        alive = self.episodes[keys.ALIVE]
        return torch.zeros(len(alive), alive.shape[2], width, device=alive.device)

    def pack(self, padded: Any) -> Any:
        """`[B, T, ...]` -> `[steps, ...]`."""
        if isinstance(padded, Tensor):
            return padded.flatten(0, 1).index_select(0, self._read)
        return padded.apply(self.pack, batch_size=[len(self._read), *padded.shape[2:]])

    def pad(self, packed: Tensor) -> Tensor:
        """`[steps, ...]` -> `[B, T, ...]`, with zeros in the rows that were dropped."""
        padded = packed.new_zeros(self.episodes.numel(), *packed.shape[1:])
        return padded.index_copy_(0, self._index, packed).unflatten(0, self.episodes.shape)

    @functools.cached_property
    def living(self) -> tuple[Tensor, Tensor, list[int]]:
        """The living agents' indices among all rows and within each time, and their counts."""
        alive = self.pack(observing(self.episodes)).squeeze(-1) & self._real[:, None]
        times = self._times[:, None].expand_as(alive).flatten()
        slots = torch.tensor(self.sizes) * alive.shape[1]
        starts, alive = slots.cumsum(0) - slots, alive.flatten()
        counts = torch.zeros_like(slots).index_add_(0, times, alive.long())
        if self.rounded:
            wanted = torch.tensor(
                list(map(rounded_up, counts.tolist(), slots.tolist(), strict=True))
            )
            dead = slots - counts
            limit = dead.cumsum(0) - dead + wanted - counts
            alive, counts = alive | ((~alive).cumsum(0) <= limit[times]), wanted
        rows = alive.nonzero().squeeze(1)
        return rows, rows - starts[times[rows]], counts.tolist()


class Unrolled(Mapping[Key, Tensor]):
    """A policy's outputs by key, each `[B, T, N, ...]`. `packed` has them without padding."""

    def __init__(self, packed: dict[Key, Tensor], packing: Packing) -> None:
        self.packed, self.packing = packed, packing
        self.lagged: Unrolled | None = None  # an older copy's, if a loss has one

    def __getitem__(self, key: Key) -> Tensor:
        return self.packing.pad(self.packed[key])

    def __contains__(self, key: object) -> bool:
        return key in self.packed

    def __iter__(self) -> Iterator[Key]:
        return iter(self.packed)

    def __len__(self) -> int:
        return len(self.packed)


def is_window(episodes: TensorDictBase) -> bool:
    return episodes.get(keys.ENDED, None) is not None


def observing(step: Any) -> Tensor:
    """True for the living, and for agents just cut off by a time limit, which bootstrap."""
    stopped = step.get(keys.AGENT_TRUNCATED, None)
    return step.get(keys.ALIVE) if stopped is None else step.get(keys.ALIVE) | stopped


def rounded_up(count: int, most: int) -> int:
    return min(most, max(count, 1) + -max(count, 1) % rounding_step(count))


def rounded_rows(chosen: Tensor) -> Tensor:
    """Where `chosen` is True among its flattened entries, and a few more to round their count."""
    chosen = chosen.flatten()
    count = int(chosen.sum())
    spare = (~chosen).cumsum(0) <= rounded_up(count, len(chosen)) - count
    return (chosen | spare).nonzero().squeeze(1)
