"""Discrete actions. With `parts`, one is that many choices, which share [*B, N, A] equally."""

import torch
from torch import Tensor


def split(scores: Tensor, parts: int | None) -> Tensor:
    """With the options of one choice on the last axis."""
    return scores if parts is None else scores.unflatten(-1, (parts, -1))


def best(scores: Tensor, parts: int | None = None) -> Tensor:
    return split(scores, parts).argmax(-1)


def parts_of(action: Tensor, scores: Tensor) -> int | None:
    return action.shape[-1] if action.ndim == scores.ndim else None


def taken(scores: Tensor, action: Tensor) -> Tensor:
    """The action's score, summed over its parts: [*B, N, 1]."""
    parts = parts_of(action, scores)
    each = split(scores, parts).gather(-1, action.unsqueeze(-1))
    return each if parts is None else each.sum(-2)


def log_softmax(logits: Tensor, parts: int | None) -> Tensor:
    return split(logits, parts).log_softmax(-1).view_as(logits)


def one_hot(action: Tensor, like: Tensor) -> Tensor:
    """1 at each chosen option, in the shape of scores `like` [*B, N, A]."""
    zeros = split(torch.zeros_like(like, dtype=torch.float), parts_of(action, like))
    return zeros.scatter(-1, action.unsqueeze(-1), 1).view_as(like)
