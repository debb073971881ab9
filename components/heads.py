"""From memory and inbox to action values, logits and baselines."""

from collections.abc import Mapping

import torch
from torch import Tensor

from commrl.components.layers import AgentLinear, mlp
from commrl.components.part import Part
from commrl.core import keys
from commrl.core.keys import Key

ILLEGAL = -1e9  # finite, so that zero times it is zero
MEAN_GAIN = 0.2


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


class MeanHead(Head):
    """A continuous action's mean. It starts small and moves slowly, to suit the range [-1, 1]."""

    def __init__(
        self, reads: Mapping[Key, int], actions: int, hidden: int = 0, agents: int | None = None
    ) -> None:
        super().__init__(reads, keys.ACTION_MEAN, actions, hidden, agents)

    def compute(self, *features: Tensor) -> Tensor:
        return MEAN_GAIN * super().compute(*features)


class StayInBounds(Part):
    """A loss on a mean outside [-1, 1], where clipping leaves no gradient to bring it back."""

    per_agent = True

    def __init__(self) -> None:
        super().__init__([keys.ACTION_MEAN], [keys.AUX_LOSS])

    def compute(self, mean: Tensor) -> Tensor:
        return (mean.abs() - 1).relu().square().sum(-1, keepdim=True)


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


class Add(Part):
    """Add `term` to `key`, such as messages to the actions' values."""

    per_agent = True

    def __init__(self, key: Key, term: Key) -> None:
        super().__init__([key, term], [key])

    def compute(self, value: Tensor, term: Tensor) -> Tensor:
        return value + term
