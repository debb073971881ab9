"""GIN's validator: the consensus of the reports, and the zero-sum reward for agreeing with it."""

import torch
from torch import Tensor

from commrl.components.channel import to_agents
from commrl.components.part import Part
from commrl.components.scoring import Rule, bernoulli_score, gaussian_score
from commrl.core import keys

# A Gaussian report's mean, and the logarithm of its precision, each span ±2.
GAUSSIAN_SPAN = 4.0


def gaussian(offset: Tensor) -> tuple[Tensor, Tensor]:
    """Read a report's offset z - ½ as means, then precisions. Zero is the prior N(0, 1)."""
    mean, log_precision = (GAUSSIAN_SPAN * offset.clamp(-0.5, 0.5)).chunk(2, -1)
    return mean, log_precision.exp()


def pooled_gaussian(offset: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
    """The precision-weighted mean and the mean precision of the living; axis -2 is kept as 1."""
    mean, precision = gaussian(offset)
    total = (precision * alive).sum(-2, keepdim=True).clamp(min=1e-6)
    living = alive.sum(-2, keepdim=True).clamp(min=1)
    return (mean * precision * alive).sum(-2, keepdim=True) / total, total / living


def synchrony(
    report: Tensor, sent: Tensor, alive: Tensor, rule: Rule = "log", continuous: bool = False
) -> Tensor:
    """u_i = s_i - mean s, where s_i scores z_i against the consensus: its bits, or its mean.

    report [*B, N, D], sent and alive [*B, N, 1] bool -> [*B, N, 1], zero for the dead.
    The paper's Eq. 10 scores the consensus itself, which would make every u_i zero.
    """
    living = alive.sum(-2, keepdim=True).clamp(min=1)
    offset = (report - 0.5) * (sent & alive)
    if continuous:
        score = gaussian_score(rule, *gaussian(offset), pooled_gaussian(offset, alive)[0])
    else:
        agreement = torch.where(offset.sum(-2, keepdim=True) >= 0, offset, -offset)
        score = bernoulli_score(rule, 0.5 + agreement)
    score = score.mean(-1, keepdim=True) * alive
    return (score - score.sum(-2, keepdim=True) / living) * alive


class Consensus(Part):
    """Write d = p - ½, where p is the mean report of the living and a missing one counts as ½.

    The inbox is `gain · n · d` for n living agents, or p itself if not `centred`.
    """

    def __init__(self, gain: float = 4.0, centred: bool = True) -> None:
        reads = [keys.received(keys.MESSAGE), keys.DELIVERED, keys.ALIVE]
        super().__init__(reads, [keys.CONSENSUS, keys.INBOX])
        self.gain, self.centred = gain, centred

    def compute(self, received: Tensor, delivered: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        total = self.total_offset(received, delivered, alive)
        consensus = total / alive.sum(-2, keepdim=True).clamp(min=1)
        inbox = self.gain * total if self.centred else consensus + 0.5
        return to_agents(consensus, alive.shape[-2]), to_agents(inbox, alive.shape[-2])

    def total_offset(self, received: Tensor, delivered: Tensor, alive: Tensor) -> Tensor:
        """n · d: the sum of the reports' offsets from ½, `[*B, R, D]`."""
        return received.sum(-2).sub(delivered.sum(-1, keepdim=True), alpha=0.5)


class GaussianConsensus(Consensus):
    """The consensus of Gaussian reports, itself as a report. A confident one counts for more."""

    def total_offset(self, received: Tensor, delivered: Tensor, alive: Tensor) -> Tensor:
        each = received.sub(delivered.unsqueeze(-1).float(), alpha=0.5)
        mean, precision = pooled_gaussian(each, alive.unsqueeze(-3))
        pooled = torch.cat([mean, precision.log()], -1).squeeze(-2) / GAUSSIAN_SPAN
        return pooled * alive.sum(-2, keepdim=True)


class Synchrony(Part):
    """Write synchrony, and `weight` times it as a bonus. A training signal, with no gradient.

    It is computed centrally from what was sent, so it sums to zero whatever a channel loses.
    """

    def __init__(self, weight: float, rule: Rule = "log", continuous: bool = False) -> None:
        super().__init__([keys.MESSAGE, keys.SENT, keys.ALIVE], [keys.SYNCHRONY, keys.BONUS])
        self.weight, self.rule, self.continuous = weight, rule, continuous

    def compute(self, report: Tensor, sent: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        paid = synchrony(report.detach(), sent.bool(), alive, self.rule, self.continuous)
        return paid, self.weight * paid
