"""MAPPO. TorchRL's own loss normalises advantages over dead agents, and knows no stored draws."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import pad

from commrl.components import masked_mean
from commrl.core import keys
from commrl.pipelines.config.sections import PolicyGradient, Train
from commrl.pipelines.learning.advantage import advantages
from commrl.pipelines.learning.reinforce_loss import ReinforceLoss
from commrl.pipelines.policy import Policy
from commrl.pipelines.policy.packing import Packing, Unrolled

ADVANTAGE = (keys.AGENTS, "advantage")
VALUE_TARGET = (keys.AGENTS, "value_target")
OLD_LOG_PROB = (keys.AGENTS, "old_log_prob")
MAX_LOG_RATIO = 20.0  # keeps the exponential finite


class MAPPOLoss(ReinforceLoss):
    """PPO's clipped objective, with one ratio per agent over its action and its other draws.

    Call it on minibatches `[B, T + 1]` of what `prepare` returns. It gives `ReinforceLoss`'s terms,
    `kl` and `clip_fraction`. `clip` is how far the ratio may move; the rest is as in that class.
    """

    def __init__(
        self,
        policy: Policy,
        train: Train,
        pg: PolicyGradient,
        clip: float,
        critic: nn.Module | None = None,
    ) -> None:
        super().__init__(policy, train, pg, critic)
        self.clip = clip
        # What the policy computed as it acted saves a pass over every collection.
        self._acted = [key for key in self.needs if key != keys.ENTROPY]
        policy.keep(*self._acted)

    @torch.no_grad()
    def prepare(self, episodes: TensorDictBase) -> TensorDictBase:
        """Add what stays fixed over the epochs. Collect `episodes` after making this loss."""
        packing = Packing(episodes)
        value = self.value(Unrolled({key: packing[key] for key in self._acted}, packing))
        estimates = advantages(episodes, value, self.returns, self.pg, self.policy.teams)
        advantage, target = (pad(x, [0, 0, 0, 0, 0, 1]) for x in estimates)
        fixed = {ADVANTAGE: advantage, VALUE_TARGET: target, OLD_LOG_PROB: episodes[keys.LOG_PROB]}
        return episodes.exclude(*self._acted).update(fixed)

    def objective(
        self, episodes: TensorDictBase, log_prob: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        ratio = (log_prob - episodes[OLD_LOG_PROB]).clamp(max=MAX_LOG_RATIO).exp()
        advantage = episodes[ADVANTAGE]
        clipped = ratio.clamp(1 - self.clip, 1 + self.clip)
        objective = torch.minimum(ratio * advantage, clipped * advantage)
        return objective[:, :-1], episodes[VALUE_TARGET][:, :-1]

    def terms(self, episodes: TensorDictBase, outputs: Unrolled) -> dict[str, Tensor]:
        packing = outputs.packing
        acted = packing[keys.ALIVE] & packing[keys.VALID].unsqueeze(-1)
        log_ratio = outputs.packed[keys.LOG_PROB].detach() - packing[OLD_LOG_PROB]
        change = log_ratio.clamp(max=MAX_LOG_RATIO).expm1()
        return super().terms(episodes, outputs) | {
            "kl": masked_mean(change - log_ratio, acted),  # from the old policy; never negative
            "clip_fraction": masked_mean((change.abs() > self.clip).float(), acted),
        }
