"""Reshaping and storing batches of episodes, `[B, T + 1]`."""

from collections.abc import Iterator

import torch
from tensordict import TensorDict, TensorDictBase, pad
from torch import Tensor

from commrl.core import keys
from commrl.core.devices import on_host
from commrl.core.keys import Key
from commrl.pipelines.policy.packing import is_window


def padded(episodes: TensorDictBase, steps: int) -> TensorDictBase:
    """Add steps of zeros, which are not `valid`, up to `steps`."""
    missing = steps - episodes.shape[1]
    return pad(episodes, [0, 0, 0, missing]) if missing > 0 else episodes


def trimmed(episodes: TensorDictBase) -> TensorDictBase:
    """Cut the padding after the longest episode's final observation. A window has none."""
    if is_window(episodes):
        return episodes
    return episodes[:, : int(episodes[keys.VALID].any(0).sum()) + 1]


def to_state(episodes: TensorDictBase | None) -> dict[Key, Tensor]:
    return {} if episodes is None else dict(episodes.items(True, True))


def from_state(state: dict[Key, Tensor]) -> TensorDictBase | None:
    return TensorDict(state, state[keys.VALID].shape[:2]) if state else None


def minibatches(episodes: TensorDictBase, count: int) -> Iterator[TensorDictBase]:
    """Shuffle a batch `[B, T + 1]` and split it along `B` into at most `count` minibatches.

    Episodes stay whole. On a CPU, each minibatch is trimmed to its longest episode.
    """
    device = episodes[keys.VALID].device
    for rows in torch.randperm(len(episodes)).tensor_split(min(count, len(episodes))):
        batch = episodes[rows.to(device)]
        yield trimmed(batch) if on_host(device) else batch
