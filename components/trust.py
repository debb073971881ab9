"""How far each receiver believes each sender: `trust` [*B, R, N], from 0 to 1.

A receiver keeps running means that outlive episodes, so senders need stable identities. It takes
itself as the example of an honest sender, and allows for how it differed from each teammate while
all were healthy.
"""

import math
from typing import Any

import torch
from torch import Tensor

from commrl.components.packets import ARRIVED, OWN, OWN_OPEN, is_own
from commrl.components.part import Chain, Part
from commrl.components.scoring import Rule, bernoulli_score
from commrl.core import keys
from commrl.core.keys import Key

EVIDENCE = ("channel", "evidence")  # [*B, R, N, features]
SCORED = ("channel", "scored")  # [*B, R, N], True where there is evidence
RECORD = (keys.AGENTS, "evidence_record")
DISTANCE = ("channel", "distance")  # [*B, R, N × N, 1]
COMPARED = ("channel", "compared")
DISTANCE_RECORD = (keys.AGENTS, "distance_record")

FREQUENCIES, BANDWIDTH = 32, 1.5
# Trust reaches zero at (1 + RAMP) times the tolerance. The ramp is steep because a liar that is
# half trusted could make up for it by lying twice as hard.
RAMP = 0.25
# Two senders begin to share a vote when they are this much closer than the receiver is to anyone.
ALIKE_BELOW = 0.25
# A link's tolerance is at least this many times the most that it strayed in healthy teams.
MARGIN = 1.3


class FullTrust(Part):
    """Where trust starts in each exchange."""

    def __init__(self) -> None:
        super().__init__([keys.DELIVERED], [keys.TRUST])

    def compute(self, delivered: Tensor) -> Tensor:
        return torch.ones_like(delivered, dtype=torch.float)


class RunningMean(Part):
    """Add `value` [*B, R, count, width] to `record` where it was `seen`. See `recalled`."""

    replayed = lasting = True

    def __init__(self, value: Key, seen: Key, record: Key, size: int, rate: float) -> None:
        super().__init__([value, seen, record], [record], {record: size})
        self.rate = rate

    def compute(self, value: Tensor, seen: Tensor, record: Tensor) -> Tensor:
        new = torch.cat([value.detach(), torch.ones_like(value[..., :1])], -1)
        return record.view_as(new).lerp(new, self.rate * seen.unsqueeze(-1)).flatten(-2)


def recalled(record: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Running means [*B, R, count, width], and how full each one's window is, from 0 to 1."""
    sums = record.unflatten(-1, (count, -1))
    return sums[..., :-1] / sums[..., -1:].clamp(min=1e-12), sums[..., -1]


class LeaveOneOut(Part):
    """Base of the parts that set each message against the consensus of the others that arrived."""

    features: int

    def __init__(self, columns: slice) -> None:
        super().__init__([ARRIVED, keys.DELIVERED, keys.TRUST, OWN, OWN_OPEN], [EVIDENCE, SCORED])
        self.columns = columns

    def compute(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        arrived, delivered, trust, *_ = inputs
        message, weight = arrived[..., self.columns], (trust * delivered).unsqueeze(-1)
        others, weighed = weight.sum(-2, keepdim=True) - weight, weight * message
        consensus = (weighed.sum(-2, keepdim=True) - weighed) / others.clamp(min=1e-3)
        return self.evidence(message, consensus), delivered & (others.squeeze(-1) > 1e-3)

    def evidence(self, message: Tensor, consensus: Tensor) -> Tensor:
        raise NotImplementedError

    def aligned(self, mean: Tensor) -> Tensor:
        """Mean evidence [*B, R, N, features], without what a moved consensus does to all of it."""
        return mean

    def strangeness(self, mean: Tensor, own: Tensor) -> Tensor:
        """From mean evidence [*B, R, N, features] and the receiver's own, to [*B, R, N]."""
        raise NotImplementedError


class RuleScore(LeaveOneOut):
    """The score that a GIN report loses against the others' bits, beyond what one's own loses.

    One number is easy to game: a liar earns credit by agreeing where it does not matter.
    """

    features = 1

    def __init__(self, columns: slice, rule: Rule) -> None:
        super().__init__(columns)
        self.rule = rule

    def evidence(self, message: Tensor, consensus: Tensor) -> Tensor:
        chance = message.where(consensus >= 0.5, 1 - message)
        best = bernoulli_score(self.rule, message.new_ones(()))
        return best - bernoulli_score(self.rule, chance).mean(-1, keepdim=True)

    def strangeness(self, mean: Tensor, own: Tensor) -> Tensor:
        return (mean / own.clamp(min=1e-6) - 1).clamp(min=0).squeeze(-1)


class KernelScore(LeaveOneOut):
    """How unlike one's own a sender's messages, and their gaps from the others', are distributed.

    This is the divergence of the Gaussian kernel score, from random Fourier features. It grows
    with any kind of difference, so agreeing well cannot pay for lying, and no majority is needed.
    """

    features = 2 * FREQUENCIES
    frequencies: Tensor
    scale: Tensor

    def __init__(self, columns: slice, width: int) -> None:
        super().__init__(columns)
        spread = BANDWIDTH / math.sqrt(2 * width)
        self.register_buffer("frequencies", spread * torch.randn(2 * width, FREQUENCIES))
        self.register_buffer("scale", torch.ones(width))

    def adapt(self, *inputs: Tensor) -> None:
        *_, own, own_open = inputs
        if len(sent := own[own_open.squeeze(-1) > 0, self.columns]) > 1:
            deviation = sent.std(0)
            self.scale.copy_(deviation.clamp(min=0.1 * deviation.mean() + 1e-6))

    def evidence(self, message: Tensor, consensus: Tensor) -> Tensor:
        both = torch.cat([message / self.scale, (message - consensus) / self.scale], -1)
        phase = both @ self.frequencies
        return torch.cat([phase.cos(), phase.sin()], -1)

    def aligned(self, mean: Tensor) -> Tensor:
        # One wild sender moves everyone's consensus, which turns all their features by the same
        # angles. Measuring angles from the receiver's own leaves honest agents' gaps as they were.
        (cos, sin), (own_cos, own_sin) = mean.chunk(2, -1), _own(mean).chunk(2, -1)
        size = (own_cos.square() + own_sin.square() + 1e-12).sqrt()
        turned = [cos * own_cos + sin * own_sin, sin * own_cos - cos * own_sin]
        return torch.cat([x / size for x in turned], -1)

    def strangeness(self, mean: Tensor, own: Tensor) -> Tensor:
        return ((mean - own).square().sum(-1) / FREQUENCIES + 1e-12).sqrt()


class Verdict(Part):
    """Base of the parts that turn a record into trust.

    Their buffers, [R, N, ...], hold what is usual in a healthy team: zeros, for alike agents.
    """

    replayed = True

    def __init__(self, record: Key) -> None:
        super().__init__([keys.TRUST, record], [keys.TRUST])
        self.record, self.lenient = record, False

    def compute(self, trust: Tensor, record: Tensor) -> Tensor:
        return trust if self.lenient else trust * self.credit(record, trust)

    def credit(self, record: Tensor, trust: Tensor) -> Tensor:
        """The share of its trust that each sender keeps, [*B, R, N]."""
        raise NotImplementedError

    def fit(self, records: Tensor) -> None:
        """Learn what is usual from the records [teams, N, size] of healthy teams."""
        raise NotImplementedError

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Checkpoints of format 1 lack these buffers. Zeros mean that all agents are alike.
        for name, usual in self.named_buffers():
            state.setdefault(prefix + name, torch.zeros_like(usual))
        super()._load_from_state_dict(state, prefix, *rest)


class Judge(Verdict):
    """Trust falls from 1 to 0 as a sender's strangeness passes the `tolerance`."""

    gap: Tensor  # a sender's usual evidence, less the receiver's own
    spread: Tensor  # how far from that it may usually be

    def __init__(self, agents: int, scorer: LeaveOneOut, tolerance: float) -> None:
        super().__init__(RECORD)
        self._aligned, self._strangeness = scorer.aligned, scorer.strangeness
        self.tolerance = tolerance
        self.register_buffer("gap", torch.zeros(agents, agents, scorer.features))
        self.register_buffer("spread", torch.zeros(agents, agents))

    def credit(self, record: Tensor, trust: Tensor) -> Tensor:
        return (1 - (self._discounted(record) - 1) / RAMP).clamp(0, 1)

    def suspicion(self, mean: Tensor) -> Tensor:
        """Strangeness in tolerances, from mean evidence [*B, R, N, features]."""
        mean = self._aligned(mean)
        strangeness = self._strangeness(mean - self.gap, _own(mean))
        return strangeness / self.spread.clamp(min=self.tolerance)

    def fit(self, records: Tensor) -> None:
        self.gap.zero_(), self.spread.zero_()
        if self._discounted(records).max() > 1:
            mean, filled = recalled(records, len(self.gap))
            mean, weight = self._aligned(mean), _shared_window(filled).unsqueeze(-1)
            self.gap.copy_(((mean - _own(mean)) * weight).sum(0) / weight.sum(0).clamp(min=1e-12))
            self.spread.copy_(MARGIN * self.tolerance * self._discounted(records).amax(0))

    def _discounted(self, record: Tensor) -> Tensor:
        mean, filled = recalled(record, self.gap.shape[1])
        # A mean's noise falls as 1 / √n, so this evens out false alarms on short and long records.
        return self.suspicion(mean) * _shared_window(filled).sqrt()


def _own(mean: Tensor) -> Tensor:
    return (mean * is_own(mean[..., 0]).unsqueeze(-1)).sum(-2, keepdim=True)


def _shared_window(filled: Tensor) -> Tensor:
    return filled.minimum((filled * is_own(filled)).sum(-1, keepdim=True))


class Reliability(Chain):
    """Lower the trust in senders whose record under `scorer` is unlike the receiver's own."""

    def __init__(self, agents: int, scorer: LeaveOneOut, rate: float, tolerance: float) -> None:
        remember = RunningMean(EVIDENCE, SCORED, RECORD, agents * (scorer.features + 1), rate)
        super().__init__(scorer, remember, Judge(agents, scorer, tolerance))


class Distances(Part):
    """The squared distance between each two messages that arrived."""

    def __init__(self, columns: slice) -> None:
        super().__init__([ARRIVED, keys.DELIVERED], [DISTANCE, COMPARED])
        self.columns = columns

    def compute(self, arrived: Tensor, delivered: Tensor) -> tuple[Tensor, Tensor]:
        message = arrived[..., self.columns]
        norm = message.square().sum(-1, keepdim=True)
        distance = (norm + norm.mT - 2 * message @ message.mT).clamp(min=0)
        both = delivered.unsqueeze(-1) & delivered.unsqueeze(-2)
        return distance.flatten(-2).unsqueeze(-1), both.flatten(-2)


class ShareVotes(Verdict):
    """k senders who always say the same get 1 / k of the trust each, unless they usually do."""

    twins: Tensor  # how many others usually say what a sender does

    def __init__(self, agents: int) -> None:
        super().__init__(DISTANCE_RECORD)
        self.register_buffer("twins", torch.zeros(agents, agents))

    def credit(self, record: Tensor, trust: Tensor) -> Tensor:
        return ((1 + self.twins) / (1 + self._copies(record, trust))).clamp(max=1)

    def fit(self, records: Tensor) -> None:
        self.twins.copy_(self._copies(records, self.twins.expand(len(records), -1, -1)).amax(0))

    def _copies(self, record: Tensor, trust: Tensor) -> Tensor:
        agents = trust.shape[-1]
        distance, filled = (x.view(*trust.shape, agents) for x in recalled(record, agents**2))
        known = (filled > 0) & ~is_own(distance)
        to_own = distance.where(known & is_own(trust).unsqueeze(-1), math.inf)
        nearest = to_own.flatten(-2).amin(-1)[..., None, None]
        alike = (1 - distance / (ALIKE_BELOW * nearest).clamp(min=1e-12)).clamp(min=0)
        return alike.where(known & (nearest < math.inf), 0).sum(-1).where(~is_own(trust), 0)


class AlikeDiscount(Chain):
    """Against a lying majority: senders whose messages are suspiciously alike share one vote."""

    def __init__(self, agents: int, columns: slice, rate: float) -> None:
        remember = RunningMean(DISTANCE, COMPARED, DISTANCE_RECORD, 2 * agents**2, rate)
        super().__init__(ShareVotes(agents), Distances(columns), remember)
