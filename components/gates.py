"""Who speaks. Each gate writes `sent` `[*B, N, 1]`, True to send; the channel silences the dead."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from commrl.components.encoders import Projection
from commrl.components.part import Chain, Part
from commrl.core import keys
from commrl.core.keys import Key

LOGIT = (keys.AGENTS, "gate_logit")
OPENED = (keys.AGENTS, "gate_opened")
ALLOWED_RATE = (keys.AGENTS, "allowed_rate")

# The noise that breaks a rate gate's ties, as a share of the scores' standard deviation.
DITHER = 0.05


class OpenGate(Part):
    """Always send: write `sent` `[*B, N, 1]` as all True."""

    def __init__(self) -> None:
        super().__init__([keys.ALIVE], [keys.SENT])

    def compute(self, alive: Tensor) -> Tensor:
        return torch.ones_like(alive)


class Spoke(Part):
    """Write `spoke` `[*B, N, 1]`: 1 where the agent sent to anyone, and otherwise 0.

    `Parts.policy` adds it after the exchange if a part carries that key into the next step.
    """

    def __init__(self) -> None:
        super().__init__([keys.SENT, keys.ALIVE], [keys.SPOKE])

    def compute(self, sent: Tensor, alive: Tensor) -> Tensor:
        opened = sent.detach().float()
        return opened.amax(-2) if sent.ndim > alive.ndim else opened


class Allowance(Part):
    """The send rate at which the living agents together send `messages` a step, on average."""

    adapts_to_steps = counts_all_teams = True
    living: Tensor

    def __init__(self, messages: float, agents: int) -> None:
        super().__init__([keys.ALIVE], [ALLOWED_RATE])
        self.messages = messages
        self.register_buffer("living", torch.tensor(float(agents)))

    def compute(self, alive: Tensor) -> Tensor:
        return (self.messages / self.living).expand(alive.shape)

    def adapt(self, alive: Tensor) -> None:
        self.living.copy_(alive.sum() / len(alive))


class Rated(Part):
    """Base of the parts that aim at a send `rate`. With None they read it from an `Allowance`."""

    def __init__(self, reads: Key, writes: Key, rate: float | None) -> None:
        super().__init__([reads, ALLOWED_RATE] if rate is None else [reads], [writes])
        self.rate = rate

    @property
    def cutoff(self) -> float:
        """The gate's threshold, in its own units. The higher it is, the less the gate opens."""
        return 0.0

    def set_cutoff(self, cutoff: float) -> None:
        """Do nothing: a gate without a threshold is governed by its rate alone."""

    def rate_now(self, allowed: tuple[Tensor, ...]) -> float | Tensor:
        return allowed[0] if self.rate is None else self.rate

    def mean_rate(self, allowed: tuple[Tensor, ...]) -> float:
        return min(1.0, allowed[0].mean().item()) if self.rate is None else self.rate


class RandomGate(Rated):
    """Write `sent` `[*B, N, 1]`, True with probability `rate`: the control for any other gate.

    With a `rate` of None, it follows the run's `gate.bits`.
    """

    def __init__(self, rate: float | None) -> None:
        super().__init__(keys.ALIVE, keys.SENT, rate)

    def compute(self, alive: Tensor, *allowed: Tensor) -> Tensor:
        return torch.rand(alive.shape, device=alive.device) < self.rate_now(allowed)


class ThresholdGate(Part):
    """Write `sent`, True where `importance` ≥ `threshold`. Both keys are `[*B, N, 1]`.

    This is the IMMAC paper's gate, whose threshold is δ.
    """

    def __init__(self, threshold: float) -> None:
        super().__init__([keys.IMPORTANCE], [keys.SENT])
        self.threshold = threshold

    def compute(self, importance: Tensor) -> Tensor:
        return importance >= self.threshold


class RateGate(Rated):
    """Write `sent`, True on the share `rate` of steps with the highest `importance`.

    Both keys are `[*B, N, 1]`. `adapt` sets the threshold to a quantile of recent importance.
    Until then, the gate opens at random. Discrete observations give many equal scores, so a little
    noise breaks the ties. With a `rate` of None, it follows the run's `gate.bits`.
    """

    threshold: Tensor
    dither: Tensor

    def __init__(self, rate: float | None) -> None:
        super().__init__(keys.IMPORTANCE, keys.SENT, rate)
        self.register_buffer("threshold", torch.tensor(0.0))
        self.register_buffer("dither", torch.tensor(0.0))

    @property
    def cutoff(self) -> float:
        return self.threshold.item()

    def set_cutoff(self, cutoff: float) -> None:
        self.threshold.fill_(cutoff)

    def compute(self, importance: Tensor, *allowed: Tensor) -> Tensor:
        uniform = torch.rand_like(importance)
        chance = uniform < self.rate_now(allowed)
        if self.rate in (0, 1):
            return chance
        important, ready = importance + self.dither * uniform >= self.threshold, self.dither > 0
        return important.where(ready, chance)

    def adapt(self, importance: Tensor, *allowed: Tensor) -> None:
        scores = importance.flatten().float()
        deviation, mean = torch.std_mean(scores, correction=0)
        self.dither.copy_(DITHER * deviation + 1e-3 * mean.abs() + 1e-20)
        rank = min(int((1 - self.mean_rate(allowed)) * len(scores)) + 1, len(scores))
        self.threshold.copy_((scores + self.dither * torch.rand_like(scores)).kthvalue(rank).values)


class RateShift(Rated):
    """Shift a learned gate's logit so that it opens at `rate`: it learns when, not how often."""

    shift: Tensor

    def __init__(self, rate: float | None) -> None:
        super().__init__(LOGIT, LOGIT, rate)
        self.register_buffer("shift", torch.tensor(0.0))

    @property
    def cutoff(self) -> float:
        return -self.shift.item()

    def set_cutoff(self, cutoff: float) -> None:
        self.shift.fill_(-cutoff)

    def compute(self, logit: Tensor, *allowed: Tensor) -> Tensor:
        return logit + self.shift

    def adapt(self, logit: Tensor, *allowed: Tensor) -> None:
        rate, low, high = self.mean_rate(allowed), -logit.max() - 30, -logit.min() + 30
        for _ in range(24):
            middle = (low + high) / 2
            too_many = (logit + middle).sigmoid().mean() > rate
            low, high = low.where(too_many, middle), middle.where(too_many, high)
        self.shift.copy_((low + high) / 2)


class BernoulliDraw(Part):
    """Open with probability σ(logit), in evaluation too."""

    replayed = True

    def __init__(self, writes: Key) -> None:
        super().__init__([LOGIT], [writes])

    def compute(self, logit: Tensor) -> Tensor:
        return torch.rand_like(logit) < logit.sigmoid()


class BernoulliLikelihood(Part):
    """The draw's log-probability and `weight` times the gate's entropy, for a policy gradient."""

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__([LOGIT, keys.SENT], [keys.LOG_PROB, keys.ENTROPY])
        self.weight = weight

    def compute(self, logit: Tensor, sent: Tensor) -> tuple[Tensor, Tensor]:
        log_open = logsigmoid(logit)
        log_closed = log_open - logit
        entropy = -log_closed - logit * logit.sigmoid()
        return log_open.where(sent, log_closed), self.weight * entropy


class StraightThrough(Part):
    """The draw as 0 or 1, with the gradient of its probability."""

    replayed = False

    def __init__(self) -> None:
        super().__init__([LOGIT, OPENED], [keys.SENT])

    def compute(self, logit: Tensor, opened: Tensor) -> Tensor:
        chance = logit.sigmoid()
        return opened + (chance - chance.detach())


class LearnedGate(Chain):
    """Write `sent` `[*B, N, 1]`, True with probability σ(a learned linear map of `reads`).

    It draws in evaluation too.

    Args:
        width: The size of `reads`, which is `[*B, N, width]`.
        agents: The number of agents if each has its own weights, or None if they share them.
        reads: The key that it decides from.
        straight_through: If true, `sent` is 0 or 1 with its probability's gradient, so the gate
            learns from its receivers' losses, as it must under a Q-learner. Otherwise it writes a
            `log_prob` and an `entropy` for a policy gradient.
        target: Holds the send rate at a target.
        entropy: Multiplies the gate's entropy.
    """

    def __init__(
        self,
        width: int,
        agents: int | None = None,
        *,
        reads: Key = keys.HIDDEN,
        straight_through: bool = False,
        target: RateShift | None = None,
        entropy: float = 1.0,
    ) -> None:
        logit = [Projection(reads, LOGIT, width, 1, agents), *([target] if target else [])]
        if straight_through:
            super().__init__(*logit, BernoulliDraw(OPENED), StraightThrough())
        else:
            super().__init__(*logit, BernoulliDraw(keys.SENT), BernoulliLikelihood(entropy))
