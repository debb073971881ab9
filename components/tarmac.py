"""TarMAC's attention, alone or mixed with IMMAC's importance."""

from typing import Literal

from torch import Tensor

from commrl.components.aggregators import WEIGHTS, ImportanceWeights, WeightedSum, delivered_softmax
from commrl.components.encoders import Projection
from commrl.components.part import Chain, Part
from commrl.core import keys
from commrl.core.keys import Key

QUERY = (keys.AGENTS, "query")
MATCH = ("channel", "match")  # [*B, N, N], receiver by sender
ALPHA = ("channel", "importance_weights")


class Match(Part):
    """q·k / √K between each receiver's query and each signature that it got."""

    def __init__(self) -> None:
        super().__init__([QUERY, keys.received(keys.SIGNATURE)], [MATCH])

    def compute(self, query: Tensor, signature: Tensor) -> Tensor:
        query = query * query.shape[-1] ** -0.5
        if signature.shape[-3] == 1:
            return query @ signature.squeeze(-3).mT
        return (query.unsqueeze(-2) * signature).sum(-1)


class MatchWeights(Part):
    """The softmax of the match over what arrived."""

    def __init__(self) -> None:
        super().__init__([MATCH, keys.DELIVERED], [WEIGHTS])

    def compute(self, match: Tensor, delivered: Tensor) -> Tensor:
        return delivered_softmax(match, delivered)


class Blend(Part):
    """Move `key`, `[*B, N, N]`, a `share` of the way to `other`, which has one entry per sender."""

    def __init__(self, key: Key, other: Key, share: float) -> None:
        super().__init__([key, other], [key])
        self.share = share

    def compute(self, value: Tensor, other: Tensor) -> Tensor:
        return value.lerp(other.flatten(value.ndim - 1), self.share)


class TarMACAttention(Chain):
    """TarMAC's receiver: weigh messages by how well their signatures match the receiver's query.

    Reads `reads`, `DELIVERED`, and the received `MESSAGE`, `[*B, R, N, D]`, and `SIGNATURE`,
    `[*B, R, N, signature]`. Writes `INBOX`, `[*B, N, D]`. The softmax runs over the messages that
    arrived, the receiver's own included.

    Args:
        width: The width of `reads`.
        signature: The width of a query, and of the signature (key) that the speaker must write.
        agents: `N` gives each agent its own weights; with None they share them.
        reads: The key that the query is projected from, `[*B, N, width]`.
    """

    def __init__(
        self, width: int, signature: int = 16, agents: int | None = None, reads: Key = keys.HIDDEN
    ) -> None:
        query = Projection(reads, QUERY, width, signature, agents)
        super().__init__(query, Match(), MatchWeights(), WeightedSum())


class MixedAttention(Chain):
    """TarMAC's receiver, blended with IMMAC's attention by importance.

    Reads what both of its arguments read. Writes `INBOX`, `[*B, N, D]`. Both softmaxes run over
    what arrived, so the weights sum to 1 behind any gate.

    Args:
        tarmac: Gives the match between queries and signatures.
        importance: Gives the senders' importance.
        share: The share that importance has in the blend.
        mix: Blend the two softmaxes' "weights", or the "scores" before a single softmax.
    """

    def __init__(
        self,
        tarmac: TarMACAttention,
        importance: ImportanceWeights,
        share: float = 0.4,
        mix: Literal["weights", "scores"] = "weights",
    ) -> None:
        query, match, weights, total = tarmac.module
        if mix == "scores":
            blend = Blend(MATCH, importance.in_keys[0], share)
            super().__init__(query, match, blend, weights, total)
        else:
            alpha = importance.remap({WEIGHTS: ALPHA})
            super().__init__(query, match, weights, alpha, Blend(WEIGHTS, ALPHA, share), total)
