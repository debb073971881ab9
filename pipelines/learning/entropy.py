"""The weight of a policy gradient's entropy bonus."""

import math

import torch
from torch import Tensor, nn

from commrl.components import masked_mean
from commrl.pipelines.config.sections import PolicyGradient

# The weight that is added when the entropy lacks all of its floor, for standardised advantages.
CATEGORICAL_GAIN, GAUSSIAN_GAIN = 2.0, 0.2
LAST_GAUSSIAN_SHARE = 0.2
UNIT_GAUSSIAN = 0.5 * math.log(2 * math.pi * math.e)  # the entropy at a deviation of 1


class EntropyWeight(nn.Module):
    """A scheduled weight, plus a term that grows as the entropy falls below a scheduled floor.

    The weight that keeps a team exploring differs 30-fold between tasks, and the entropy does not.
    """

    # Tensors, so that a CUDA graph sees them change.
    weight: Tensor
    floor: Tensor

    def __init__(self, pg: PolicyGradient, continuous: bool) -> None:
        super().__init__()
        self._continuous, self._final_share = continuous, pg.final_entropy_share
        if continuous:
            self._first_weight, self._first_floor = pg.gaussian_entropy, pg.gaussian_floor
        else:  # a barrier's bonus is no entropy, and never vanishes
            self._first_weight, self._first_floor = (
                pg.entropy,
                0.0 if pg.barrier else pg.entropy_floor,
            )
        self.register_buffer("weight", torch.tensor(self._first_weight), persistent=False)
        self.register_buffer("floor", torch.tensor(self._first_floor), persistent=False)

    def set_progress(self, progress: float) -> None:
        self.weight.fill_(self._first_weight * (1 - progress * (1 - self._final_share)))
        last = LAST_GAUSSIAN_SHARE if self._continuous else 0.0
        self.floor.fill_(self._first_floor * (1 - progress * (1 - last)))

    @torch.no_grad()
    def forward(self, entropy: Tensor, legal: Tensor, parts: int | None, acted: Tensor) -> Tensor:
        """From the mean `entropy` where agents `acted`, and their action masks, `[B, T, N, A]`."""
        if not self._first_floor:
            return self.weight
        if self._continuous:
            values = masked_mean(legal.sum(-1, keepdim=True), acted).clamp(min=1)
            deviation = (entropy / values - UNIT_GAUSSIAN).exp()
            return self.weight + GAUSSIAN_GAIN * (1 - deviation / self.floor).relu()
        options = legal.unflatten(-1, (parts or 1, -1)).sum(-1).clamp(min=1)
        most = masked_mean(options.log().sum(-1, keepdim=True), acted)
        return self.weight + CATEGORICAL_GAIN * (self.floor - entropy / most.clamp(min=1e-6)).relu()
