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
    """The base of a method's own objective, which is trained beside any learner's.

    Subclass it and define `compute`. It never runs when acting, so it may read what only training
    has. Every input is `[B, T, ...]`, so later steps can be read too. Some rows are padding or
    hold a final observation: `keys.VALID` and `keys.ACTING` are False there.

    Args:
        reads: The keys of the inputs of `compute`. Those that the policy writes come with their
            gradients. The episodes' keys, such as `STATE` and `keys.after(REWARD)`, have none, nor
            have `TAKEN`, `GREEDY` and `keys.lagged` outputs.
    """

    def __init__(self, reads: Sequence[Key]) -> None:
        super().__init__([], [])
        self.reads = list(reads)

    def compute(self, *inputs: Any, **unused: Any) -> dict[str, Tensor]:
        """Return named figures, which are logged. Those that start with `loss_` are minimised.

        Each is a scalar, or is `[B, T, N, ...]` and is then averaged over living agents' steps.
        """
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Do nothing: a learner's loss calls `compute` on whole episodes."""
        return tensordict


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask` is True, as a scalar; 0 if it is True nowhere.

    The two are broadcast against each other first. Masked-out values get no gradient.
    """
    values, mask = torch.broadcast_tensors(values, mask)
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


class StateGuess(Loss):
    """An auxiliary loss: each agent should predict the global state.

    Reads `STATE_GUESS`, `[B, T, N, S]`, `STATE` and `VALID`. Gives `loss_state`, which is `weight`
    times the mean squared error. The state is standardised over the batch's real steps, so
    predicting its mean costs about `weight`.
    """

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
    """An auxiliary loss: each agent should predict the other living agents' mean observation.

    Reads `OBSERVATION_GUESS`, `[B, T, N, O]`, `OBSERVATION` and `ACTING`. Gives
    `loss_observations`, which is `weight` times the squared distance.
    """

    def __init__(self, weight: float) -> None:
        super().__init__([keys.OBSERVATION_GUESS, keys.OBSERVATION, keys.ACTING])
        self.weight = weight

    def compute(self, guess: Tensor, observation: Observation, acted: Tensor) -> dict[str, Tensor]:
        seen = dense(observation, guess.shape[-1]) * acted
        others = acted.sum(-2, keepdim=True) - 1
        target = (seen.sum(-2, keepdim=True) - seen) / others.clamp(min=1)
        error = (guess - target).square().sum(-1, keepdim=True)
        return {"loss_observations": self.weight * masked_mean(error, acted & (others > 0))}
