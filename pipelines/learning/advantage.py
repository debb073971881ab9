"""Each agent's λ-return and advantage, from its own reward or the team's."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from commrl.core import keys
from commrl.pipelines.config.sections import PolicyGradient, Train
from commrl.pipelines.learning.baseline import refitted
from commrl.pipelines.learning.returns import (
    continuation,
    lambda_returns,
    members,
    own_steps,
    rewards,
    standardised,
    team_means,
)
from commrl.pipelines.policy.policy import acting_mask

# Beside returns of size 1, smaller advantages are mostly the baseline's own noise. Scaled up, they
# would drive a team that has found no reward yet to an arbitrary policy.
LEAST_DEVIATION = 0.05


@torch.no_grad()
def advantages(
    episodes: TensorDictBase, value: Tensor, train: Train, pg: PolicyGradient, teams: int = 1
) -> tuple[Tensor, Tensor]:
    """Advantage and value target, each [B, T, N, 1], from value [B, T + 1, N, 1]."""
    has_value, goes_on = (x.unsqueeze(-1) for x in continuation(episodes, train.bootstrap))
    reward, next_alive = rewards(episodes, train.task_weight), episodes[keys.ALIVE][:, 1:]
    slots, stopped = members(episodes, teams), torch.zeros_like(next_alive)
    if pg.returns == "team":
        reward = (team_means(reward, slots).unsqueeze(-2) * slots).sum(-3)
    else:
        reward, has_value, stopped = own_steps(episodes, train.task_weight, train.bootstrap)
    reward, acting = train.reward_scale * reward, acting_mask(episodes)[:, :-1]

    def returns(value: Tensor, td_lambda: float) -> Tensor:
        # Nothing trains an empty slot's baseline, so a team's return passes straight through it.
        trace = torch.where(next_alive, td_lambda, 1.0) * (goes_on & ~stopped)
        next_value = value[:, 1:] * (next_alive | stopped)
        return lambda_returns(reward, next_value, train.gamma * has_value, trace)

    if pg.refit_baseline:
        earned = returns(value, 1.0)
        for own in slots:
            value = refitted(value, reward, earned, acting & own)
    target = returns(value, train.td_lambda)
    advantage = target - value[:, :-1]
    if pg.normalise:
        least = LEAST_DEVIATION * train.reward_scale if train.normalise_rewards else 0.0
        for own in slots:
            advantage = standardised(advantage, acting & own, least).where(own, advantage)
    return advantage, target
