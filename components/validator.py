"""GIN's validator: the consensus of the reports, and the zero-sum reward for agreeing with it."""

import torch
from torch import Tensor

from commrl.components.channel import per_agent
from commrl.components.part import Part
from commrl.core import keys

CLIP = 0.01  # keeps the log score of a confident, wrong report finite


def synchrony(report: Tensor, sent: Tensor, alive: Tensor) -> Tensor:
    """u_i = s_i - mean s, where s_i is the log score of z_i against the consensus bits.

    report [*B, N, D], sent and alive [*B, N, 1] bool -> [*B, N, 1], zero for the dead.
    The paper's Eq. 10 scores the consensus itself, which would make every u_i zero.
    """
    living = alive.sum(-2, keepdim=True).clamp(min=1)
    lean = (report - 0.5) * (sent & alive)
    agreement = torch.where(lean.sum(-2, keepdim=True) >= 0, lean, -lean)
    score = (0.5 + agreement).clamp(CLIP, 1 - CLIP).log().mean(-1, keepdim=True) * alive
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
        lean = received.sum(-2).sub(delivered.sum(-1, keepdim=True), alpha=0.5)
        consensus = lean / alive.sum(-2, keepdim=True).clamp(min=1)
        inbox = self.gain * lean if self.centred else consensus + 0.5
        return per_agent(consensus, alive.shape[-2]), per_agent(inbox, alive.shape[-2])


class Synchrony(Part):
    """Write synchrony, and `weight` times it as a bonus. A training signal, with no gradient.

    It is computed centrally from what was sent, so it sums to zero whatever a channel loses.
    """

    def __init__(self, weight: float) -> None:
        super().__init__([keys.MESSAGE, keys.SENT, keys.ALIVE], [keys.SYNCHRONY, keys.BONUS])
        self.weight = weight

    def compute(self, report: Tensor, sent: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        paid = synchrony(report.detach(), sent.bool(), alive)
        return paid, self.weight * paid
