"""REINFORCE with a baseline. TorchRL's own loss cannot train an action and a gate together."""

from tensordict import TensorDictBase
from torch import Tensor, nn

from commrl.components import masked_mean
from commrl.core import choices, keys
from commrl.core.keys import Key
from commrl.pipelines.config.sections import PolicyGradient, Train
from commrl.pipelines.learning.advantage import advantages
from commrl.pipelines.learning.entropy import EntropyWeight
from commrl.pipelines.learning.episode_loss import EpisodeLoss
from commrl.pipelines.learning.returns import variance
from commrl.pipelines.policy.packing import Unrolled
from commrl.pipelines.policy.policy import Policy, acting_mask
from commrl.pipelines.policy.teams import for_each_team, merged, team_copies


class ReinforceLoss(EpisodeLoss):
    """The policy gradient of every draw that wrote a `log_prob`, over living agents' steps.

    The baseline is the policy's `value`, plus `critic(hidden, state)` if there is one.
    """

    needs: tuple[Key, ...] = (keys.LOG_PROB, keys.ENTROPY, keys.VALUE)

    def __init__(
        self, policy: Policy, train: Train, pg: PolicyGradient, critic: nn.Module | None = None
    ) -> None:
        if critic is not None:
            self.needs = (*self.needs, policy.graph.critics_memory)
        super().__init__(policy, train)
        weight = EntropyWeight(pg, continuous=policy.head == keys.ACTION_MEAN)
        self.entropy_weight = weight.to(next(policy.parameters()).device)
        self.pg = pg
        self.critic = None if critic is None else for_each_team(critic, policy.teams)

    def set_progress(self, progress: float) -> None:
        super().set_progress(progress)
        self.entropy_weight.set_progress(progress)

    def value(self, outputs: Unrolled) -> Tensor:
        """[B, T + 1, N, 1]."""
        if self.critic is None:
            return outputs[keys.VALUE]
        packed, packing = outputs.packed, outputs.packing
        inputs = packed[self.policy.graph.critics_memory], packing[keys.STATE]
        each = [self.on_steps(net, *inputs) for net in team_copies(self.critic)]
        central = merged(packing[keys.TEAM], each) if each[1:] else each[0]
        return packing.pad(packed[keys.VALUE] + central)

    def objective(
        self, episodes: TensorDictBase, log_prob: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What each step's draws should maximise, and the value's target; each [B, T, N, 1]."""
        advantage, target = advantages(episodes, value, self.returns, self.pg, self.policy.teams)
        return advantage * log_prob[:, :-1], target

    def terms(self, episodes: TensorDictBase, outputs: Unrolled) -> dict[str, Tensor]:
        value, acted = self.value(outputs), acting_mask(episodes)[:, :-1]
        objective, target = self.objective(episodes, outputs[keys.LOG_PROB], value)
        error = masked_mean((value[:, :-1] - target).square(), acted)
        unexplained = variance(value[:, :-1].detach() - target, acted)
        entropy = masked_mean(outputs[keys.ENTROPY][:, :-1], acted)
        legal = episodes[keys.ACTION_MASK]
        parts = choices.parts_of(episodes[keys.ACTION], legal)
        weight = self.entropy_weight(entropy, legal[:, :-1], parts, acted)
        return {
            "loss_policy": -masked_mean(objective, acted),
            "loss_value": self.pg.value_weight * error,
            "loss_entropy": -weight * entropy,
            "entropy": entropy.detach(),
            "explained_variance": (1 - unexplained / variance(target, acted).clamp(min=1e-8)).clamp(
                min=-1
            ),
        }
