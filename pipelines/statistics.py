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


def difference(first: ArrayLike, second: ArrayLike, paired: bool) -> tuple[Estimate, float]:
    """The difference of two means, and its two-sided p-value. Unpaired, the t-test is Welch's."""
    from scipy import special  # slow to import, and not every command needs it

    first, second = np.asarray(first, float), np.asarray(second, float)
    samples = [first - second] if paired else [first, second]
    gap, counts = float(first.mean() - second.mean()), np.array(list(map(len, samples)))
    if counts.min() < 2:
        return Estimate(gap, np.nan, np.nan), np.nan
    squares = np.array([sample.var(ddof=1) for sample in samples]) / counts
    if not squares.any():
        return Estimate(gap, gap, gap), float(gap == 0)
    error, freedom = np.sqrt(squares.sum()), squares.sum() ** 2 / (squares**2 / (counts - 1)).sum()
    half = _t_quantile(freedom) * error
    return Estimate(gap, gap - half, gap + half), float(
        2 * special.stdtr(freedom, -abs(gap) / error)
    )


def holm(p_values: ArrayLike) -> np.ndarray:
    """Holm's adjusted p-values, which bound the chance of any false finding among them."""
    values = np.asarray(p_values, float)
    order, adjusted = values.argsort(), np.empty_like(values)
    left = np.isfinite(values).sum() - np.arange(len(values))  # NaN sorts last, and is no test
    adjusted[order] = np.minimum(1, np.maximum.accumulate(values[order] * left))
    return adjusted


def probability_of_improvement(ours: Sequence[ArrayLike], theirs: Sequence[ArrayLike]) -> Estimate:
    """The chance that a run of ours beats one of theirs, ties as half, averaged over tasks.

    As in rliable, the interval is from percentiles of a bootstrap within each task and side.
    """
    generator, each = np.random.default_rng(0), []
    for one, other in zip(ours, theirs, strict=True):
        wins = (1 + np.sign(np.asarray(one)[:, None] - np.asarray(other))) / 2
        rows, columns = (_weights(count, generator) for count in wins.shape)
        each.append(((rows @ wins) * columns).sum(1))
    return _percentiles(np.mean(each, 0), min(map(np.size, [*ours, *theirs])))


def performance_profile(tasks: Sequence[ArrayLike], levels: np.ndarray) -> Estimate:
    """rliable's run-score distribution: the share of runs above each level, averaged over tasks."""
    generator = np.random.default_rng(0)
    each = [_weights(np.size(runs), generator) @ np.greater.outer(runs, levels) for runs in tasks]
    return _percentiles(np.mean(each, 0), min(map(np.size, tasks)))


def _weights(count: int, generator: np.random.Generator) -> np.ndarray:
    """`[1 + RESAMPLES, count]`: each run's weight in the sample, and then in each resample."""
    equal = np.full(count, 1 / count)
    return np.vstack([equal, generator.multinomial(count, equal, RESAMPLES) / count])


def _percentiles(values: np.ndarray, fewest: int) -> Estimate:
    ends = np.quantile(values[1:], [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
    return Estimate(values[0], *(ends if fewest > 1 else ends * np.nan))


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
