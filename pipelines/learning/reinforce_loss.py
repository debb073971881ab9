"""REINFORCE with a baseline. TorchRL's own loss cannot train an action and a gate together."""

from tensordict import TensorDictBase
from torch import Tensor

from commrl.core import keys
from commrl.core.keys import Key
from commrl.pipelines.config.sections import PolicyGradient, Train
from commrl.pipelines.learning.advantage import advantages
from commrl.pipelines.learning.episode_loss import EpisodeLoss
from commrl.pipelines.learning.returns import masked_mean
from commrl.pipelines.policy.policy import Policy, acting_mask


class ReinforceLoss(EpisodeLoss):
    """The policy gradient of every draw that wrote a `log_prob`, over living agents' steps."""

    needs = (keys.LOG_PROB, keys.ENTROPY, keys.VALUE)

    def __init__(self, policy: Policy, train: Train, pg: PolicyGradient) -> None:
        super().__init__(policy, train)
        self.pg, self.entropy_weight = pg, pg.entropy

    def set_progress(self, progress: float) -> None:
        self.entropy_weight = self.pg.entropy * (1 - progress * (1 - self.pg.final_entropy_share))

    def terms(self, episodes: TensorDictBase, outputs: dict[Key, Tensor]) -> dict[str, Tensor]:
        advantage, target = advantages(episodes, outputs[keys.VALUE], self.returns, self.pg)
        log_prob, entropy, value = (outputs[key][:, :-1] for key in self.needs)
        acted = acting_mask(episodes)[:, :-1]
        entropy = masked_mean(entropy, acted)
        return {
            "loss_policy": -masked_mean(advantage * log_prob, acted),
            "loss_value": self.pg.value_weight * masked_mean((value - target).square(), acted),
            "loss_entropy": -self.entropy_weight * entropy,
            "entropy": entropy.detach(),
        }
