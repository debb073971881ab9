"""Which packets get through. A link's mask is `[*B, N, N]`, receiver by sender, True if up."""

import math
import re

import torch
from torch import Tensor

from commrl.components.distortion import LOSS, SEVERITY
from commrl.components.packets import BID
from commrl.components.part import Part
from commrl.core import keys
from commrl.core.errors import InputError

NOT_LOST = ("channel", "not_lost")
NOT_FADED = ("channel", "not_faded")
IN_RANGE = ("channel", "in_range")
WIRED = ("channel", "wired")
LISTENING = ("channel", "listening")
LINK_STATE = (keys.AGENTS, "link_state")  # [*B, N, N]: 0 not yet used, 1 up, -1 down
DENIED = (keys.AGENTS, "denied")

SHAPES = ("full", "ring", "line", "star")
_EDGE = re.compile(r"(\d{1,9})([->])(\d{1,9})", re.ASCII)


class PacketLoss(Part):
    """Lose a share `loss` of each link's packets, independently."""

    replayed = True

    def __init__(self, loss: float, varies: bool = False) -> None:
        super().__init__([keys.ALIVE, SEVERITY] if varies else [keys.ALIVE], [NOT_LOST])
        self.loss = loss

    def compute(self, alive: Tensor, severity: Tensor | None = None) -> Tensor:
        loss = self.loss if severity is None else self.loss * severity[..., LOSS]
        return torch.rand(*alive.shape[:-1], alive.shape[-2], device=alive.device) >= loss


class BurstLoss(Part):
    """Lose a share `loss` of packets in bursts of `burst` exchanges on average (Gilbert model)."""

    replayed = True

    def __init__(self, loss: float, burst: float, agents: int, varies: bool = False) -> None:
        reads = [LINK_STATE, SEVERITY] if varies else [LINK_STATE]
        super().__init__(reads, [NOT_LOST, LINK_STATE], {LINK_STATE: agents})
        self.loss, self.burst = loss, burst

    def compute(self, state: Tensor, severity: Tensor | None = None) -> tuple[Tensor, Tensor]:
        loss = self.loss if severity is None else self.loss * severity[..., LOSS]
        stays_down, goes_down = 1 - 1 / self.burst, loss / (1 - loss) / self.burst
        chance = torch.where(state < 0, stays_down, goes_down).where(state != 0, loss)
        up = torch.rand_like(state) >= chance
        return up, 2.0 * up - 1


class Range(Part):
    """Link agents that are at most `distance` apart, in a straight line."""

    def __init__(self, distance: float) -> None:
        super().__init__([keys.POSITION], [IN_RANGE])
        self.distance = distance

    def compute(self, position: Tensor) -> Tensor:
        return _squared_distances(position) <= self.distance * self.distance


class Fading(Part):
    """A packet crosses a distance d with chance 2^-(d / `half`)²."""

    replayed = True

    def __init__(self, half: float) -> None:
        super().__init__([keys.POSITION], [NOT_FADED])
        self.half_distance = half

    def compute(self, position: Tensor) -> Tensor:
        apart = _squared_distances(position)
        return torch.rand_like(apart) < torch.exp2(-apart / self.half_distance**2)


def _squared_distances(position: Tensor) -> Tensor:
    return (position.unsqueeze(-2) - position.unsqueeze(-3)).square().sum(-1).float()


class Wiring(Part):
    """Link agents as `adjacency`, `[N, N]`, says, receiver by sender."""

    adjacency: Tensor

    def __init__(self, adjacency: Tensor) -> None:
        super().__init__([keys.ALIVE], [WIRED])
        self.register_buffer("adjacency", adjacency, persistent=False)

    def compute(self, alive: Tensor) -> Tensor:
        return self.adjacency.expand(*alive.shape[:-2], -1, -1)


class LinkedSenders(Part):
    """Close the gates of the agents who cannot use the task's own channel: see `LINKED`."""

    def __init__(self) -> None:
        super().__init__([keys.SENT, keys.LINKED], [keys.SENT])

    def compute(self, sent: Tensor, linked: Tensor) -> Tensor:
        return sent * linked.bool()


class LinkedReceivers(Part):
    """Deliver only to the agents who can use the task's own channel: see `LINKED`."""

    def __init__(self) -> None:
        super().__init__([keys.LINKED], [LISTENING])

    def compute(self, linked: Tensor) -> Tensor:
        return linked.expand(*linked.shape[:-1], linked.shape[-2])


def adjacency(graph: str, agents: int) -> Tensor:
    """Read one of `SHAPES`, or edges such as `0-1 1>2`: both ways, and from 1 to 2."""
    index = torch.arange(agents)
    gap = (index - index[:, None]).abs()
    shapes = (gap >= 0, (gap == 1) | (gap == agents - 1), gap == 1, index * index[:, None] == 0)
    if graph in SHAPES:
        return shapes[SHAPES.index(graph)]
    linked = torch.zeros(agents, agents, dtype=torch.bool)
    for edge in re.sub(r"\s*([->])\s*", r"\1", graph).replace(",", " ").split() or [graph]:
        if not (match := _EDGE.fullmatch(edge)):
            raise InputError(
                f"channel.graph must be {', '.join(SHAPES)}, or edges such as '0-1 1>2'; "
                f"cannot read {edge!r}"
            )
        sender, receiver = int(match[1]), int(match[3])
        if max(sender, receiver) >= agents:
            raise InputError(f"channel.graph has {edge}, but the agents are 0 to {agents - 1}")
        linked[receiver, sender] = True
        linked[sender, receiver] |= match[2] == "-"
    return linked


class Arbiter(Part):
    """Of those who ask to speak, deny all but the `senders` highest bids. Ties are random."""

    replayed = True

    def __init__(self, senders: int) -> None:
        super().__init__([keys.SENT, keys.ALIVE, BID], [DENIED])
        self.senders = senders

    def compute(self, sent: Tensor, alive: Tensor, bid: Tensor) -> Tensor:
        asks = sent.bool() & alive
        claim = bid.where(asks, -math.inf)
        shuffle = torch.rand_like(claim).argsort(-2)
        order = claim.gather(-2, shuffle).argsort(dim=-2, descending=True, stable=True)
        return asks.scatter(-2, shuffle.gather(-2, order[..., : self.senders, :]), False)


class BidCost(Part):
    """Everyone who asks to speak pays for a bid, granted or not."""

    def __init__(self, bits: int) -> None:
        super().__init__([keys.SENT, keys.ALIVE], [keys.BITS])
        self.bits = bits

    def compute(self, sent: Tensor, alive: Tensor) -> Tensor:
        return (sent.bool() & alive) * float(self.bits)


class Silence(Part):
    """Close the gates of the agents whom the `Arbiter` denied."""

    replayed = False

    def __init__(self) -> None:
        super().__init__([keys.SENT, DENIED], [keys.SENT])

    def compute(self, sent: Tensor, denied: Tensor) -> Tensor:
        return sent * ~denied
