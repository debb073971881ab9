"""The runs that an author chose, under the names that they gave."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from commrl.core.errors import InputError, unknown_name
from commrl.pipelines.report.metrics import Metric, metric_for
from commrl.pipelines.report.options import ReportOptions
from commrl.pipelines.report.results import Results, Seeds
from commrl.pipelines.study.folder import variants_of


def select(results: Results, options: ReportOptions) -> Results:
    """Names in `options` are those that the runs have, whatever they are renamed to."""
    chosen = replace(results, groups={}, choices=[])
    labels = _named("method", options.methods, results.labels)
    for arena in _named("task", options.tasks, results.groups):
        group = {
            label: results.groups[arena][label]
            for label in labels
            if label in results.groups[arena]
        }
        if group and options.choose_on:
            group = _collapsed(arena, group, metric_for(group, options), options.choose_on, chosen)
        if group:
            chosen.groups[arena] = group
    if not chosen.groups:
        raise InputError("none of the chosen methods was run on the chosen tasks")
    known = [*results.labels, *map(without_settings, results.labels), *results.groups]
    for name in (options.rename or {}).keys() - set(known):
        raise unknown_name("name to rename", name, known)
    return chosen


def without_settings(label: str) -> str:
    """`immac`, for `immac gate.rate=0.1`."""
    return label.partition("=")[0].rpartition(" ")[0] or label if "=" in label else label


def _named(kind: str, wanted: Sequence[str], known: Collection[str]) -> list[str]:
    for name in wanted:
        if not variants_of(name, known):
            raise unknown_name(kind, name, known)
    return list(dict.fromkeys(x for name in wanted for x in variants_of(name, known))) or list(
        known
    )


def _collapsed(
    arena: str, group: dict[str, Seeds], metric: Metric, seeds: Sequence[int], into: Results
) -> dict[str, Seeds]:
    """Each method at its best setting on `seeds`, with its other seeds."""

    def score(label: str) -> float:
        if absent := [seed for seed in seeds if seed not in group[label]]:
            raise InputError(f"{label} on {arena} has no finished seed {absent[0]} to choose on")
        return np.nan_to_num(
            np.mean([metric.sign * metric.of(group[label][s]) for s in seeds]), nan=-np.inf
        )

    collapsed = {}
    for method in dict.fromkeys(map(without_settings, group)):
        variants = [label for label in group if without_settings(label) == method]
        best = max(variants, key=score) if len(variants) > 1 else variants[0]
        collapsed[method] = {seed: run for seed, run in group[best].items() if seed not in seeds}
        if not collapsed[method]:
            raise InputError(f"{best} on {arena} has no seed left to report; choose on fewer")
        if len(variants) > 1:
            into.choices.append((arena, method, best.removeprefix(method).strip(), len(variants)))
    return collapsed


def shown_names(kind: str, names: Iterable[str], options: ReportOptions) -> dict[str, str]:
    """A method's new name also serves its variants."""
    rename, shown = options.rename or {}, {}
    for name in names:
        stem = without_settings(name)
        shown[name] = rename.get(name, rename.get(stem, stem) + name.removeprefix(stem))
    if len(set(shown.values())) < len(shown):
        raise InputError(f"report.rename gives one name to more than one {kind}")
    return shown
