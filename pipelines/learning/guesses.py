"""Losses for guessing what an agent cannot see. They teach messages with no help from rewards."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from commrl.core import keys
from commrl.core.compact import dense
from commrl.pipelines.learning.returns import masked_mean
from commrl.pipelines.policy.policy import acting_mask


def state_error(guess: Tensor, episodes: TensorDictBase) -> Tensor:
    """Living agents' squared error on the state, standardised over the real steps: 1 at chance."""
    state = episodes[keys.STATE]
    deviation, mean = torch.std_mean(state[episodes[keys.VALID].squeeze(-1)], 0, correction=0)
    target = (state - mean) / deviation.clamp(min=1e-3)
    error = (guess - target.unsqueeze(-2)).square().mean(-1, keepdim=True)
    return masked_mean(error, acting_mask(episodes))


def observation_error(guess: Tensor, episodes: TensorDictBase) -> Tensor:
    """Living agents' squared distance from the mean observation of the other living agents."""
    acted = acting_mask(episodes)
    seen = dense(episodes[keys.OBSERVATION], guess.shape[-1]) * acted
    others = acted.sum(-2, keepdim=True) - 1
    target = (seen.sum(-2, keepdim=True) - seen) / others.clamp(min=1)
    return masked_mean((guess - target).square().sum(-1, keepdim=True), acted & (others > 0))
