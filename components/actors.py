"""From action values or logits to an action. TorchRL's exploration type turns chance on or off."""

import torch
from torch import Tensor
from torchrl.envs.utils import ExplorationType, exploration_type

from commrl.components.part import Part
from commrl.core import keys


def _exploring() -> bool:
    return exploration_type() in (ExplorationType.RANDOM, None)


class EpsilonGreedy(Part):
    """The best action or, with chance ε, any legal one. ε falls over a `share` of the schedule."""

    replayed = True

    def __init__(self, start: float = 1.0, end: float = 0.05, share: float = 0.2) -> None:
        super().__init__([keys.ACTION_VALUE, keys.ACTION_MASK], [keys.ACTION])
        self.start, self.end, self.share = start, end, share
        self.epsilon = start

    def set_progress(self, progress: float) -> None:
        fallen = 1.0 if progress >= self.share else progress / self.share
        self.epsilon = self.start + fallen * (self.end - self.start)

    def compute(self, action_value: Tensor, legal: Tensor) -> Tensor:
        if _exploring():
            explores = torch.rand_like(action_value[..., :1]) < self.epsilon
            action_value = (torch.rand_like(action_value) + legal).where(explores, action_value)
        return action_value.argmax(-1)


class CategoricalActor(Part):
    """Sample from softmax(logits), or take the mode when not exploring."""

    replayed = True

    def __init__(self) -> None:
        super().__init__([keys.LOGITS], [keys.ACTION])

    def compute(self, logits: Tensor) -> Tensor:
        if _exploring():
            gumbel = -(-torch.rand_like(logits).clamp_(min=1e-20).log_()).log_()
            logits = logits + gumbel
        return logits.argmax(-1)


class ActionLikelihood(Part):
    """The action's log-probability and the distribution's entropy.

    With `barrier`, the legal actions' mean log-probability stands in for the entropy. Its gradient
    does not vanish as the policy grows sure, so no action is ever given up for good.
    """

    per_agent = True

    def __init__(self, barrier: bool = False) -> None:
        reads = [keys.LOGITS, keys.ACTION, *[keys.ACTION_MASK] * barrier]
        super().__init__(reads, [keys.LOG_PROB, keys.ENTROPY])

    def compute(
        self, logits: Tensor, action: Tensor, legal: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        log_probs = logits.log_softmax(-1)
        weights = -log_probs.exp() if legal is None else legal / legal.sum(-1, True).clamp(min=1)
        return log_probs.gather(-1, action.unsqueeze(-1)), (weights * log_probs).sum(-1, True)
