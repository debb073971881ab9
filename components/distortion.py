"""What happens to a packet's values on the way: noise and delay."""

import torch
from torch import Tensor

from commrl.components.packets import PACKET
from commrl.components.part import Chain, Part
from commrl.core import keys
from commrl.core.keys import Key

STATIC = (keys.AGENTS, "channel_noise")


class NoiseDraw(Part):
    replayed = True

    def __init__(self, deviation: float, width: int) -> None:
        super().__init__([keys.ALIVE], [STATIC])
        self.deviation, self.width = deviation, width

    def compute(self, alive: Tensor) -> Tensor:
        return self.deviation * torch.randn(*alive.shape[:-1], self.width, device=alive.device)


class NoiseSum(Part):
    def __init__(self) -> None:
        super().__init__([PACKET, STATIC], [PACKET])

    def compute(self, packet: Tensor, noise: Tensor) -> Tensor:
        return packet + noise


class Noise(Chain):
    """Add Gaussian noise to each value of a packet. All its receivers get the same."""

    def __init__(self, deviation: float, width: int) -> None:
        super().__init__(NoiseDraw(deviation, width), NoiseSum())


class Delay(Part):
    """Hold `key` [*B, N, width] back for some `exchanges`. Zeros come out until then."""

    def __init__(self, key: Key, width: int, exchanges: int) -> None:
        queue = (keys.AGENTS, f"{keys.path(key)[-1]}_queue")
        super().__init__([key, queue], [key, queue], {queue: width * exchanges})

    def compute(self, value: Tensor, queue: Tensor) -> tuple[Tensor, Tensor]:
        width = value.shape[-1]
        return queue[..., :width], torch.cat([queue[..., width:], value], -1)
