"""Parts that feed no action, and so may read whatever training has."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from commrl.components.part import Part
from commrl.core import keys
from commrl.core.compact import Observation, dense
from commrl.core.keys import Key


class Loss(Part):
    """An objective that is trained beside any learner's.

    It `reads` keys of the policy, with their gradients, and of the episodes: the state, rewards
    and `keys.lagged` outputs among them. Each is [B, T, ...], so later steps can be read too.

    `compute` returns named figures, which are logged. Those whose name starts with `loss_` are
    minimised. One that is [B, T, N, ...] is averaged over living agents' real steps.
    """

    def __init__(self, reads: Sequence[Key]) -> None:
        super().__init__([], [])
        self.reads = list(reads)

    def compute(self, *inputs: Any, **unused: Any) -> dict[str, Tensor]:
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean where `mask` is True, once the two are broadcast; 0 if it never is."""
    values, mask = torch.broadcast_tensors(values, mask)
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


class StateGuess(Loss):
    """The squared error on the state, standardised over the real steps: `weight` at chance."""

    def __init__(self, weight: float) -> None:
        super().__init__([keys.STATE_GUESS, keys.STATE, keys.VALID])
        self.weight = weight

    def compute(self, guess: Tensor, state: Tensor, valid: Tensor) -> dict[str, Tensor]:
        share = valid / valid.sum()
        centred = state - (state * share).sum((0, 1))
        target = centred / (centred.square() * share).sum((0, 1)).sqrt().clamp(min=1e-3)
        error = (guess - target.unsqueeze(-2)).square().mean(-1, keepdim=True)
        return {"loss_state": self.weight * error}


class ObservationGuess(Loss):
    """The squared distance from the mean observation of the other living agents."""

    def __init__(self, weight: float) -> None:
        super().__init__([keys.OBSERVATION_GUESS, keys.OBSERVATION, keys.ACTING])
        self.weight = weight

    def compute(self, guess: Tensor, observation: Observation, acted: Tensor) -> dict[str, Tensor]:
        seen = dense(observation, guess.shape[-1]) * acted
        others = acted.sum(-2, keepdim=True) - 1
        target = (seen.sum(-2, keepdim=True) - seen) / others.clamp(min=1)
        error = (guess - target).square().sum(-1, keepdim=True)
        return {"loss_observations": self.weight * masked_mean(error, acted & (others > 0))}
