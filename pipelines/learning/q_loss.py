"""QMIX and VDN.

TorchRL's `QMixerLoss` has no double Q, ignores padding, and runs the target network without the
episode's first observation.
"""

import copy

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from commrl.core import keys
from commrl.core.keys import Key
from commrl.pipelines.config.sections import Q, Train
from commrl.pipelines.learning.episode_loss import EpisodeLoss
from commrl.pipelines.learning.returns import continuation, lambda_returns, masked_mean, rewards
from commrl.pipelines.policy import Policy


class EpisodeQLoss(EpisodeLoss):
    """The squared TD(λ) error of the team's value. `mixer` is one of TorchRL's mixers."""

    needs = (keys.ACTION_VALUE,)
    updates: Tensor

    def __init__(self, policy: Policy, mixer: nn.Module, train: Train, q: Q) -> None:
        super().__init__(policy, train)
        self.mixer, self.q = mixer, q
        self.target_policy = copy.deepcopy(policy).requires_grad_(False)
        self.target_mixer = copy.deepcopy(mixer).requires_grad_(False)
        self.register_buffer("updates", torch.tensor(0))

    def step_target(self) -> None:
        """Count an update, and copy weights and buffers to the target every `target_every`."""
        self.updates += 1
        if self.updates % self.q.target_every == 0:
            self.target_policy.load_state_dict(self.policy.state_dict())
            self.target_mixer.load_state_dict(self.mixer.state_dict())

    def terms(self, episodes: TensorDictBase, outputs: dict[Key, Tensor]) -> dict[str, Tensor]:
        action_value = outputs[keys.ACTION_VALUE]
        taken = action_value.gather(-1, episodes[keys.ACTION].unsqueeze(-1))
        value = _mix(self.mixer, taken, episodes)[:, :-1]
        error = value - self.targets(episodes, action_value)
        valid = episodes[keys.VALID][:, :-1]
        return {
            "loss_td": masked_mean(error.square(), valid),
            "team_value": masked_mean(value.detach(), valid),
        }

    @torch.no_grad()
    def targets(self, episodes: TensorDictBase, action_value: Tensor) -> Tensor:
        """[B, T, 1]. The heads give illegal actions the lowest value, so none is ever picked."""
        settings = self.returns
        lagged = self.target_policy.unroll(episodes, self.needs)[keys.ACTION_VALUE]
        best = (action_value if self.q.double else lagged).argmax(-1, keepdim=True)
        next_value = _mix(self.target_mixer, lagged.gather(-1, best), episodes)[:, 1:]
        has_value, goes_on = continuation(episodes, settings.bootstrap)
        reward = settings.reward_scale * rewards(episodes, settings.task_weight).mean(-2)
        return lambda_returns(
            reward, next_value, settings.gamma * has_value, settings.td_lambda * goes_on
        )


def _mix(mixer: nn.Module, values: Tensor, episodes: TensorDictBase) -> Tensor:
    values = values.where(episodes[keys.ALIVE], 0)
    return mixer(values, episodes[keys.STATE].contiguous()) if mixer.needs_state else mixer(values)
