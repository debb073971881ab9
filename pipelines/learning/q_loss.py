"""QMIX, VDN and independent Q-learning.

TorchRL's `QMixerLoss` has no double Q, ignores padding, and runs the target network without the
episode's first observation.
"""

import copy

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from commrl.components import masked_mean
from commrl.core import choices, keys
from commrl.pipelines.config.sections import Q, Train
from commrl.pipelines.learning.episode_loss import EpisodeLoss
from commrl.pipelines.learning.returns import (
    continuation,
    lambda_returns,
    members,
    own_steps,
    rewards,
    team_means,
)
from commrl.pipelines.policy import Policy
from commrl.pipelines.policy.packing import Packing, Unrolled, observing
from commrl.pipelines.policy.policy import acting_mask
from commrl.pipelines.policy.teams import for_each_team, team_copies


class EpisodeQLoss(EpisodeLoss):
    """The loss of QMIX and VDN: the squared TD(λ) error of each team's mixed value.

    Called on a batch `[B, T + 1]`, it returns `loss_td`, `team_value` and the policy's own losses.
    Padding counts for nothing, and dead agents have the value 0. Targets come from frozen copies
    of the policy and the mixer, and carry no gradient. Call `step_target` after each update.

    Args:
        policy: It must write `ACTION_VALUE`.
        mixer: One of TorchRL's mixers, such as `ScaledQMixer` or `VDNMixer`.
        train: `config.train`, for the discount, λ and the rewards' scale.
        q: `config.q`, for double Q-learning and how often the targets are updated.
    """

    needs = lagged_needs = (keys.ACTION_VALUE,)
    updates: Tensor

    def __init__(self, policy: Policy, mixer: nn.Module, train: Train, q: Q) -> None:
        super().__init__(policy, train)
        self.mixer, self.q = for_each_team(mixer, policy.teams), q
        self.target_mixer = copy.deepcopy(self.mixer).requires_grad_(False)
        self.register_buffer("updates", torch.tensor(0))

    def step_target(self) -> None:
        """Count an update, and copy weights and buffers to the target every `target_every`."""
        self.updates += 1
        if self.updates % self.q.target_every == 0:
            self.target_policy.load_state_dict(self.policy.state_dict())
            self.target_mixer.load_state_dict(self.mixer.state_dict())

    def terms(self, episodes: TensorDictBase, outputs: Unrolled) -> dict[str, Tensor]:
        """The TD loss, and the mean value of the actions taken."""
        action_value, packing = outputs.packed[keys.ACTION_VALUE], outputs.packing
        taken = choices.taken(action_value, packing[keys.ACTION])
        value = self._mix(self.mixer, taken, packing)[:, :-1]
        error = value - self.targets(packing, action_value, outputs.lagged)
        valid = self.counted(episodes)[:, :-1]
        return {
            "loss_td": masked_mean(error.square(), valid),
            "team_value": masked_mean(value.detach(), valid),
        }

    @torch.no_grad()
    def targets(
        self, packing: Packing, action_value: Tensor, lagged: Unrolled | None = None
    ) -> Tensor:
        """The λ-returns, `[B, T, teams]`, from the packed `action_value`, `[steps, N, A]`.

        No mask is needed to pick the best action: the head gives illegal ones the lowest value.
        """
        older = (lagged or self.lagged(packing)).packed[keys.ACTION_VALUE]
        parts = choices.parts_of(packing[keys.ACTION], older)
        best = choices.best(action_value if self.q.double else older, parts)
        next_value = self._mix(self.target_mixer, choices.taken(older, best), packing)[:, 1:]
        reward, has_value, goes_on = self.steps(packing.episodes)
        return lambda_returns(
            self.returns.reward_scale * reward,
            next_value,
            self.returns.gamma * has_value,
            self.returns.td_lambda * goes_on,
        )

    def counted(self, episodes: TensorDictBase) -> Tensor:
        """`[B, T + 1, 1]`, True where an error counts: on real steps."""
        return episodes[keys.VALID]

    def steps(self, episodes: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """Each step's reward, whether any value follows it, and whether a real step does."""
        slots = members(episodes, self.policy.teams)
        reward = team_means(rewards(episodes, self.returns.task_weight), slots).squeeze(-1)
        return reward, *continuation(episodes, self.returns.bootstrap)

    def _mix(self, mixer: nn.Module, values: Tensor, packing: Packing) -> Tensor:
        """From the agents' packed values to the teams', padded."""
        mixers, mixed = team_copies(mixer), []
        for net, slots in zip(mixers, members(packing.episodes, len(mixers)), strict=True):
            own = values.where(packing[keys.ALIVE] & slots, 0)
            state = [packing[keys.STATE]] if net.needs_state else []
            mixed.append(self.on_steps(net, own, *state))
        return packing.pad(torch.cat(mixed, -1))


class IndependentQLoss(EpisodeQLoss):
    """Independent Q-learning: the squared TD(λ) error of each living agent's own value.

    It is `EpisodeQLoss` with no mixer, and with each agent's own reward in place of the team's.
    """

    def __init__(self, policy: Policy, train: Train, q: Q) -> None:
        super().__init__(policy, nn.Identity(), train, q)

    def counted(self, episodes: TensorDictBase) -> Tensor:
        """`[B, T + 1, N]`, True where a living agent took a real step."""
        return acting_mask(episodes).squeeze(-1)

    def steps(self, episodes: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        reward, has_value, _ = own_steps(episodes, self.returns.task_weight, self.returns.bootstrap)
        return reward.squeeze(-1), has_value.squeeze(-1), self.counted(episodes)[:, 1:]

    def _mix(self, mixer: nn.Module, values: Tensor, packing: Packing) -> Tensor:
        observes = packing.pack(observing(packing.episodes))
        return packing.pad(values.where(observes, 0).squeeze(-1))
