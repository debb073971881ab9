"""From a head's outputs to an action. TorchRL's exploration type turns chance on or off."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchrl.envs.utils import ExplorationType, exploration_type

from commrl.components.part import Part
from commrl.core import choices, keys
from commrl.core.compact import Observation, dense

SCALES = (0.02, 2.0)  # past these, exploration is either absent or all clipped


def _exploring() -> bool:
    return exploration_type() in (ExplorationType.RANDOM, None)


class EpsilonGreedy(Part):
    """The best action or, with chance ε, any legal one. ε falls over a `share` of the schedule."""

    replayed = True
    epsilon: Tensor  # so that a compiled step sees it change

    def __init__(
        self, start: float = 1.0, end: float = 0.05, share: float = 0.2, parts: int | None = None
    ) -> None:
        super().__init__([keys.ACTION_VALUE, keys.ACTION_MASK], [keys.ACTION])
        self.start, self.end, self.share, self.parts = start, end, share, parts
        self.register_buffer("epsilon", torch.tensor(float(start)), persistent=False)

    def set_progress(self, progress: float) -> None:
        fallen = 1.0 if progress >= self.share else progress / self.share
        self.epsilon.fill_(self.start + fallen * (self.end - self.start))

    def compute(self, action_value: Tensor, legal: Tensor) -> Tensor:
        if _exploring():
            explores = torch.rand_like(action_value[..., :1]) < self.epsilon
            action_value = (torch.rand_like(action_value) + legal).where(explores, action_value)
        return choices.best(action_value, self.parts)


class CategoricalActor(Part):
    """Sample from softmax(logits), or take the mode when not exploring."""

    replayed = True

    def __init__(self, parts: int | None = None) -> None:
        super().__init__([keys.LOGITS], [keys.ACTION])
        self.parts = parts

    def compute(self, logits: Tensor) -> Tensor:
        if _exploring():
            gumbel = -(-torch.rand_like(logits).clamp_(min=1e-20).log_()).log_()
            logits = logits + gumbel
        return choices.best(logits, self.parts)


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
        log_probs = choices.log_softmax(logits, choices.parts_of(action, logits))
        weights = -log_probs.exp() if legal is None else legal / legal.sum(-1, True).clamp(min=1)
        return choices.taken(log_probs, action), (weights * log_probs).sum(-1, True)


class ActionScale(Part):
    """A learned standard deviation for each of a continuous action's values."""

    def __init__(self, actions: int, start: float, agents: int | None = None) -> None:
        super().__init__([keys.ACTION_MEAN], [keys.ACTION_SCALE])
        self.agents, self.per_agent = agents, agents is None
        shape = (actions,) if agents is None else (agents, actions)
        self.log_scale = nn.Parameter(torch.full(shape, math.log(start)))

    def compute(self, mean: Tensor) -> Tensor:
        return self.log_scale.exp().clamp(*SCALES).expand_as(mean)


class GaussianActor(Part):
    """Sample round the mean, or take it when not exploring. The task clips to [-1, 1]."""

    replayed = True

    def __init__(self) -> None:
        super().__init__([keys.ACTION_MEAN, keys.ACTION_SCALE], [keys.ACTION])

    def compute(self, mean: Tensor, scale: Tensor) -> Tensor:
        return (mean.addcmul(scale, torch.randn_like(mean)) if _exploring() else mean).detach()


class GaussianActionLikelihood(Part):
    """The log-density and the entropy, over the values that the mask says an agent has."""

    per_agent = True

    def __init__(self) -> None:
        reads = [keys.ACTION_MEAN, keys.ACTION_SCALE, keys.ACTION, keys.ACTION_MASK]
        super().__init__(reads, [keys.LOG_PROB, keys.ENTROPY])

    def compute(
        self, mean: Tensor, scale: Tensor, action: Tensor, used: Tensor
    ) -> tuple[Tensor, Tensor]:
        spread = (scale * math.sqrt(2 * math.pi)).log()
        density = -0.5 * ((action - mean) / scale).square() - spread
        return (density * used).sum(-1, True), ((spread + 0.5) * used).sum(-1, True)


class RandomActor(Part):
    """Any legal action, or any in [-1, 1], with equal chances and in evaluation too."""

    replayed = True

    def __init__(self, continuous: bool, parts: int | None = None) -> None:
        super().__init__([keys.ACTION_MASK], [keys.ACTION])
        self.continuous, self.parts = continuous, parts

    def compute(self, legal: Tensor) -> Tensor:
        luck = torch.rand_like(legal, dtype=torch.float)
        return 2 * luck - 1 if self.continuous else choices.best(luck + legal, self.parts)


class Scripted(Part):
    """A function in place of a network: from observations [*B, N, size] to actions."""

    replayed = True

    def __init__(self, function: Callable[[Tensor], Tensor], size: int) -> None:
        super().__init__([keys.OBSERVATION], [keys.ACTION])
        self.function, self.size = function, size

    def compute(self, observation: Observation) -> Tensor:
        return self.function(dense(observation, self.size))
