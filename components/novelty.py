"""The IMMAC paper's importance: how badly a trained network predicts a frozen random one (RND)."""

import torch
from torch import Tensor

from commrl.components.layers import ObservationLinear, mlp
from commrl.components.part import Chain, Part
from commrl.core import keys
from commrl.core.compact import Observation
from commrl.core.keys import Key

ERROR = (keys.AGENTS, "prediction_error")


class PredictionError(Part):
    """Write `|f(o) - g(o)|²`, averaged over outputs, and the same as the loss that trains `g`."""

    per_agent = True

    def __init__(self, obs_size: int, width: int, lr: float, weight_decay: float) -> None:
        super().__init__([keys.OBSERVATION], [ERROR, keys.AUX_LOSS])
        self.target = mlp(ObservationLinear(obs_size, width), width).requires_grad_(False)
        self.predictor = mlp(ObservationLinear(obs_size, width), width, width)
        self.optimizer_options = {"lr": lr, "weight_decay": weight_decay}

    def compute(self, observation: Observation) -> tuple[Tensor, Tensor]:
        error = (self.target(observation) - self.predictor(observation)).square().mean(-1, True)
        return error, error


class Importance(Part):
    """Take the error as the importance. No gradient passes, so no task loss reaches RND."""

    replayed = True

    def __init__(self) -> None:
        super().__init__([ERROR], [keys.IMPORTANCE])

    def compute(self, error: Tensor) -> Tensor:
        return error.detach()


class RNDScorer(Chain):
    """Write `importance` `[*B, N, 1]`: the novelty of `observation`, by RND.

    In random network distillation (RND), novelty is the error of a trained network in predicting a
    frozen random one. No gradient passes through it. The predictor learns from the same error,
    written as `aux_loss`.

    Args:
        obs_size: The size of an observation.
        width: The size of both networks' layers.
        lr: The learning rate of the predictor's own AdamW.
        weight_decay: Makes the predictor forget what it rarely sees, so rare events stay novel.
    """

    def __init__(
        self,
        obs_size: int,
        width: int = 32,
        lr: float = 1e-3,
        weight_decay: float = 1.0,
    ) -> None:
        super().__init__(PredictionError(obs_size, width, lr, weight_decay), Importance())


class Standardised(Part):
    """Base of the parts that need importance's recent mean and standard deviation."""

    replayed = True
    mean: Tensor
    deviation: Tensor

    def __init__(self, writes: Key) -> None:
        super().__init__([keys.IMPORTANCE], [writes])
        self.register_buffer("mean", torch.tensor(0.0))
        self.register_buffer("deviation", torch.tensor(1.0))

    def adapt(self, importance: Tensor) -> None:
        deviation, mean = torch.std_mean(importance, correction=0)
        self.mean.copy_(mean)
        # If all scores were equal, dividing by their deviation would blow up the next that differs.
        self.deviation.copy_(deviation.maximum(1e-3 * mean.abs() + 1e-12))


class Salience(Standardised):
    """Write `salience`: `importance` standardised by recent steps, over `temperature`.

    Both are `[*B, N, 1]`. Raw scores may be far too small, or too large, for a softmax.
    """

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__(keys.SALIENCE)
        self.temperature = temperature

    def compute(self, importance: Tensor) -> Tensor:
        return (importance - self.mean) / (self.temperature * self.deviation)


class Curiosity(Standardised):
    """Write a `bonus` `[*B, N, 1]`: `weight` times `importance` over its root mean square."""

    def __init__(self, weight: float) -> None:
        super().__init__(keys.BONUS)
        self.weight = weight

    def compute(self, importance: Tensor) -> Tensor:
        return importance * (self.weight / self.mean.hypot(self.deviation))
