"""Returns and averages over padded episodes. Time is axis 1."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from commrl.components import masked_mean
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

    Both are [B, T, 1]. They differ at a time limit, if `bootstrap`, and where a window stops.
    """
    goes_on, open_ended = (
        episodes[keys.VALID][:, 1:],
        ~episodes[keys.after(keys.TERMINATED)][:, :-1],
    )
    if bootstrap:
        return open_ended, goes_on
    ended = episodes.get(keys.ENDED, None)
    return (goes_on if ended is None else ~ended[:, 1:]), goes_on


def rewards(episodes: TensorDictBase, task_weight: float = 1.0) -> Tensor:
    """[B, T, N, 1]: the task's reward plus the bonus that living agents' parts wrote."""
    reward = task_weight * episodes[keys.after(keys.REWARD)]
    if (bonus := episodes.get(keys.BONUS, None)) is not None:
        reward = reward + bonus * episodes[keys.ALIVE]
    return reward[:, :-1]


def own_steps(
    episodes: TensorDictBase, task_weight: float, bootstrap: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For each agent's own return, each [B, T, N, 1]: its reward, whether any value follows the
    step, and whether its own time limit stops it there."""
    has_value = continuation(episodes, bootstrap)[0].unsqueeze(-1)
    # When a slot is refilled, that step's task reward belongs to the newcomer.
    newcomers = episodes[keys.after(keys.REWARD)][:, :-1] * episodes[keys.IS_INIT][:, 1:]
    reward = rewards(episodes, task_weight) - task_weight * newcomers
    has_value = has_value & ~episodes[keys.after(keys.AGENT_TERMINATED)][:, :-1]
    stopped = episodes.get(keys.AGENT_TRUNCATED, torch.zeros_like(episodes[keys.ALIVE]))[:, 1:]
    return reward, has_value & (~stopped | bootstrap), stopped


def standardised(values: Tensor, mask: Tensor, least: float = 0.0) -> Tensor:
    """With mean 0 and deviation 1 where `mask` is True. They are divided by at `least` this."""
    deviation = (variance(values, mask).sqrt() + 1e-8).clamp(min=least)
    return (values - masked_mean(values, mask)) / deviation


def variance(values: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((values - masked_mean(values, mask)).square(), mask)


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
