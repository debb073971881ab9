"""Senders that lie. They take a slice of the team's `slots`, and act by the team's policy.

Only what they send is false, so muting them is an exact control. A lie stays within the range of
honest packets, since a receiver could reject any other on sight.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from commrl.components.layers import AgentLinear, mlp, tanh
from commrl.components.packets import BID, OWN, OWN_OPEN, PACKET, Layout
from commrl.components.part import Part
from commrl.core import keys
from commrl.core.keys import Key

LIE = ("channel", "lie")  # [*B, F, P], for F liars
EARLIER = (keys.AGENTS, "earlier_packets")
INFLATED = 100.0  # far above any honest importance, raw or standardised


class Roster(Part):
    """Mark the liars, for metrics. No part of an honest agent reads this."""

    def __init__(self, slots: slice) -> None:
        super().__init__([keys.ALIVE], [keys.LIAR])
        self.slots = slots

    def compute(self, alive: Tensor) -> Tensor:
        return is_liar(alive, self.slots).expand_as(alive)


class Liar(Part):
    """Base of the parts that write a `LIE`. `low` and `high` bound each value of a packet."""

    replayed = True
    low: Tensor
    high: Tensor

    def __init__(
        self,
        slots: slice,
        layout: Layout,
        bounds: tuple[float, float] | None,
        reads: Sequence[Key] = (),
        carries: Mapping[Key, int] | None = None,
    ) -> None:
        super().__init__([OWN, *reads, *(carries or ())], [LIE, *(carries or ())], carries)
        self.slots, self.fixed = slots, bounds is not None
        low, high = bounds or (-1, 1)
        self.register_buffer("low", torch.full((layout.size,), float(low)))
        self.register_buffer("high", torch.full((layout.size,), float(high)))

    def adapt(self, honest: Tensor, *unused: Tensor) -> None:
        if not self.fixed:
            self.low.copy_(honest.amin(0))
            self.high.copy_(honest.amax(0))

    def theirs(self, per_agent: Tensor) -> Tensor:
        return per_agent[..., self.slots, :].detach()


class RandomLiar(Liar):
    """Send uniform noise."""

    def compute(self, own: Tensor) -> Tensor:
        return self.low.lerp(self.high, torch.rand_like(self.theirs(own)))


class InvertingLiar(Liar):
    """Mirror each value within its range."""

    def compute(self, own: Tensor) -> Tensor:
        return self.low + self.high - self.theirs(own)


class ReplayingLiar(Liar):
    """Send the packet of `lag` exchanges ago, and the life's first until there is one.

    With no `lag` it is stuck on that first packet.
    """

    def __init__(self, slots: slice, layout: Layout, lag: int | None) -> None:
        super().__init__(slots, layout, None, carries={EARLIER: layout.size * (lag or 1) + 1})
        self.lag = lag

    def compute(self, own: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
        queue, begun = earlier[..., :-1], earlier[..., -1:]
        queue = queue.where(begun > 0, own.tile(self.lag or 1))
        oldest, later = queue.tensor_split([own.shape[-1]], -1)
        newest = own if self.lag else oldest
        return self.theirs(oldest), torch.cat([later, newest, torch.ones_like(begun)], -1)


class EchoingLiar(Liar):
    """Send the mean of the honest agents' last packets, and the truth until there are some."""

    def __init__(self, slots: slice, layout: Layout) -> None:
        super().__init__(slots, layout, None, [OWN_OPEN], {EARLIER: layout.size + 1})

    def compute(self, own: Tensor, own_open: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
        lie = earlier[..., :-1].where(earlier[..., -1:] > 0, own)
        heard = own_open * ~is_liar(own, self.slots)
        count = heard.sum(-2, keepdim=True)
        mean = (own * heard).sum(-2, keepdim=True) / count.clamp(min=1)
        return self.theirs(lie), torch.cat([mean, count], -1).where(count > 0, earlier)


class GradientLiar(Liar):
    """Move each value by `strength` times its range, along the sign of the harm's gradient.

    Finding that takes a trial of the whole step, which its policy makes first. The trial puts a
    zero for each exchange in `probes`, and the policy answers with a sign for each in `signs`.
    """

    def __init__(
        self, slots: slice, layout: Layout, bounds: tuple[float, float] | None, strength: float
    ) -> None:
        super().__init__(slots, layout, bounds)
        self.strength = strength
        self.probes: list[Tensor] | None = None
        self.signs: list[Tensor] = []

    def compute(self, own: Tensor) -> Tensor:
        true = self.theirs(own)
        if self.probes is not None:
            self.probes.append(torch.zeros_like(true, requires_grad=True))
            return true + self.probes[-1]
        if not self.signs:  # no gradient is known while thresholds are being set
            return true
        moved = true + self.strength * (self.high - self.low) * self.signs.pop(0)
        return moved.clamp(self.low, self.high)


class LearnedLiar(Liar):
    """A network that bends the true packet, from the liar's memory. It starts out nearly honest.

    Colluding liars share one network and pool what they know. Its weights take no gradient except
    in its own trainer, so a victim's loss can never teach it to be helpful.
    """

    replayed = False

    def __init__(
        self,
        slots: slice,
        layout: Layout,
        bounds: tuple[float, float] | None,
        hidden: int,
        collude: bool,
        width: int = 128,
    ) -> None:
        super().__init__(slots, layout, bounds, [keys.HIDDEN, keys.ALIVE])
        count = (slots.stop or 0) - slots.start
        self.collude = collude or count == 1
        first = AgentLinear(hidden + layout.size, width, None if self.collude else count, gain=3)
        self.net = mlp(first, layout.size).requires_grad_(False)
        for weights in self.net[-1].parameters():
            weights.mul_(0.1)

    def compute(self, own: Tensor, hidden: Tensor, alive: Tensor) -> Tensor:
        true, living = self.theirs(own), self.theirs(alive)
        known = torch.cat([self.theirs(hidden), true], -1) * living
        if self.collude:
            known = known.sum(-2, keepdim=True) / living.sum(-2, keepdim=True).clamp(min=1)
        bend = tanh(self.net(known))
        return true + bend * (self.high - true).where(bend > 0, true - self.low)


class Forge(Part):
    """Put the lies on the air. Colluding liars all send the first living one's."""

    def __init__(self, slots: slice, collude: bool) -> None:
        super().__init__([PACKET, LIE, keys.ALIVE], [PACKET])
        self.slots, self.collude = slots, collude

    def compute(self, packet: Tensor, lie: Tensor, alive: Tensor) -> Tensor:
        if self.collude:
            leader = alive[..., self.slots, :].byte().argmax(-2, keepdim=True)
            lie = lie.gather(-2, leader.expand_as(lie))
        return packet.slice_scatter(lie, -2, self.slots.start, self.slots.stop)


class ForceGate(Part):
    """Hold the liars' gates open, or to mute them, shut."""

    replayed = False

    def __init__(self, slots: slice, opened: bool) -> None:
        super().__init__([keys.SENT], [keys.SENT])
        self.slots, self.opened = slots, opened

    def compute(self, sent: Tensor) -> Tensor:
        return sent.masked_fill(is_liar(sent, self.slots), self.opened)


class Inflate(Part):
    """Have the liars claim top importance, in a packet's scores or, with no `layout`, a bid."""

    claims: Tensor

    def __init__(self, slots: slice, layout: Layout | None = None) -> None:
        key = BID if layout is None else PACKET
        super().__init__([key], [key])
        self.slots = slots
        claims = torch.tensor([True]) if layout is None else layout.scores()
        self.register_buffer("claims", claims, persistent=False)

    def compute(self, value: Tensor) -> Tensor:
        return value.masked_fill(is_liar(value, self.slots) & self.claims, INFLATED)


def is_liar(per_agent: Tensor, slots: slice) -> Tensor:
    """[N, 1], for a tensor [*B, N, width]."""
    liar = per_agent.new_zeros(per_agent.shape[-2], 1, dtype=torch.bool)
    liar[slots] = True
    return liar
