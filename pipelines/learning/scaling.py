"""Rewards of an unknown size, brought to the size that the default settings suit."""

from typing import Any

import torch
from tensordict import TensorDictBase

from commrl.core import keys
from commrl.pipelines.learning.returns import lambda_returns

LARGEST = 10.0  # the divisor keeps every return so far within this, however rare rewards are


class RewardScaler:
    """Divides rewards by the root mean square of all the discounted returns so far."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._squares = self._count = self._peak = 0.0

    def __call__(self, episodes: TensorDictBase) -> TensorDictBase:
        """A shallow copy, with scaled rewards."""
        key, valid = keys.after(keys.REWARD), episodes[keys.VALID].unsqueeze(-1)
        reward = episodes[key] * valid
        returns = lambda_returns(reward, reward, self._gamma * valid, torch.ones_like(reward))
        sums = [returns.square().mean(-2).sum(), valid.sum(), returns.abs().max()]
        squares, count, peak = torch.stack(sums).tolist()
        self._squares, self._count = self._squares + squares, self._count + count
        self._peak = max(self._peak, peak)
        size = max((self._squares / self._count) ** 0.5, self._peak / LARGEST)
        sizes = torch.full_like(episodes[keys.VALID], size or 1, dtype=torch.float)
        return episodes.copy().update({key: reward / (size or 1), keys.REWARD_SIZE: sizes})

    def state_dict(self) -> dict[str, Any]:
        return {"sums": [self._squares, self._count, self._peak]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._squares, self._count, self._peak = state["sums"]
