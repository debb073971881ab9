"""What a receiver does to its packets before its aggregator reads them.

A defence reads only what was delivered to that receiver, and rewrites it, so it serves any
aggregator and can be added to a trained team.
"""

import torch
from torch import Tensor

from commrl.components.packets import ARRIVED, OWN, OWN_OPEN, Layout, is_own
from commrl.components.part import Part
from commrl.core import keys

UNBOUNDED = 1e9
RIDGE = 0.1  # so that noise along axes that honest packets hardly use does not count as a lie


class ClipImportance(Part):
    """Cap each received score at this `quantile` of recent honest ones."""

    scores: Tensor
    ceiling: Tensor

    def __init__(self, layout: Layout, quantile: float) -> None:
        super().__init__([ARRIVED, OWN], [ARRIVED])
        self.quantile = quantile
        self.register_buffer("scores", layout.scores(), persistent=False)
        self.register_buffer("ceiling", torch.zeros(layout.size))

    def compute(self, arrived: Tensor, own: Tensor) -> Tensor:
        # Zeros stand for what did not arrive, and stay zeros under a negative ceiling.
        return self.ceiling.where(self.scores & (arrived > self.ceiling) & (arrived != 0), arrived)

    def adapt(self, arrived: Tensor, own: Tensor) -> None:
        self.ceiling[self.scores] = own.flatten(0, -2)[:, self.scores].quantile(self.quantile, 0)


class ClipOutliers(Part):
    """Move each packet that arrived back to the region that recent honest packets filled.

    That region is a box along their principal axes, cut by the ellipsoid that holds them all. A
    packet inside it is unchanged, but for rounding. It needs no record, and so no identities.
    """

    mean: Tensor
    axes: Tensor
    low: Tensor
    high: Tensor
    precision: Tensor  # along each axis, such that the ellipsoid has radius 1

    def __init__(self, size: int) -> None:
        super().__init__([ARRIVED, keys.DELIVERED, OWN, OWN_OPEN], [ARRIVED])
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("axes", torch.eye(size))
        self.register_buffer("low", torch.full((size,), -UNBOUNDED))
        self.register_buffer("high", torch.full((size,), UNBOUNDED))
        self.register_buffer("precision", torch.zeros(size))

    def compute(self, arrived: Tensor, delivered: Tensor, *unused: Tensor) -> Tensor:
        along = ((arrived - self.mean) @ self.axes).maximum(self.low).minimum(self.high)
        along = along * (along.square() * self.precision).sum(-1, keepdim=True).clamp(min=1).rsqrt()
        return (along @ self.axes.T + self.mean) * delivered.unsqueeze(-1)

    def adapt(self, arrived: Tensor, delivered: Tensor, own: Tensor, own_open: Tensor) -> None:
        if len(sent := own[own_open.squeeze(-1) > 0]) < 2:
            return
        self.mean.copy_(sent.mean(0))
        variance, axes = torch.linalg.eigh(torch.atleast_2d(sent.T.cov()))
        along = (sent - self.mean) @ axes
        precision = 1 / (variance.clamp(min=0) + RIDGE * variance.mean() + 1e-12)
        self.axes.copy_(axes)
        self.low.copy_(along.amin(0))
        self.high.copy_(along.amax(0))
        self.precision.copy_(precision / (along.square() @ precision).max().clamp(min=1e-12))


class Weigh(Part):
    """Apply `trust`: move each packet towards a neutral one, and drop it at no trust.

    The `neutral` value is ½ for GIN's reports. With None it is the trust-weighted mean of the
    packets, which turns a mean into that weighted mean.
    """

    def __init__(self, neutral: float | None) -> None:
        super().__init__([ARRIVED, keys.DELIVERED, keys.TRUST], [ARRIVED, keys.DELIVERED])
        self.neutral = neutral

    def compute(self, arrived: Tensor, delivered: Tensor, trust: Tensor) -> tuple[Tensor, Tensor]:
        weight, kept = (trust * delivered).unsqueeze(-1), trust > 0
        neutral: float | Tensor | None = self.neutral
        if neutral is None:
            total = weight.sum(-2, keepdim=True).clamp(min=1e-6)
            neutral = (weight * arrived).sum(-2, keepdim=True) / total
        doubt = ((1 - trust) * delivered).unsqueeze(-1)
        return (arrived + doubt * (neutral - arrived)) * kept.unsqueeze(-1), delivered & kept


class TrimmedMean(Part):
    """Replace every packet by the mean that leaves out each value's `trim` highest and lowest.

    It never leaves out the middle, and with None it is the median.
    """

    def __init__(self, trim: int | None, include_own: bool = True) -> None:
        super().__init__([ARRIVED, keys.DELIVERED], [ARRIVED])
        self.trim, self.include_own = trim, include_own

    def compute(self, arrived: Tensor, delivered: Tensor) -> Tensor:
        heard = delivered if self.include_own else delivered & ~is_own(delivered)
        heard = heard.unsqueeze(-1)
        count = heard.sum(-2, keepdim=True)
        cut = ((count - 1) // 2).clamp(0, self.trim)
        # A broadcast is sorted once, however its receivers differ in whom they count.
        ordered, order = arrived.sort(-2)
        shape = (*heard.shape[:-1], arrived.shape[-1])
        counted = heard.expand(shape).gather(-2, order.expand(shape))
        rank = counted.cumsum(-2, dtype=torch.int32)
        middle = ordered.where(counted & (rank > cut) & (rank <= count - cut), 0).sum(-2, True)
        return (middle / (count - 2 * cut).clamp(min=1)).where(heard, arrived)
