"""A value estimate, corrected by what the episode has paid so far.

An agent's memory holds no rewards, yet the last ones often say more about the team's state than all
that it has seen. They precede its action, so a baseline may read them.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def refitted(value: Tensor, reward: Tensor, returns: Tensor, acting: Tensor) -> Tensor:
    """`value`, plus a least-squares fit of its error where agents are `acting`.

    `value` is `[B, T + 1, N, 1]`, and the rest `[B, T, N, 1]`. Each time has its own fit, across
    episodes and agents, from the last two values and rewards.
    """
    now = value[:, :-1]
    known = [torch.ones_like(now), now, _earlier(now, 1), _earlier(reward, 1), _earlier(reward, 2)]
    error = (returns - now).where(acting, 0)
    # A few episodes would be fitted exactly, which would leave them no advantage to learn from.
    episodes = acting.any(2, keepdim=True).sum(0, keepdim=True)
    trust = (1 - len(known) / episodes).clamp(min=0)
    fitted = error - _unexplained(error, [x.where(acting, 0) for x in known])
    return value + pad(trust * fitted, [0, 0, 0, 0, 0, 1])


def _earlier(values: Tensor, steps: int) -> Tensor:
    return pad(values, [0, 0, 0, 0, steps, 0])[:, :-steps]


def _unexplained(target: Tensor, features: list[Tensor]) -> Tensor:
    """The residual at each time, by Gram-Schmidt, which also takes features that are all alike."""
    rest = torch.cat([*features, target], -1)
    for _ in features:
        first, rest = rest[..., :1], rest[..., 1:]
        size = first.square().sum((0, 2), keepdim=True).clamp(min=1e-30)
        rest = rest - first * ((first * rest).sum((0, 2), keepdim=True) / size)
    return rest
