"""Helpers for discrete and multi-discrete actions.

Scores such as logits or Q-values are `[*B, N, A]`. A discrete action is `[*B, N]`, and `parts` is
None. A multi-discrete action is `[*B, N, parts]`, and each part has `A / parts` of the scores.
"""

import torch
from torch import Tensor


def split(scores: Tensor, parts: int | None) -> Tensor:
    """Reshape `[*B, N, A]` to `[*B, N, parts, A / parts]`, unless `parts` is None."""
    return scores if parts is None else scores.unflatten(-1, (parts, -1))


def best(scores: Tensor, parts: int | None = None) -> Tensor:
    """The action with the highest score: `[*B, N]`, or `[*B, N, parts]`."""
    return split(scores, parts).argmax(-1)


def parts_of(action: Tensor, scores: Tensor) -> int | None:
    """The number of parts in a multi-discrete `action`, or None for a discrete one."""
    return action.shape[-1] if action.ndim == scores.ndim else None


def taken(scores: Tensor, action: Tensor) -> Tensor:
    """The action's score, summed over its parts: `[*B, N, 1]`."""
    parts = parts_of(action, scores)
    each = split(scores, parts).gather(-1, action.unsqueeze(-1))
    return each if parts is None else each.sum(-2)


def log_softmax(logits: Tensor, parts: int | None) -> Tensor:
    """Log-probabilities `[*B, N, A]`, normalised within each part."""
    return split(logits, parts).log_softmax(-1).view_as(logits)


def one_hot(action: Tensor, like: Tensor) -> Tensor:
    """Floats that are 1 at each chosen option, in the shape of `like`, `[*B, N, A]`."""
    zeros = split(torch.zeros_like(like, dtype=torch.float), parts_of(action, like))
    return zeros.scatter(-1, action.unsqueeze(-1), 1).view_as(like)
