"""Inputs in any units, brought to the size that a network's first weights suit."""

import torch
from torch import Tensor, nn

MOST_SEEN = 5.0  # a rare value is scaled up only so far that it lies this many units from the mean
LIMIT = 10.0  # values unlike any seen so far are cut off here
ROUNDING = 1e-6  # a deviation below this share of the mean is only a float's error
LAST_PROGRESS = 0.5  # after this, the weights settle on inputs that no longer move


class Standardiser(nn.Module):
    """Centre each of `size` values on its running mean, and divide it by its running deviation.

    Only `adapt` changes the statistics: at its first call, and in the first half of a run's
    schedule. A value that has never varied is centred but not scaled.
    """

    mean: Tensor
    variance: Tensor
    reach: Tensor  # the farthest that each value has been from its mean
    scale: Tensor
    batches: Tensor
    adapts: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name in ("mean", "variance", "reach"):
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("batches", torch.zeros(()))
        self.register_buffer("adapts", torch.tensor(True), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * self.scale).clamp(-LIMIT, LIMIT)

    def set_progress(self, progress: float) -> None:
        self.adapts.fill_(progress <= LAST_PROGRESS)

    @torch.no_grad()
    def adapt(self, samples: Tensor) -> None:
        """Take in `samples`, `[count, size]`. Every batch counts alike."""
        if self.batches and not self.adapts:
            return
        share, mean = 1 / self.batches.add_(1), samples.mean(0)
        between = (1 - share) * (mean - self.mean).square()
        self.variance.lerp_((samples - mean).square().mean(0) + between, share)
        self.mean.lerp_(mean, share)
        self.reach.clamp_(min=(samples - self.mean).abs().amax(0))
        deviation = self.variance.sqrt().maximum(self.reach / MOST_SEEN)
        self.scale.copy_(torch.where(deviation > ROUNDING * self.mean.abs(), 1 / deviation, 1))
