"""From memory and inbox to action values, logits and baselines."""

from collections.abc import Mapping

import torch
from torch import Tensor

from commrl.components.layers import AgentLinear, mlp
from commrl.components.part import Part
from commrl.core import keys
from commrl.core.keys import Key

ILLEGAL = -1e9  # an illegal action's score; with -inf, 0 × score would be NaN
MEAN_GAIN = 0.2


class Head(Part):
    """A linear map or a two-layer MLP on several keys, joined along their last axis.

    Args:
        reads: The width of each key that it reads, `[*B, N, width]`.
        writes: The key of its output, `[*B, N, outputs]`.
        outputs: The output's width.
        hidden: The width of a hidden layer with a ReLU; 0 for none.
        agents: `N` gives each agent its own weights; with None they share them.
    """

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
    """A `Head` that writes a continuous action's mean, `ACTION_MEAN`, `[*B, N, actions]`.

    Its output is scaled by 0.2, so that it starts small and moves slowly within `[-1, 1]`.
    """

    def __init__(
        self, reads: Mapping[Key, int], actions: int, hidden: int = 0, agents: int | None = None
    ) -> None:
        super().__init__(reads, keys.ACTION_MEAN, actions, hidden, agents)

    def compute(self, *features: Tensor) -> Tensor:
        return MEAN_GAIN * super().compute(*features)


class StayInBounds(Part):
    """Penalise an action's mean outside `[-1, 1]`, where clipping hides it from the reward.

    Reads `ACTION_MEAN`, `[*B, N, A]`. Writes the summed squared excess as `AUX_LOSS`, `[*B, N, 1]`.
    """

    per_agent = True

    def __init__(self) -> None:
        super().__init__([keys.ACTION_MEAN], [keys.AUX_LOSS])

    def compute(self, mean: Tensor) -> Tensor:
        return (mean.abs() - 1).relu().square().sum(-1, keepdim=True)


class ActionHead(Head):
    """A `Head` with one output for each action, usually `ACTION_VALUE` or `LOGITS`.

    It also reads `ACTION_MASK`, `[*B, N, actions]`, True where legal. In its output, of the same
    shape, an illegal action has the score -1e9 and no gradient.
    """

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
    """Add the key `term` to `key` and write the sum as `key`, such as an inbox to Q-values."""

    per_agent = True

    def __init__(self, key: Key, term: Key) -> None:
        super().__init__([key, term], [key])

    def compute(self, value: Tensor, term: Tensor) -> Tensor:
        return value + term
