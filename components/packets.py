"""A channel that is not perfect works on packets: all that an agent sends, as one vector.

Faults change `PACKET` and `ON_AIR` on their way. `OWN` and `OWN_OPEN` keep what the agent itself
meant to send, which is what it hears from itself.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from commrl.components.channel import ON_AIR
from commrl.components.part import Part
from commrl.core import keys
from commrl.core.keys import Key

OWN = (keys.AGENTS, "own_packet")  # [*B, N, P]
OWN_OPEN = (keys.AGENTS, "own_on_air")  # [*B, N, 1]
PACKET = (keys.AGENTS, "packet")  # [*B, N, P]
BID = (keys.AGENTS, "bid")  # [*B, N, 1], the importance claimed when asking to speak
REACH = ("channel", "reach")  # [*B, R, N], `delivered` with a straight-through gate's gradient
ARRIVED = keys.received(PACKET)  # [*B, R, N, P]


class Layout:
    """Where each key of the payload lies in a packet."""

    def __init__(self, widths: Mapping[Key, int]) -> None:
        self.widths, self.size = dict(widths), sum(widths.values())
        ends = zip(widths, accumulate(widths.values()), strict=True)
        self.columns = {key: slice(end - widths[key], end) for key, end in ends}

    def scores(self) -> Tensor:
        """`[P]`, True at the values that hold the sender's importance or salience."""
        claims = [key in (keys.IMPORTANCE, keys.SALIENCE) for key in self.widths]
        return torch.tensor(claims).repeat_interleave(torch.tensor(list(self.widths.values())))


def is_own(per_link: Tensor) -> Tensor:
    """`[R, N]` for a tensor `[*B, R, N]`: True where the sender is the receiver.

    An exported agent is one receiver, and has itself as sender 0.
    """
    return torch.eye(*per_link.shape[-2:], device=per_link.device) > 0


class Pack(Part):
    """Join the payload into one vector."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(list(layout.widths), [OWN, PACKET])
        self.layout = layout

    def compute(self, *payload: Tensor) -> tuple[Tensor, Tensor]:
        packet = torch.cat(payload, -1) if len(payload) > 1 else payload[0]
        return packet, packet


class Unpack(Part):
    """Split packets into the payload's keys: as received, or with `reads=PACKET` as sent."""

    def __init__(self, layout: Layout, only: Sequence[Key] = (), reads: Key = ARRIVED) -> None:
        wanted = only or list(layout.widths)
        super().__init__([reads], list(map(keys.received, wanted)) if reads == ARRIVED else wanted)
        self.columns = [layout.columns[key] for key in wanted]

    def compute(self, packet: Tensor) -> tuple[Tensor, ...]:
        return tuple(packet[..., columns] for columns in self.columns)


class Reach(Part):
    """Write `DELIVERED`: a living sender reaches a receiver if all the masks in `links` are up.

    With `to_self`, an agent hears itself whenever its own gate is open.
    """

    def __init__(self, links: Sequence[Key], to_self: bool) -> None:
        super().__init__([ON_AIR, OWN_OPEN, keys.ALIVE, *links], [REACH, keys.DELIVERED])
        self.to_self, self.per_link = to_self, to_self or bool(links)

    def compute(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        on_air, own_open, alive, *links = inputs
        return self.over((on_air * alive).mT, own_open, alive, links)

    def over(
        self, reach: Tensor, own_open: Tensor, alive: Tensor, links: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        for up in links:
            reach = reach * up
        if self.to_self:
            reach = torch.where(is_own(alive * alive.mT), own_open.mT, reach)
        return reach, reach.bool()


class Overhear(Part):
    """On a channel that teams share, no gradient passes from a receiver to a rival sender."""

    def __init__(self) -> None:
        super().__init__([ARRIVED, keys.TEAM], [ARRIVED])

    def compute(self, arrived: Tensor, team: Tensor) -> Tensor:
        friends = (team.unsqueeze(-1) == team.unsqueeze(-2)).unsqueeze(-1)
        return arrived.where(friends, arrived.detach())


class Deliver(Part):
    """Write each receiver's packets, `[*B, R, N, P]`, as zeros where none arrived."""

    def __init__(self, to_self: bool) -> None:
        super().__init__([PACKET, OWN, REACH], [ARRIVED])
        self.to_self = to_self

    def compute(self, packet: Tensor, own: Tensor, reach: Tensor) -> Tensor:
        packet = self.by_receiver(packet)
        if self.to_self:
            packet = self.by_receiver(own).where(is_own(reach).unsqueeze(-1), packet)
        return packet * reach.unsqueeze(-1)

    def by_receiver(self, packet: Tensor) -> Tensor:
        return packet.unsqueeze(-3)
