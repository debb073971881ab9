"""GIN's validator: the consensus of the reports, which every agent hears."""

import torch
from torch import Tensor

from commrl.components.channel import to_agents
from commrl.components.part import Part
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


class Consensus(Part):
    """Write `consensus` d = p - ½ and an `inbox`, both `[*B, N, D]`, from the received reports.

    p is the mean report of the n living agents, and a missing one counts as ½. The inbox is
    `gain · n · d`, or p itself if not `centred`.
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
