"""From a head's outputs to an action. TorchRL's exploration type turns sampling on or off."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchrl.envs.utils import ExplorationType, exploration_type

from commrl.components.part import Part
from commrl.core import choices, keys
from commrl.core.compact import Observation, dense

SCALES = (0.02, 2.0)  # a smaller deviation explores nothing, and a larger one is mostly clipped


def _exploring() -> bool:
    return exploration_type() in (ExplorationType.RANDOM, None)


class EpsilonGreedy(Part):
    """Take the best action or, with probability ε while exploring, a random legal one.

    Reads `ACTION_VALUE` and `ACTION_MASK`, both `[*B, N, A]`; the mask is True where legal.
    Writes `ACTION`, `[*B, N]`, with no gradient.

    Args:
        start: ε at the start of training.
        end: ε once it has finished falling, which it does linearly.
        share: The share of the training schedule over which it falls.
        parts: The number of choices in a multi-discrete action, which is then `[*B, N, parts]`.
    """

    replayed = True
    epsilon: Tensor  # a tensor, so that a compiled step sees it change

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
    """Sample an action from softmax(logits), or take the likeliest when not exploring.

    Reads `LOGITS`, `[*B, N, A]`. Writes `ACTION` with no gradient: `[*B, N]`, or `[*B, N, parts]`
    for a multi-discrete action of that many choices.
    """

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
    """A discrete action's log-probability and its distribution's entropy, for a policy gradient.

    Reads `LOGITS`, `[*B, N, A]`, and `ACTION`. Writes `LOG_PROB` and `ENTROPY`, `[*B, N, 1]`.

    Args:
        barrier: Also read `ACTION_MASK`, and write the legal actions' mean log-probability as
            the entropy. That gradient does not vanish as the policy becomes deterministic, so
            every action keeps being tried.
    """

    per_agent = True

    def __init__(self, barrier: bool = False) -> None:
        reads = [keys.LOGITS, keys.ACTION, *([keys.ACTION_MASK] if barrier else [])]
        super().__init__(reads, [keys.LOG_PROB, keys.ENTROPY])

    def compute(
        self, logits: Tensor, action: Tensor, legal: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        log_probs = choices.log_softmax(logits, choices.parts_of(action, logits))
        weights = -log_probs.exp() if legal is None else legal / legal.sum(-1, True).clamp(min=1)
        return choices.taken(log_probs, action), (weights * log_probs).sum(-1, True)


class ActionScale(Part):
    """A learned standard deviation for each value of a continuous action, from 0.02 to 2.

    Reads `ACTION_MEAN`, `[*B, N, A]`, for its shape alone. Writes `ACTION_SCALE`, of that shape.

    Args:
        actions: `A`.
        start: The first standard deviation.
        agents: `N` gives each agent its own; with None they share one.
    """

    def __init__(self, actions: int, start: float, agents: int | None = None) -> None:
        super().__init__([keys.ACTION_MEAN], [keys.ACTION_SCALE])
        self.agents, self.per_agent = agents, agents is None
        shape = (actions,) if agents is None else (agents, actions)
        self.log_scale = nn.Parameter(torch.full(shape, math.log(start)))

    def compute(self, mean: Tensor) -> Tensor:
        return self.log_scale.exp().clamp(*SCALES).expand_as(mean)


class GaussianActor(Part):
    """Sample a continuous action from a Gaussian, or take its mean when not exploring.

    Reads `ACTION_MEAN` and `ACTION_SCALE`, and writes `ACTION` with no gradient; all are
    `[*B, N, A]`. It does not clip: the task does that.
    """

    replayed = True

    def __init__(self) -> None:
        super().__init__([keys.ACTION_MEAN, keys.ACTION_SCALE], [keys.ACTION])

    def compute(self, mean: Tensor, scale: Tensor) -> Tensor:
        return (mean.addcmul(scale, torch.randn_like(mean)) if _exploring() else mean).detach()


class GaussianActionLikelihood(Part):
    """A continuous action's log-density and its distribution's entropy, for a policy gradient.

    Reads `ACTION_MEAN`, `ACTION_SCALE`, `ACTION` and `ACTION_MASK`, all `[*B, N, A]`. Writes
    `LOG_PROB` and `ENTROPY`, `[*B, N, 1]`, summed over the values at which the mask is True.
    """

    per_agent = True

    def __init__(self) -> None:
        reads = [keys.ACTION_MEAN, keys.ACTION_SCALE, keys.ACTION, keys.ACTION_MASK]
        super().__init__(reads, [keys.LOG_PROB, keys.ENTROPY])

    def compute(
        self, mean: Tensor, scale: Tensor, action: Tensor, used: Tensor
    ) -> tuple[Tensor, Tensor]:
        log_normaliser = (scale * math.sqrt(2 * math.pi)).log()
        density = -0.5 * ((action - mean) / scale).square() - log_normaliser
        return (density * used).sum(-1, True), ((log_normaliser + 0.5) * used).sum(-1, True)


class RandomActor(Part):
    """Choose uniformly among the legal actions, or in `[-1, 1]` if `continuous`.

    Reads `ACTION_MASK`, `[*B, N, A]`, True where legal. Writes `ACTION`: `[*B, N]`,
    `[*B, N, parts]` for a multi-discrete action, or `[*B, N, A]` for a continuous one.
    """

    replayed = True

    def __init__(self, continuous: bool, parts: int | None = None) -> None:
        super().__init__([keys.ACTION_MASK], [keys.ACTION])
        self.continuous, self.parts = continuous, parts

    def compute(self, legal: Tensor) -> Tensor:
        noise = torch.rand_like(legal, dtype=torch.float)
        return 2 * noise - 1 if self.continuous else choices.best(noise + legal, self.parts)


class Scripted(Part):
    """Act by a function of the observations, in place of a network.

    Reads `OBSERVATION` and writes `ACTION`. It runs only when acting, so nothing trains it.

    Args:
        function: Maps dense observations, `[*B, N, size]`, to actions.
        size: The number of values in an observation.
    """

    replayed = True

    def __init__(self, function: Callable[[Tensor], Tensor], size: int) -> None:
        super().__init__([keys.OBSERVATION], [keys.ACTION])
        self.function, self.size = function, size

    def compute(self, observation: Observation) -> Tensor:
        return self.function(dense(observation, self.size))
