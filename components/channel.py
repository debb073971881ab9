"""The one place where anything passes between agents."""

from collections.abc import Sequence

from torch import Tensor

from commrl.components.part import Chain, Part
from commrl.core import keys
from commrl.core.keys import Key

BITS_PER_VALUE = 32
ON_AIR = (keys.AGENTS, "on_air")  # [*B, N, 1], 1 where a living agent's gate is open


class Link(Part):
    """Deliver every living sender to everyone. Keeps a straight-through gate's gradient."""

    def __init__(self) -> None:
        super().__init__([keys.SENT, keys.ALIVE], [ON_AIR, keys.DELIVERED])

    def compute(self, sent: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        on_air = (sent * alive).float()
        return on_air, on_air.bool().mT


class Carrier(Part):
    """Pass `key` on, as zeros where it was not sent: `[*B, N, D]` -> `[*B, 1, N, D]`."""

    def __init__(self, key: Key) -> None:
        super().__init__([key, ON_AIR], [keys.received(key)])

    def compute(self, value: Tensor, on_air: Tensor) -> Tensor:
        return (value * on_air).unsqueeze(-3)


class Meter(Part):
    """Count each agent's bits: those of the floats that it sends, or a coded packet's `bits`.

    A broadcast counts once.
    """

    def __init__(self, payload: Sequence[Key], bits: int | None = None) -> None:
        super().__init__([ON_AIR, *payload], [keys.BITS, keys.SEND_RATE])
        self.bits, self.on_air = (
            bits,
            slice(1 + len(payload)),
        )  # the gate and payload among `in_keys`

    def compute(self, on_air: Tensor, *payload: Tensor) -> tuple[Tensor, Tensor]:
        on_air = on_air.detach()
        bits = self.bits or BITS_PER_VALUE * sum(value.shape[-1] for value in payload)
        return on_air * bits, on_air


class BroadcastChannel(Chain):
    """A perfect link that carries `payload` from each open gate to all, the sender included.

    Reads `SENT` and `ALIVE`, `[*B, N, 1]`, and each key in `payload`, `[*B, N, D]`. Writes:

    - `keys.received(key)` for each of those, `[*B, 1, N, D]`, zero for the silent and the dead;
    - `DELIVERED`, `[*B, 1, N]`, True where that sender's message arrived;
    - `BITS`, 32 for each value sent, and `SEND_RATE`, both `[*B, N, 1]` and with no gradient.

    The 1 is the receiver axis `R`, which is `N` on a channel with separate links. Gradients pass
    back to the payload, and to a straight-through gate.
    """

    def __init__(self, payload: Sequence[Key] = (keys.MESSAGE,)) -> None:
        super().__init__(Link(), *map(Carrier, payload), Meter(payload))


def own(per_link: Tensor) -> Tensor:
    """What each agent got from itself: `[*B, R, N, D]` -> `[*B, N, D]`."""
    if per_link.shape[-3] == 1:
        return per_link.squeeze(-3)
    return per_link.diagonal(dim1=-3, dim2=-2).mT


def to_agents(per_receiver: Tensor, agents: int) -> Tensor:
    """Give each of `agents` a row, from one row for each receiver or one for all.

    `[*B, R, D]` -> `[*B, N, D]`, where `R` is 1 or `N`. The result is a view, not a copy.
    """
    return per_receiver.expand(*per_receiver.shape[:-2], agents, -1)
