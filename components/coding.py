"""Packets in few bits. All agents share one code, as they share a message format."""

from typing import Self

import torch
from torch import Tensor

from commrl.components.packets import OWN, OWN_OPEN, PACKET
from commrl.components.part import Part
from commrl.core import keys
from commrl.core.keys import Key

FLIPS = (keys.AGENTS, "flipped_bits")  # [*B, N, numbers]

# The shares of values that a quantiser tries leaving outside its range, at each end.
_TAILS = (0.0, 0.002, 0.01, 0.04, 0.1, 0.2, 0.3)
_RANGE_SAMPLES, _CODEBOOK_SAMPLES = 2048, 16_384
_FIRST_ITERATIONS = 8


class Coder(Part):
    """Base of the codes: encode `key` as `numbers` integers of `bits` each, and decode it again.

    Gradients pass straight through. The code is fitted to what honest agents have lately sent.
    """

    def __init__(self, numbers: int, bits: int, key: Key = PACKET, honest: Key = OWN) -> None:
        super().__init__([key, honest, OWN_OPEN], [key])
        self.numbers, self.bits = numbers, bits

    def flipping(self) -> Self:
        """Flip the bits that `FLIPS` marks, between coding and decoding."""
        self.in_keys = [*self.in_keys, FLIPS]
        return self

    def compute(self, packet: Tensor, own: Tensor, own_open: Tensor, *flips: Tensor) -> Tensor:
        numbers = self.encode(packet.detach())
        for mask in flips:
            numbers = (numbers.int() ^ mask).to(numbers.dtype)
        coded = self.decode(numbers)
        return coded + (packet - packet.detach()) if packet.requires_grad else coded

    def adapt(self, packet: Tensor, own: Tensor, own_open: Tensor, *flips: Tensor) -> None:
        if len(sent := own[own_open.squeeze(-1) > 0]) > 1:
            self.fit(sent)

    def encode(self, packet: Tensor) -> Tensor:
        """`[..., P]` -> `[..., numbers]`, each a whole number below 2^bits."""
        raise NotImplementedError

    def decode(self, numbers: Tensor) -> Tensor:
        """`[..., numbers]` -> `[..., P]`."""
        raise NotImplementedError

    def fit(self, packets: Tensor) -> None:
        """Fit the code to `packets`, `[samples, P]`."""
        raise NotImplementedError


class Quantiser(Coder):
    """Round each value to the nearest of 2^bits even levels from `low` to `high`.

    Each value gets the range with the least squared error, unless `bounds` fixes them.
    """

    low: Tensor
    high: Tensor

    def __init__(
        self, bits: int, width: int, bounds: tuple[float, float] | None = None, **names: Key
    ) -> None:
        super().__init__(width, bits, **names)
        self.fixed = bounds is not None
        low, high = bounds or (-1, 1)
        self.register_buffer("low", torch.full((width,), float(low)))
        self.register_buffer("high", torch.full((width,), float(high)))

    def encode(self, packet: Tensor) -> Tensor:
        share = (packet - self.low) / (self.high - self.low).clamp(min=1e-20)
        return (share.clamp(0, 1) * (2**self.bits - 1)).round()

    def decode(self, numbers: Tensor) -> Tensor:
        return self.low + numbers * ((self.high - self.low) / (2**self.bits - 1))

    def fit(self, packets: Tensor) -> None:
        if self.fixed:
            return
        ordered = _sample(packets, _RANGE_SAMPLES).sort(0).values
        cuts, errors = [int(tail * len(ordered)) for tail in _TAILS], []
        for cut in cuts:
            self.low[:], self.high[:] = ordered[cut], ordered[-1 - cut]
            errors.append((self.decode(self.encode(ordered)) - ordered).square().sum(0))
        best = torch.tensor(cuts, device=ordered.device)[torch.stack(errors).argmin(0)][None]
        self.low[:], self.high[:] = ordered.gather(0, best)[0], ordered.flip(0).gather(0, best)[0]


class LateQuantiser(Quantiser):
    """Round values in `[0, 1]`, but only outside training, as DIAL does with its bits."""

    def __init__(self, bits: int, width: int) -> None:
        super().__init__(bits, width, (0, 1))

    def compute(self, packet: Tensor, own: Tensor, own_open: Tensor, *flips: Tensor) -> Tensor:
        return packet if self.training else super().compute(packet, own, own_open, *flips)


class TransformCode(Coder):
    """Send a packet's `count` principal components, each rounded to `bits`."""

    centre: Tensor
    basis: Tensor

    def __init__(self, count: int, bits: int, width: int) -> None:
        super().__init__(count, bits)
        self.rounding = Quantiser(bits, count)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("basis", torch.eye(width, count))

    def encode(self, packet: Tensor) -> Tensor:
        return self.rounding.encode((packet - self.centre) @ self.basis)

    def decode(self, numbers: Tensor) -> Tensor:
        return self.centre + self.rounding.decode(numbers) @ self.basis.T

    def fit(self, packets: Tensor) -> None:
        packets = _sample(packets, _CODEBOOK_SAMPLES)
        self.centre[:] = packets.mean(0)
        centred = packets - self.centre
        # A subspace iteration from the last basis costs little even for thousands of values.
        basis = self.basis + 1e-3 * torch.randn_like(self.basis)
        for _ in range(_FIRST_ITERATIONS):
            basis = torch.linalg.qr(centred.T @ (centred @ basis) + 1e-6 * basis).Q
        self.basis[:] = basis
        self.rounding.fit(centred @ self.basis)


class FlipDraw(Part):
    """For each of a coded packet's `numbers`, the bits that the channel flips."""

    replayed = True

    def __init__(self, chance: float, numbers: int, bits: int) -> None:
        super().__init__([keys.ALIVE], [FLIPS])
        self.chance, self.shape = chance, (numbers, bits)

    def compute(self, alive: Tensor) -> Tensor:
        flipped = torch.rand(*alive.shape[:-1], *self.shape, device=alive.device) < self.chance
        return (flipped * 2 ** torch.arange(self.shape[1], device=alive.device)).sum(-1).int()


class Codebook(Coder):
    """Send the number of the nearest of 2^bits whole packets, found by k-means.

    It can cost far less than a bit a value, and loses nothing where there are few things to say.
    """

    words: Tensor

    def __init__(self, bits: int, width: int) -> None:
        super().__init__(1, bits)
        self.register_buffer("words", torch.zeros(2**bits, width))

    def encode(self, packet: Tensor) -> Tensor:
        nearness = packet @ self.words.T - 0.5 * self.words.square().sum(-1)
        return nearness.argmax(-1, keepdim=True)

    def decode(self, numbers: Tensor) -> Tensor:
        return self.words[numbers.long().squeeze(-1)]

    def fit(self, packets: Tensor) -> None:
        packets = _sample(packets, _CODEBOOK_SAMPLES)
        for _ in range(2 if self.words.any() else _FIRST_ITERATIONS):
            nearest = self.encode(packets).squeeze(-1)
            count = nearest.bincount(minlength=len(self.words)).unsqueeze(-1)
            # On a GPU, `index_add_` would sum in another order each time.
            total = torch.zeros_like(self.words).index_put_((nearest,), packets, accumulate=True)
            self.words[:] = (total / count.clamp(min=1)).where(count > 0, self.words)
            self._reuse((count == 0).nonzero()[:, 0], packets, nearest)

    def _reuse(self, unused: Tensor, packets: Tensor, nearest: Tensor) -> None:
        """Move unused words onto packets that are served badly, drawn by their squared error."""
        error, order = (packets - self.words[nearest]).square().sum(-1).sort(stable=True)
        # Equal errors come from copies of one packet. Keep only the first, as one word is enough.
        error = error * (
            error > torch.cat([error.new_full((1,), 1e-8), error[:-1].clamp(min=1e-8)])
        )
        if count := min(len(unused), int(error.count_nonzero())):
            self.words[unused[:count]] = packets[order[error.multinomial(count)]]


def _sample(packets: Tensor, most: int) -> Tensor:
    """At most `most` rows, spaced by the golden ratio: a fixed stride could miss some senders."""
    if len(packets) <= most:
        return packets
    shares = torch.arange(most, dtype=torch.double, device=packets.device) * (5**0.5 - 1) / 2 % 1
    return packets[(shares * len(packets)).long()]
