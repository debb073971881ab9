"""Findings as tables to print."""

from collections.abc import Mapping
from typing import Any

from commrl.pipelines.report.analysis import MESSAGE_FIGURES, WAYS
from commrl.pipelines.report.tables import Table, interval
from commrl.pipelines.statistics import Estimate


def of_run(found: Mapping[str, Any]) -> list[Table]:
    returns = [["messages", "return", "change"]]
    for way in (way for way in WAYS if way in found):
        returns.append([way.replace("_", "-"), _cell(found, way), _cell(found, f"{way}_change")])
    for sender, muted in enumerate(found["muted_sender"]):
        returns.append(
            [f"sender {sender} muted", _cell(muted, "return"), _cell(muted, "return_change")]
        )
    bits = [["", "bits", "control, taken off"]]
    for name, words in {
        "influence": "causal influence",
        "consistency": "speaker consistency",
    }.items():
        bits.append([words, _cell(found, name), _cell(found, f"{name}_control")])
    probes = [["read from the messages", "measure", "held out", "control"]]
    for name, probe in found["probes"].items():
        probes.append([name, probe["measure"], _cell(probe, "score"), _cell(probe, "control")])
    return [table for table in (returns, bits, probes) if len(table) > 1]


def by_run(each: Mapping[str, Mapping[str, Any]]) -> Table:
    table = [["run", *(name.replace("_", "-") for name in MESSAGE_FIGURES)]]
    for run, found in each.items():
        table.append([run, *(_cell({name: found.get(name)}, name) for name in MESSAGE_FIGURES)])
    return table


def _cell(found: Mapping[str, Any], name: str) -> str:
    low, high = found.get(f"{name}_interval") or (float("nan"),) * 2
    return "" if found.get(name) is None else interval(Estimate(found[name], low, high))
