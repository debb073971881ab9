"""Returns and averages over padded episodes. Time is axis 1."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from commrl.core import keys


def lambda_returns(reward: Tensor, next_value: Tensor, discount: Tensor, trace: Tensor) -> Tensor:
    """G_t = r_t + discount_t · ((1 - trace_t) · V_t+1 + trace_t · G_t+1), with G_T = 0.

    `discount` is 0 where nothing follows a step. `trace` is λ, and 0 on an episode's last step.
    """
    now, carried = torch.broadcast_tensors(
        reward + discount * (1 - trace) * next_value, discount * trace
    )
    returns, later = [], torch.zeros_like(now[:, 0])
    for base, share in zip(now.unbind(1)[::-1], carried.unbind(1)[::-1], strict=True):
        later = base.addcmul(share, later)
        returns.append(later)
    return torch.stack(returns[::-1], 1)


def continuation(episodes: TensorDictBase, bootstrap: bool) -> tuple[Tensor, Tensor]:
    """For each of the T steps: whether any value follows it, and whether a real step does.

    Both are [B, T, 1]. They differ at a time limit, if `bootstrap`.
    """
    goes_on = episodes[keys.VALID][:, 1:]
    return (~episodes[keys.after(keys.TERMINATED)][:, :-1] if bootstrap else goes_on), goes_on


def rewards(episodes: TensorDictBase, task_weight: float = 1.0) -> Tensor:
    """[B, T, N, 1]: the task's reward plus the bonus that living agents' parts wrote."""
    reward = task_weight * episodes[keys.after(keys.REWARD)]
    if (bonus := episodes.get(keys.BONUS, None)) is not None:
        reward = reward + bonus * episodes[keys.ALIVE]
    return reward[:, :-1]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean where `mask`, of the same shape, is True; 0 if it never is."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def standardised(values: Tensor, mask: Tensor) -> Tensor:
    """With mean 0 and deviation 1 where `mask` is True."""
    centred = values - masked_mean(values, mask)
    return centred / (masked_mean(centred.square(), mask).sqrt() + 1e-8)


def members(episodes: TensorDictBase, teams: int) -> Tensor:
    """[teams, N, 1], True for each team's slots."""
    if teams == 1:
        return torch.ones_like(episodes[keys.ALIVE][0, :1])
    team = episodes[keys.TEAM][0, 0]
    return (team == torch.arange(teams, device=team.device)[:, None]).unsqueeze(-1)


def team_means(values: Tensor, slots: Tensor) -> Tensor:
    """[..., N, 1] -> [..., teams, 1]: the mean over each team's `slots`, which `members` gives."""
    if len(slots) == 1:
        return values.mean(-2, keepdim=True)
    return (slots / slots.sum(1, keepdim=True)).squeeze(-1) @ values
