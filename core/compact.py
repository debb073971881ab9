"""Compact observations: a wide, mostly zero vector, stored sparsely.

A compact observation is a tensordict with the entries `index` and `value`, each `[*B, N, K]`, where
`K` is the most values that can be non-zero. It stands for a vector `[*B, N, O]`.
"""

from tensordict import TensorDictBase
from torch import Tensor

INDEX = "index"
"""The entry that holds positions in the full vector, as int32."""
VALUE = "value"
"""The entry that holds the value at each of those positions."""

type Observation = Tensor | TensorDictBase
"""An observation in either form: a tensor `[*B, N, O]`, or a compact tensordict."""


def scatter(index: Tensor, value: Tensor, size: int) -> Tensor:
    """Build the vector that holds `value` at `index`, and zeros elsewhere.

    `index`, `value` `[*B, N, K]` -> `[*B, N, size]`. Values with the same index add up.
    """
    return value.new_zeros(*value.shape[:-1], size).scatter_add_(-1, index.long(), value)


def dense(observation: Observation, size: int) -> Tensor:
    """Return an observation in either form as a tensor `[*B, N, size]`.

    `size` is the task's `obs_size`. An observation that is already a tensor is returned as it is.
    """
    if isinstance(observation, Tensor):
        return observation
    return scatter(observation[INDEX], observation[VALUE], size)
