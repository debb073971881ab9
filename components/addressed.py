"""Messages with a packet and a gate for each link: `[*B, N, N, width]`, sender by receiver."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from commrl.components.channel import ON_AIR, Meter
from commrl.components.packets import PACKET, Deliver, Layout, Pack, Reach
from commrl.components.part import Part, as_tuple
from commrl.core import keys
from commrl.core.keys import Key

ASKS = (keys.AGENTS, "asks")  # [*B, N, 1], 1 where any of a living agent's gates is open


def for_each_receiver(value: Tensor, alive: Tensor, agents: int) -> Tensor:
    """Expand a broadcast `[*B, N, width]` to `[*B, N, agents, width]`, if it is one."""
    value = value if value.ndim > alive.ndim else value.unsqueeze(-2)
    return value.expand(*value.shape[:-2], agents, -1)


def other_living(alive: Tensor) -> Tensor:
    """The links between two different living agents.

    `alive` `[*B, N, 1]` bool -> `[*B, N, N, 1]`, True where both ends live and are not the same.
    """
    same = torch.eye(alive.shape[-2], dtype=torch.bool, device=alive.device)
    return (alive & alive.mT & ~same).unsqueeze(-1)


class AddressedPack(Pack):
    """`Pack` with a packet for each link. It also expands `SENT` to `[*B, N, N, 1]`."""

    replayed = False

    def __init__(self, layout: Layout, agents: int) -> None:
        super().__init__(layout)
        self.in_keys, self.agents = [keys.ALIVE, keys.SENT, *self.in_keys], agents
        self.out_keys = [keys.SENT, *self.out_keys]

    def compute(self, *inputs: Tensor) -> Any:
        sent, *payload = (for_each_receiver(x, inputs[0], self.agents) for x in inputs[1:])
        return sent, *super().compute(*payload)


class AddressedLink(Part):
    """Write `[*B, N, N, 1]`: 1 where the gate is open and both ends are alive."""

    def __init__(self, writes: Key = ON_AIR) -> None:
        super().__init__([keys.SENT, keys.ALIVE], [writes])

    def compute(self, sent: Tensor, alive: Tensor) -> Tensor:
        return (sent * (alive & alive.mT).unsqueeze(-1)).float()


class AnyLink(Part):
    """Write `ASKS`: under a budget, an agent asks to speak if any of its links is open."""

    def __init__(self) -> None:
        super().__init__([keys.SENT, keys.ALIVE], [ASKS])

    def compute(self, sent: Tensor, alive: Tensor) -> Tensor:
        return (sent.bool() & other_living(alive)).any(-2).float()


class AddressedMeter(Meter):
    """A packet costs its bits on each link that carries it. One to oneself is free."""

    def __init__(self, bits: int) -> None:
        super().__init__([PACKET], bits)
        self.in_keys.append(keys.ALIVE)

    def compute(self, on_air: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        links = other_living(rest[-1])
        count = (on_air.detach() * links).sum(-2)
        return count * (self.bits or 0), count / links.sum(-2).clamp(min=1)


class AddressedReach(Reach):
    """With `to_self`, an agent always hears what it addressed to itself."""

    def compute(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        on_air, _, alive, *links = inputs
        return self.over(on_air.squeeze(-1).mT * alive.mT, alive.float(), alive, links)


class AddressedDeliver(Deliver):
    """`Deliver` for packets `[*B, N, N, P]`, which it transposes to receiver by sender."""

    def by_receiver(self, packet: Tensor) -> Tensor:
        return packet.transpose(-3, -2)


class EachLink(Part):
    """Runs a stage that was written for broadcasts, with the receivers as one more batch axis.

    The keys in `per_agent` have one value for each sender, which is repeated for its links. All
    other keys, and the state that it carries, have one for each link.
    """

    def __init__(self, part: Part, agents: int, per_agent: Collection[Key]) -> None:
        carries = {key: agents * width for key, width in part.carries.items()}
        super().__init__(part.in_keys, part.out_keys, carries)
        self.part, self.agents, self._alike = part, agents, set(per_agent)
        self.replayed, self.lasting = bool(part.replayed), part.lasting

    def compute(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = (
            self._spread(*pair).transpose(-3, -2) for pair in zip(self.in_keys, inputs, strict=True)
        )
        results = (x.transpose(-3, -2) for x in as_tuple(self.part.compute(*given)))
        pairs = zip(self.out_keys, results, strict=True)
        return tuple(x.flatten(-2) if key in self.carries else x for key, x in pairs)

    def _spread(self, key: Key, value: Tensor) -> Tensor:
        if key in self.carries:
            return value.unflatten(-1, (self.agents, -1))
        return for_each_receiver(value, value, self.agents) if key in self._alike else value


class AdaptingEachLink(EachLink):
    """`EachLink` for a stage that has `adapt`, to which each link is one sample."""

    def adapt(self, *inputs: Tensor) -> None:
        pairs = zip(self.in_keys, inputs, strict=True)
        self.part.adapt(*(self._spread(*pair).flatten(0, 1) for pair in pairs))


class PruneGate(Part):
    """Send everything in training, and in evaluation close the links with low scores.

    Reads `score`, `[*B, N, N, 1]`, sender by receiver, and `ALIVE`. Writes `SENT` in the same
    shape as `score`, True where open, with no gradient.

    Args:
        score: The key of each link's score.
        share: If above 0, this share of links is closed. The cut-off is fitted to the recent
            scores between living agents, and ties are broken at random.
        threshold: If `share` is 0, a link is closed when its score is at most this.
    """

    adapts_to_steps = True
    threshold: Tensor
    tied: Tensor  # the share of scores at the threshold that are sent

    def __init__(self, score: Key, share: float = 0.0, threshold: float = -torch.inf) -> None:
        super().__init__([score, keys.ALIVE], [keys.SENT])
        self.share, self.floor = share, threshold
        self.register_buffer("threshold", torch.tensor(0.0))
        self.register_buffer("tied", torch.tensor(0.0))
        if share:  # only then, since having `adapt` costs a pass over recent episodes
            self.adapt = self._fit

    def compute(self, score: Tensor, alive: Tensor) -> Tensor:
        if self.training:
            return torch.ones_like(score, dtype=torch.bool)
        if not self.share:
            return score > self.floor
        wins_tie = torch.rand_like(score) < self.tied
        return (score > self.threshold) | ((score == self.threshold) & wins_tie)

    def _fit(self, score: Tensor, alive: Tensor) -> None:
        if len(scores := score[other_living(alive)]):
            pruned = max(1, round(self.share * len(scores)))
            self.threshold.copy_(scores.kthvalue(pruned).values)
            spared = (scores <= self.threshold).sum() - pruned
            self.tied.copy_(spared / (scores == self.threshold).sum())
