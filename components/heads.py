"""From memory and inbox to action values, logits and baselines."""

from collections.abc import Mapping

import torch
from torch import Tensor

from commrl.components.layers import AgentLinear, mlp
from commrl.components.part import Part
from commrl.core import keys
from commrl.core.keys import Key

ILLEGAL = -1e9  # finite, so that zero times it is zero


class Head(Part):
    """A linear map, or with `hidden` a two-layer MLP, on the keys in `reads` (key: width)."""

    def __init__(
        self,
        reads: Mapping[Key, int],
        writes: Key,
        outputs: int,
        hidden: int = 0,
        agents: int | None = None,
    ) -> None:
        super().__init__(list(reads), [writes])
        first, *rest = [hidden, outputs] if hidden else [outputs]
        self.net = mlp(AgentLinear(sum(reads.values()), first, agents), *rest)
        self.per_agent = agents is None

    def compute(self, *features: Tensor) -> Tensor:
        return self.net(torch.cat(features, -1) if len(features) > 1 else features[0])


class ActionHead(Head):
    """A head with one output per action, `action_value` or `logits`; illegal ones get `ILLEGAL`."""

    def __init__(
        self,
        reads: Mapping[Key, int],
        writes: Key,
        actions: int,
        hidden: int = 0,
        agents: int | None = None,
    ) -> None:
        super().__init__(reads, writes, actions, hidden, agents)
        self.in_keys = [keys.ACTION_MASK, *reads]

    def compute(self, *inputs: Tensor) -> Tensor:
        legal, *features = inputs
        return super().compute(*features).where(legal, ILLEGAL)
