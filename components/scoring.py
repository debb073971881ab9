"""Strictly proper scoring rules: a report's expected score is highest when it is the belief."""

import math
from typing import Literal

from torch import Tensor

Rule = Literal["log", "quadratic", "spherical"]

CLIP = 0.01  # keeps the log score of a confident, wrong report finite


def bernoulli_score(rule: Rule, chance: Tensor) -> Tensor:
    """The score of a report that gave this `chance` to the bit that came up."""
    if rule == "log":
        return chance.clamp(CLIP, 1 - CLIP).log()
    return _from_density(rule, chance, chance.square() + (1 - chance).square())


def gaussian_score(rule: Rule, mean: Tensor, precision: Tensor, outcome: Tensor) -> Tensor:
    """The score of the report N(mean, 1 / precision) when `outcome` came up."""
    log_density = 0.5 * ((precision / (2 * math.pi)).log() - precision * (outcome - mean).square())
    if rule == "log":
        return log_density
    return _from_density(rule, log_density.exp(), (precision / (4 * math.pi)).sqrt())


def _from_density(rule: Rule, at_outcome: Tensor, squared_norm: Tensor) -> Tensor:
    if rule == "quadratic":
        return 2 * at_outcome - squared_norm
    return at_outcome / squared_norm.sqrt()
