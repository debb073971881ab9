"""How far each receiver believes each sender: `trust` [*B, R, N], from 0 to 1.

A receiver keeps running means that outlive episodes, so senders need stable identities. It takes
itself as the example of an honest sender.
"""

import math

import torch
from torch import Tensor

from commrl.components.packets import ARRIVED, is_own
from commrl.components.part import Chain, Part
from commrl.components.scoring import Rule, bernoulli_score
from commrl.core import keys
from commrl.core.keys import Key

PENALTY = ("channel", "penalty")  # [*B, R, N]
SCORED = ("channel", "scored")  # [*B, R, N], True where there is a penalty
RECORD = (keys.AGENTS, "penalty_record")
DISTANCE = ("channel", "distance")  # [*B, R, N × N]
COMPARED = ("channel", "compared")
DISTANCE_RECORD = (keys.AGENTS, "distance_record")

# Two senders begin to share a vote when they are this much closer than the receiver is to anyone.
ALIKE_BELOW = 0.25


class FullTrust(Part):
    """Where trust starts in each exchange."""

    def __init__(self) -> None:
        super().__init__([keys.DELIVERED], [keys.TRUST])

    def compute(self, delivered: Tensor) -> Tensor:
        return torch.ones_like(delivered, dtype=torch.float)


class RunningMean(Part):
    """Add `value` [*B, R, width] to `record` where it was `seen`. `recalled` reads it back."""

    replayed = lasting = True

    def __init__(self, value: Key, seen: Key, record: Key, width: int, rate: float) -> None:
        super().__init__([value, seen, record], [record], {record: 2 * width})
        self.rate = rate

    def compute(self, value: Tensor, seen: Tensor, record: Tensor) -> Tensor:
        new = torch.cat([value.detach(), torch.ones_like(value)], -1)
        return record + self.rate * torch.cat([seen, seen], -1) * (new - record)


def recalled(record: Tensor) -> tuple[Tensor, Tensor]:
    """A running mean, and how full its window is, from 0 to 1."""
    total, filled = record.chunk(2, -1)
    return total / filled.clamp(min=1e-12), filled


class LeaveOneOut(Part):
    """Each message's penalty against the trusted consensus of the others that arrived.

    Under a `rule` it is the score lost against that consensus's bits. With None it is the squared
    distance, which is the log score of a Gaussian and suits any message.
    """

    def __init__(self, columns: slice, rule: Rule | None) -> None:
        super().__init__([ARRIVED, keys.DELIVERED, keys.TRUST], [PENALTY, SCORED])
        self.columns, self.rule = columns, rule

    def compute(self, arrived: Tensor, delivered: Tensor, trust: Tensor) -> tuple[Tensor, Tensor]:
        message, weight = arrived[..., self.columns], (trust * delivered).unsqueeze(-1)
        others, weighed = weight.sum(-2, keepdim=True) - weight, weight * message
        consensus = (weighed.sum(-2, keepdim=True) - weighed) / others.clamp(min=1e-3)
        if self.rule is None:
            penalty = (message - consensus).square()
        else:
            chance = message.where(consensus >= 0.5, 1 - message)
            best = bernoulli_score(self.rule, message.new_ones(()))
            penalty = best - bernoulli_score(self.rule, chance)
        return penalty.mean(-1), delivered & (others.squeeze(-1) > 1e-3)


class Judge(Part):
    """Trust falls from 1 to 0 as a sender's penalty goes from 1 to 2 `tolerance`s off one's own."""

    replayed = True

    def __init__(self, tolerance: float) -> None:
        super().__init__([keys.TRUST, RECORD], [keys.TRUST])
        self.tolerance = tolerance

    def compute(self, trust: Tensor, record: Tensor) -> Tensor:
        penalty, filled = recalled(record)
        own, own_filled = ((x * is_own(trust)).sum(-1, keepdim=True) for x in (penalty, filled))
        # The root gives a short record the same chance of a false alarm as a long one.
        gap = excess(penalty, own) * filled.minimum(own_filled).sqrt()
        return trust * (2 - gap / self.tolerance).clamp(0, 1)


def excess(penalty: Tensor, own: Tensor) -> Tensor:
    """By what share a sender's mean penalty is above the receiver's own."""
    return (penalty - own) / own.clamp(min=1e-12)


class Reliability(Chain):
    """Lower the trust in senders who keep disagreeing with the rest."""

    def __init__(
        self, agents: int, columns: slice, rule: Rule | None, rate: float, tolerance: float
    ) -> None:
        remember = RunningMean(PENALTY, SCORED, RECORD, agents, rate)
        super().__init__(Judge(tolerance), LeaveOneOut(columns, rule), remember)


class Distances(Part):
    """The squared distance between each two messages that arrived."""

    def __init__(self, columns: slice) -> None:
        super().__init__([ARRIVED, keys.DELIVERED], [DISTANCE, COMPARED])
        self.columns = columns

    def compute(self, arrived: Tensor, delivered: Tensor) -> tuple[Tensor, Tensor]:
        message = arrived[..., self.columns]
        norm = message.square().sum(-1, keepdim=True)
        distance = (norm + norm.mT - 2 * message @ message.mT).clamp(min=0)
        return distance.flatten(-2), (delivered.unsqueeze(-1) & delivered.unsqueeze(-2)).flatten(-2)


class ShareVotes(Part):
    """k senders who always say the same get 1 / k of the trust each."""

    replayed = True

    def __init__(self) -> None:
        super().__init__([keys.TRUST, DISTANCE_RECORD], [keys.TRUST])

    def compute(self, trust: Tensor, record: Tensor) -> Tensor:
        agents = trust.shape[-1]
        distance, filled = (x.unflatten(-1, (agents, agents)) for x in recalled(record))
        known = (filled > 0) & ~is_own(distance)
        to_own = distance.where(known & is_own(trust).unsqueeze(-1), math.inf)
        nearest = to_own.flatten(-2).amin(-1)[..., None, None]
        alike = (1 - distance / (ALIKE_BELOW * nearest).clamp(min=1e-12)).clamp(min=0)
        copies = alike.where(known & (nearest < math.inf), 0).sum(-1)
        return trust / (1 + copies).where(~is_own(trust), 1)


class AlikeDiscount(Chain):
    """Against a lying majority: senders whose messages are suspiciously alike share one vote."""

    def __init__(self, agents: int, columns: slice, rate: float) -> None:
        remember = RunningMean(DISTANCE, COMPARED, DISTANCE_RECORD, agents * agents, rate)
        super().__init__(ShareVotes(), Distances(columns), remember)
