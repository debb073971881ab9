"""95% intervals. Between methods a seed is the unit, since one run's episodes share its luck."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

LEVEL = 0.95
RESAMPLES = 4000


class Estimate(NamedTuple):
    """Numbers, or arrays of one shape. `low` and `high` are NaN where there is no interval."""

    value: Any
    low: Any
    high: Any


def mean_interval(samples: ArrayLike) -> Estimate:
    """The mean over the first axis, with Student's t interval."""
    values = np.asarray(samples, float)
    mean, count = values.mean(0), len(values)
    if count < 2:
        return Estimate(mean, mean * np.nan, mean * np.nan)
    half = _t_quantile(count - 1) * values.std(0, ddof=1) / np.sqrt(count)
    return Estimate(mean, mean - half, mean + half)


def welch_interval(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """The difference of two means, for samples that are not paired."""
    difference, counts = np.mean(first) - np.mean(second), np.array([len(first), len(second)])
    if counts.min() < 2:
        return Estimate(difference, np.nan, np.nan)
    squares = np.array([np.var(first, ddof=1), np.var(second, ddof=1)]) / counts
    freedom = squares.sum() ** 2 / (squares**2 / (counts - 1)).sum() if squares.any() else 1
    half = _t_quantile(freedom) * np.sqrt(squares.sum())
    return Estimate(difference, difference - half, difference + half)


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half, along the last axis."""
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(-1)


def stratified_interquartile_mean(tasks: Sequence[ArrayLike]) -> Estimate:
    """The interquartile mean of all tasks' runs, with a bootstrap over the seeds within each.

    The bootstrap gives only the standard error, for Student's t. Its own percentiles cannot leave
    the range of the scores, and with three seeds would cover the truth 7 times in 10.
    """
    scores = [np.asarray(task, float) for task in tasks]
    value, fewest = interquartile_mean(np.concatenate(scores)), min(map(len, scores))
    if fewest < 2:
        return Estimate(value, np.nan, np.nan)
    generator = np.random.default_rng(0)
    drawn = np.hstack([generator.choice(task, (RESAMPLES, len(task))) for task in scores])
    freedom = sum(len(task) - 1 for task in scores)
    error = interquartile_mean(drawn).std() * np.sqrt(fewest / (fewest - 1))
    half = _t_quantile(freedom) * error
    return Estimate(value, value - half, value + half)


def _t_quantile(freedom: float) -> float:
    from scipy import special  # slow to import, and not every command needs it

    return special.stdtrit(freedom, (1 + LEVEL) / 2)
