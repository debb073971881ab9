"""QMIX and VDN.

TorchRL's `QMixerLoss` has no double Q, ignores padding, and runs the target network without the
episode's first observation.
"""

import copy

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from commrl.core import choices, keys
from commrl.core.keys import Key
from commrl.pipelines.config.sections import Q, Train
from commrl.pipelines.learning.episode_loss import EpisodeLoss
from commrl.pipelines.learning.returns import (
    continuation,
    lambda_returns,
    masked_mean,
    members,
    rewards,
    team_means,
)
from commrl.pipelines.policy import Policy
from commrl.pipelines.policy.teams import for_each_team, team_copies


class EpisodeQLoss(EpisodeLoss):
    """The squared TD(λ) error of each team's value. `mixer` is one of TorchRL's mixers."""

    needs = (keys.ACTION_VALUE,)
    updates: Tensor

    def __init__(self, policy: Policy, mixer: nn.Module, train: Train, q: Q) -> None:
        super().__init__(policy, train)
        self.mixer, self.q = for_each_team(mixer, policy.teams), q
        self.target_policy = copy.deepcopy(policy).requires_grad_(False)
        self.target_mixer = copy.deepcopy(self.mixer).requires_grad_(False)
        self.register_buffer("updates", torch.tensor(0))

    def step_target(self) -> None:
        """Count an update, and copy weights and buffers to the target every `target_every`."""
        self.updates += 1
        if self.updates % self.q.target_every == 0:
            self.target_policy.load_state_dict(self.policy.state_dict())
            self.target_mixer.load_state_dict(self.mixer.state_dict())

    def terms(self, episodes: TensorDictBase, outputs: dict[Key, Tensor]) -> dict[str, Tensor]:
        action_value = outputs[keys.ACTION_VALUE]
        taken = choices.taken(action_value, episodes[keys.ACTION])
        value = _mix(self.mixer, taken, episodes)[:, :-1]
        error = value - self.targets(episodes, action_value)
        valid = episodes[keys.VALID][:, :-1].expand_as(error)
        return {
            "loss_td": masked_mean(error.square(), valid),
            "team_value": masked_mean(value.detach(), valid),
        }

    @torch.no_grad()
    def targets(self, episodes: TensorDictBase, action_value: Tensor) -> Tensor:
        """[B, T, teams]. The heads give illegal actions the lowest value, so none is picked."""
        settings = self.returns
        lagged = self.target_policy.unroll(episodes, self.needs)[keys.ACTION_VALUE]
        parts = choices.parts_of(episodes[keys.ACTION], lagged)
        best = choices.best(action_value if self.q.double else lagged, parts)
        next_value = _mix(self.target_mixer, choices.taken(lagged, best), episodes)[:, 1:]
        has_value, goes_on = continuation(episodes, settings.bootstrap)
        slots = members(episodes, self.policy.teams)
        reward = team_means(rewards(episodes, settings.task_weight), slots).squeeze(-1)
        return lambda_returns(
            settings.reward_scale * reward,
            next_value,
            settings.gamma * has_value,
            settings.td_lambda * goes_on,
        )


def _mix(mixer: nn.Module, values: Tensor, episodes: TensorDictBase) -> Tensor:
    mixers, mixed = team_copies(mixer), []
    for net, slots in zip(mixers, members(episodes, len(mixers)), strict=True):
        own = values.where(episodes[keys.ALIVE] & slots, 0)
        mixed.append(net(own, episodes[keys.STATE].contiguous()) if net.needs_state else net(own))
    return torch.cat(mixed, -1)
