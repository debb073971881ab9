"""Compact observations: a wide, mostly zero vector as `index` and `value`, each [*B, N, K]."""

from typing import TypeAlias

from tensordict import TensorDictBase
from torch import Tensor

INDEX = "index"
VALUE = "value"

Observation: TypeAlias = Tensor | TensorDictBase


def scatter(index: Tensor, value: Tensor, size: int) -> Tensor:
    """The [*B, N, size] vector that holds `value` at `index`; repeated indices add up."""
    return value.new_zeros(*value.shape[:-1], size).scatter_add_(-1, index.long(), value)


def dense(observation: Observation, size: int) -> Tensor:
    """The full vector of an observation in either form."""
    if isinstance(observation, Tensor):
        return observation
    return scatter(observation[INDEX], observation[VALUE], size)
