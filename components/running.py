"""Running statistics that move only between collections."""

import torch
from torch import Tensor, nn

# A collection with this many samples replaces the statistics; a smaller one is blended in.
WINDOW = 2048


class Running(nn.Module):
    """A vector of statistics over about the last `WINDOW` samples."""

    values: Tensor
    samples: Tensor

    def __init__(self, *initial: float) -> None:
        super().__init__()
        self.register_buffer("values", torch.tensor(initial))
        self.register_buffer("samples", torch.tensor(0.0))

    def update(self, samples: int, *latest: Tensor) -> None:
        self.samples.add_(samples).clamp_(max=max(WINDOW, samples))
        self.values.lerp_(torch.stack(latest), samples / self.samples)
