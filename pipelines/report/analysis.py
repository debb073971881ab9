"""What the runs show, and what a reader must know before believing it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from commrl.core.errors import unknown_name
from commrl.pipelines.report.results import Result, Results, Seeds
from commrl.pipelines.run.metrics import HEADLINE
from commrl.pipelines.statistics import (
    Estimate,
    mean_interval,
    stratified_interquartile_mean,
    welch_interval,
)
from commrl.pipelines.study.folder import variants_of

SEEDS_TO_TELL = 3  # with fewer, no difference gets a verdict
SEEDS_TO_TRUST = 5


@dataclass(frozen=True)
class Row:
    """One label on one arena. `difference` is its return less the baseline's, seed by seed."""

    arena: str
    label: str
    seeds: Seeds
    scores: dict[str, Estimate]
    difference: Estimate | None
    verdict: str

    @property
    def first(self) -> Result:
        return next(iter(self.seeds.values()))


@dataclass(frozen=True)
class Analysis:
    rows: list[Row]
    overall: dict[str, Estimate]  # by label: the interquartile mean of normalised returns
    baseline: str | None
    notes: list[str]
    missing: list[str]

    def by_arena(self) -> dict[str, list[Row]]:
        arenas: dict[str, list[Row]] = {}
        for row in self.rows:
            arenas.setdefault(row.arena, []).append(row)
        return arenas


def analyse(results: Results, baseline: str | None = None) -> Analysis:
    """Compare with `baseline`: by default the study's, or else `silent` if it was run."""
    labels = results.labels
    if baseline is not None and not variants_of(baseline, labels):
        raise unknown_name("baseline", baseline, labels)
    baseline = baseline or results.baseline or ("silent" if variants_of("silent", labels) else None)
    rows = [
        Row(
            arena, label, seeds, _scores(seeds), *_against(seeds, _baseline(label, group, baseline))
        )
        for arena, group in results.groups.items()
        for label, seeds in group.items()
    ]
    overall = _overall(results)
    analysis = Analysis(rows, overall, baseline, [], results.missing)
    for arena, compared in analysis.by_arena().items():
        analysis.notes.extend(f"{arena}: {note}" for note in _caveats(compared))
    if alone := [f"{row.label} on {row.arena}" for row in rows if baseline and not row.verdict]:
        analysis.notes.append(f"No run of {baseline} is at the same point as {_few(alone)}.")
    if left_out := [label for label in labels if label not in overall]:
        analysis.notes.append(f"Not on every task, so not in the overall score: {_few(left_out)}.")
    return analysis


def _baseline(label: str, group: dict[str, Seeds], name: str | None) -> Seeds | None:
    """Where a grid varied the baseline, the variant at the same point as `label`."""
    if not name:
        return None
    for variant in variants_of(name, group):
        if set(variant.removeprefix(name).split()) <= set(label.split()):
            return group[variant]
    return None


def _scores(seeds: Seeds) -> dict[str, Estimate]:
    table = mean_interval([[run.scores[name] for name in HEADLINE] for run in seeds.values()])
    return {name: Estimate(*column) for name, *column in zip(HEADLINE, *table, strict=True)}


def _against(seeds: Seeds, baseline: Seeds | None) -> tuple[Estimate | None, str]:
    if baseline is None or baseline is seeds:
        return None, "baseline" if baseline else ""
    shared = [
        (run, baseline[seed])
        for seed, run in seeds.items()
        if seed in baseline and _episodes(run) == _episodes(baseline[seed])
    ]
    if not shared:
        return None, "no shared episodes"
    ours, theirs = ([run.scores["return"] for run in side] for side in zip(*shared, strict=True))
    paired = all(run.repeatable for pair in shared for run in pair)
    difference = (
        mean_interval(np.subtract(ours, theirs)) if paired else welch_interval(ours, theirs)
    )
    if len(shared) < SEEDS_TO_TELL:
        return difference, "too few seeds"
    return (
        difference,
        "better" if difference.low > 0 else "worse" if difference.high < 0 else "cannot tell",
    )


def _episodes(run: Result) -> tuple:
    """With the seed, what decides the episodes of a run's last evaluation."""
    task = {k: v for k, v in run.settings.items() if k == "task" or k.startswith("env.")}
    task.pop("env.commrl_format_1", None)
    return task, run.scores["episodes"], run.settings["device"].partition(":")[0]


def _overall(results: Results) -> dict[str, Estimate]:
    normalised: dict[str, list[np.ndarray]] = {label: [] for label in results.labels}
    for group in results.groups.values():
        returns = {k: np.array([r.scores["return"] for r in v.values()]) for k, v in group.items()}
        pooled = np.concatenate(list(returns.values()))
        for label, values in returns.items():
            normalised[label].append((values - pooled.min()) / (np.ptp(pooled) or 1))
    return {
        label: stratified_interquartile_mean(tasks)
        for label, tasks in normalised.items()
        if len(tasks) == len(results.groups)
    }


def _caveats(rows: list[Row]) -> Iterator[str]:
    if few := [
        f"{row.label} ({len(row.seeds)})" for row in rows if len(row.seeds) < SEEDS_TO_TRUST
    ]:
        yield f"too few seeds to tell small differences; use {SEEDS_TO_TRUST} or more: {_few(few)}."
    if not all(run.repeatable for row in rows for run in row.seeds.values()):
        yield "seeds do not decide this task's episodes, so its differences are not paired."
    if lied_to := [row.label for row in rows if "honest_return" in row.first.curves]:
        yield f"return and send rate are the honest agents' alone for {_few(lied_to)}."
    differing = {
        "the runs differ in budget": lambda run: f"{run.settings['frames']:,} frames",
        "the runs learn from different returns, which can matter more than the method": (
            lambda run: run.return_type
        ),
    }
    for note, describe in differing.items():
        kinds: dict[str, dict[str, None]] = {}
        for row in rows:
            for run in row.seeds.values():
                kinds.setdefault(describe(run), {})[row.label] = None
        if len(kinds) > 1:
            yield f"{note}: {_few([f'{k} for {_few(list(v))}' for k, v in kinds.items()], '; ')}."


def _few(items: list[str], separator: str = ", ", most: int = 6) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest
