"""What the runs show, and what a reader must know before believing it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from commrl.core.errors import unknown_name
from commrl.pipelines import statistics
from commrl.pipelines.report.metrics import Metric, metric_for
from commrl.pipelines.report.options import ReportOptions
from commrl.pipelines.report.results import Result, Results, Seeds, decides_episodes
from commrl.pipelines.report.selection import select, shown_names, without_settings
from commrl.pipelines.run.metrics import HEADLINE
from commrl.pipelines.statistics import LEVEL, Estimate, mean_interval
from commrl.pipelines.study.folder import variants_of

SEEDS_TO_TELL = 3  # with fewer, no difference gets a verdict
SEEDS_TO_TRUST = 5
WAYS = ("intact", "muted", "shuffled", "cross_play")
MESSAGE_FIGURES = (*WAYS, "influence", "consistency")


@dataclass
class Row:
    """One method (`label`) on one task (`arena`). `difference` is from the baseline's metric."""

    arena: str
    label: str
    seeds: Seeds
    metric: Metric
    baseline: Seeds | None
    difference: Estimate | None = None
    p: float = math.nan  # of that difference, after any correction
    verdict: str = ""
    among_best: bool = True

    @property
    def first(self) -> Result:
        return next(iter(self.seeds.values()))

    @property
    def values(self) -> np.ndarray:
        return np.array(list(map(self.metric.of, self.seeds.values())))

    @property
    def score(self) -> Estimate:
        return mean_interval(self.values)

    @property
    def scores(self) -> dict[str, Estimate]:
        runs = self.seeds.values()
        return {name: mean_interval([run.scores[name] for run in runs]) for name in HEADLINE}

    @property
    def messages(self) -> dict[str, list[float]]:
        """Each of `MESSAGE_FIGURES` that all its seeds have."""
        found = {x: [run.messages.get(x) for run in self.seeds.values()] for x in MESSAGE_FIGURES}
        return {name: values for name, values in found.items() if None not in values}  # type: ignore[misc]


@dataclass
class Analysis:
    """A report's comparisons, a `Row` for each method on each task, under the names shown."""

    rows: list[Row]
    baseline: str | None
    corrected: bool
    choices: list[tuple[str, str, str, int]]
    missing: list[str]
    notes: list[str] = field(default_factory=list)
    # These are by label, for those that are on every task.
    normalised: dict[str, list[np.ndarray]] = field(default_factory=dict)
    overall: dict[str, Estimate] = field(default_factory=dict)  # its interquartile mean
    improvement: dict[str, Estimate] = field(default_factory=dict)  # on the baseline

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(row.label for row in self.rows))

    @property
    def measures(self) -> str:
        return " or ".join(dict.fromkeys(row.metric.words for row in self.rows))

    def by_arena(self) -> dict[str, list[Row]]:
        arenas: dict[str, list[Row]] = {}
        for row in self.rows:
            arenas.setdefault(row.arena, []).append(row)
        return arenas


def analyse(results: Results, options: ReportOptions | None = None) -> Analysis:
    """Compare with the baseline: by default the study's, or else `silent`, if it is shown."""
    options = options or ReportOptions()
    results = select(results, options)
    baseline = _baseline_name(results, options)
    labels, arenas = (
        shown_names("method", results.labels, options),
        shown_names("task", results.groups, options),
    )
    rows = [
        Row(
            arenas[arena],
            labels[label],
            seeds,
            metric_for(group, options),
            _baseline(label, group, baseline),
        )
        for arena, group in results.groups.items()
        for label, seeds in group.items()
    ]
    lacking = [row for row in rows if np.isnan(row.values).any()]
    if len(lacking) == len(rows):
        logged = (
            name for row in rows for name, x in row.first.curves.items() if not math.isnan(x[-1])
        )
        raise unknown_name("metric", rows[0].metric.name, list(dict.fromkeys(logged)))
    analysis = Analysis(
        [row for row in rows if not np.isnan(row.values).any()],
        baseline and shown_names("method", [baseline], options)[baseline],
        options.correction == "holm",
        [(arenas[arena], labels[label], *rest) for arena, label, *rest in results.choices],  # type: ignore[misc]
        results.missing + [f"{x.label} on {x.arena} has no {x.metric.name}" for x in lacking],
    )
    _judge(analysis.rows, analysis.corrected)
    for compared in analysis.by_arena().values():
        _mark_best(compared, analysis.corrected)
    _aggregate(analysis)
    analysis.notes += _notes(analysis)
    return analysis


def _baseline_name(results: Results, options: ReportOptions) -> str | None:
    for name in filter(None, (options.baseline, results.baseline, "silent")):
        shown = without_settings(name) if options.choose_on else name
        if variants_of(shown, results.labels):
            return shown
        if name is options.baseline:
            raise unknown_name("baseline", name, results.labels)
    return None


def _baseline(label: str, group: dict[str, Seeds], name: str | None) -> Seeds | None:
    """Where a grid varied the baseline, the variant at the same point as `label`."""
    if not name:
        return None
    for variant in variants_of(name, group):
        if set(variant.removeprefix(name).split()) <= set(label.split()):
            return group[variant]
    return None


def _compared(row: Row, others: Seeds) -> tuple[Estimate | None, float]:
    """Over the seeds that met the same episodes. With too few, the p-value is NaN."""
    shared = [
        (run, others[seed])
        for seed, run in row.seeds.items()
        if seed in others and _episodes(run) == _episodes(others[seed])
    ]
    if not shared:
        return None, math.nan
    ours, theirs = (list(map(row.metric.of, side)) for side in zip(*shared, strict=True))
    paired = all(run.repeatable for pair in shared for run in pair)
    difference, p = statistics.difference(ours, theirs, paired)
    return difference, p if len(shared) >= SEEDS_TO_TELL else math.nan


def _adjusted(p_values: list[float], corrected: bool) -> list[float]:
    return statistics.holm(p_values).tolist() if corrected else p_values


def _judge(rows: list[Row], corrected: bool) -> None:
    for row in rows:
        if row.baseline is row.seeds:
            row.verdict = "baseline"
        elif row.baseline and not np.isnan(list(map(row.metric.of, row.baseline.values()))).any():
            row.difference, row.p = _compared(row, row.baseline)
            row.verdict = "too few seeds" if row.difference else "no shared episodes"
    for row, p in zip(rows, _adjusted([row.p for row in rows], corrected), strict=True):
        if row.difference and not math.isnan(p):
            direction = "better" if row.metric.sign * row.difference.value > 0 else "worse"
            row.p, row.verdict = p, direction if p < 1 - LEVEL else "cannot tell"


def _mark_best(rows: list[Row], corrected: bool) -> None:
    best = max(rows, key=lambda row: row.metric.sign * row.score.value)
    rest = [row for row in rows if row is not best]
    p_values = _adjusted([_compared(row, best.seeds)[1] for row in rest], corrected)
    for row, p in zip(rest, p_values, strict=True):
        row.among_best = not p < 1 - LEVEL


def _episodes(run: Result) -> tuple:
    """With the seed, what decides the episodes of a run's last evaluation."""
    task = {k: v for k, v in run.settings.items() if k == "task" or decides_episodes(k)}
    task.pop("env.commrl_format_1", None)
    return task, run.scores["episodes"], run.settings["device"].partition(":")[0]


def _aggregate(analysis: Analysis) -> None:
    arenas = analysis.by_arena().values()
    scaled: dict[str, list[np.ndarray]] = {label: [] for label in analysis.labels}
    for rows in arenas:
        pooled = np.concatenate([row.metric.sign * row.values for row in rows])
        for row in rows:
            scaled[row.label].append(
                (row.metric.sign * row.values - pooled.min()) / (np.ptp(pooled) or 1)
            )
    for label in (label for label, tasks in scaled.items() if len(tasks) == len(arenas)):
        analysis.normalised[label] = scaled[label]
        overall = statistics.stratified_interquartile_mean(scaled[label])
        analysis.overall[label] = Estimate(*np.clip(overall, 0, 1))
        rows = [row for row in analysis.rows if row.label == label]
        if all(row.difference for row in rows):
            ours = [row.metric.sign * row.values for row in rows]
            theirs = [
                [x.metric.sign * x.metric.of(run) for run in (x.baseline or {}).values()]
                for x in rows
            ]
            analysis.improvement[label] = statistics.probability_of_improvement(ours, theirs)


def _notes(analysis: Analysis) -> Iterator[str]:
    arenas: dict[str, list[str]] = {}
    for arena, compared in analysis.by_arena().items():
        for note in _caveats(compared):
            arenas.setdefault(note, []).append(arena)
    for note, where in arenas.items():
        everywhere = len(where) == len(analysis.by_arena()) > 1
        yield f"{'Every task' if everywhere else _few(where)}: {note}"
    if analysis.baseline and (
        alone := [f"{x.label} on {x.arena}" for x in analysis.rows if not x.verdict]
    ):
        yield f"No run of {analysis.baseline} is at the same point as {_few(alone)}."
    if left_out := [label for label in analysis.labels if label not in analysis.overall]:
        yield f"Not on every task, so not in the overall score: {_few(left_out)}."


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
        "the runs differ in budget": _budget,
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


def _budget(run: Result) -> str:
    grew = run.settings.get("max_frames")
    return f"{round(run.scores['frames'], -5) if grew else run.settings['frames']:,.0f} frames"


def _few(items: list[str], separator: str = ", ", most: int = 6) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest
