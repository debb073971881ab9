"""IMMAC's default importance: how far what an agent sees is from what its listeners expect."""

import torch
from torch import Tensor

from commrl.components.part import Part
from commrl.core import keys
from commrl.core.keys import Key

LAST = (keys.AGENTS, "last_features")
EXPECTED = (keys.AGENTS, "expected_features")  # as an offset from their mean

RIDGE = 0.01  # as a share of the features' mean variance
# No feature counts as steadier than this share of the average, or a constant one would dominate.
VARIANCE_FLOOR = 0.02


class NewsScorer(Part):
    """Write `importance` `[*B, N, 1]`: the error of a listener's forecast of the agent's features.

    The listener knows the features x of the last step at which the agent spoke, and extrapolates
    them by `x - μ ← (x - μ) A` at each step since. As a life starts, its forecast is μ. Importance
    is the mean over features of the squared error, each in units of its usual one-step error.

    So a rare event is news, and so is a drift from what was last sent. Routine noise is less so,
    and a clock not at all. `adapt` fits μ, A and the units to recent steps by ridge regression. No
    reward is read and no gradient passes. The policy needs a gate, whose decisions this follows.

    Args:
        width: The number of features.
        features: Their key, `[*B, N, width]`. A learned layer on the observation serves best, since
            it stresses what the task depends on and does not repeat what the agent has heard.
    """

    replayed = True
    mean: Tensor
    transition: Tensor
    precision: Tensor
    bound: Tensor

    def __init__(self, width: int, features: Key = keys.EMBEDDING) -> None:
        state: dict[Key, int] = {LAST: width, EXPECTED: width, keys.SPOKE: 1}
        super().__init__([features, *state], [keys.IMPORTANCE, LAST, EXPECTED], state)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("transition", torch.eye(width))
        self.register_buffer("precision", torch.ones(width))
        self.register_buffer("bound", torch.ones(width))

    def compute(
        self, features: Tensor, last: Tensor, expected: Tensor, spoke: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        features = features.detach()
        expected = expected.lerp(last - self.mean, spoke) @ self.transition
        # The fitted dynamics need not be stable, and a silence may be long.
        expected = expected.minimum(self.bound).maximum(-self.bound)
        error = features - self.mean - expected
        return (error.square() * self.precision).mean(-1, keepdim=True), features, expected

    def adapt(self, features: Tensor, last: Tensor, *unused: Tensor) -> None:
        self.mean.copy_(features.mean(0))
        follows = last.any(-1, keepdim=True)  # carried state is all zeros as a life starts
        now, before = features - self.mean, (last - self.mean) * follows
        gram = before.T @ before
        gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-9)
        self.transition.copy_(torch.linalg.solve(gram, before.T @ now))
        variance = (now - before @ self.transition).square().mean(0)
        self.precision.copy_(1 / (variance + VARIANCE_FLOOR * variance.mean() + 1e-12))
        self.bound.copy_(now.abs().amax(0))
