"""What happens to a packet's values on the way: rounding, noise and delay."""

import torch
from torch import Tensor

from commrl.components.packets import OWN, OWN_OPEN, PACKET
from commrl.components.part import Chain, Part
from commrl.core import keys
from commrl.core.keys import Key

STATIC = (keys.AGENTS, "channel_noise")

# The shares of values that a quantiser tries leaving outside its range, at each end.
_TAILS = (0.0, 0.002, 0.01, 0.04, 0.1, 0.2, 0.3)
_SAMPLES = 2048


def encode(value: Tensor, low: Tensor, high: Tensor, bits: int) -> Tensor:
    """The number of the nearest of 2^bits even levels from `low` to `high`, as a float."""
    share = (value - low) / (high - low).clamp(min=1e-20)
    return (share.clamp(0, 1) * (2**bits - 1)).round()


def decode(level: Tensor, low: Tensor, high: Tensor, bits: int) -> Tensor:
    return low + level * ((high - low) / (2**bits - 1))


class Quantiser(Part):
    """Round each of a packet's values to `bits`, and pass gradients straight through.

    Each value's range is the one with the least squared error on recent honest packets, unless
    `bounds` fixes it. All agents share the ranges, as they share a message format.
    """

    low: Tensor
    high: Tensor

    def __init__(
        self,
        bits: int,
        width: int,
        bounds: tuple[float, float] | None = None,
        key: Key = PACKET,
        honest: Key = OWN,
    ) -> None:
        super().__init__([key, honest, OWN_OPEN], [key])
        self.bits, self.fixed = bits, bounds is not None
        low, high = bounds or (-1, 1)
        self.register_buffer("low", torch.full((width,), float(low)))
        self.register_buffer("high", torch.full((width,), float(high)))

    def compute(self, packet: Tensor, own: Tensor, own_open: Tensor) -> Tensor:
        rounded = self._rounded(packet.detach(), self.low, self.high)
        return rounded + (packet - packet.detach()) if packet.requires_grad else rounded

    def adapt(self, packet: Tensor, own: Tensor, own_open: Tensor) -> None:
        sent = own[own_open.squeeze(-1) > 0]
        if self.fixed or len(sent) < 2:
            return
        ordered = sent[:: len(sent) // _SAMPLES + 1].sort(0).values
        cuts = [int(tail * len(ordered)) for tail in _TAILS]
        low, high = ordered[cuts], ordered[[-1 - cut for cut in cuts]]
        values = ordered.unsqueeze(1)
        best = (self._rounded(values, low, high) - values).square().sum(0).argmin(0, keepdim=True)
        self.low.copy_(low.gather(0, best)[0])
        self.high.copy_(high.gather(0, best)[0])

    def _rounded(self, value: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return decode(encode(value, low, high, self.bits), low, high, self.bits)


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
