"""The figure by which runs are compared."""

import math
from typing import NamedTuple

from commrl.pipelines.report.options import ReportOptions
from commrl.pipelines.report.results import Result, Seeds

# Papers on these tasks add up the agents' returns.
SUMMED_IN = ("foraging", "rware")
LOWEST_IS_BEST = ("length", "bits_per_step", "send_rate", "dead_allies")


class Metric(NamedTuple):
    name: str
    sign: int = 1  # -1 if lower is better

    def of(self, run: Result) -> float:
        """The metric in the run's last evaluation; NaN if it was not logged."""
        return run.scores.get(self.name, run.curves.get(self.name, [math.nan])[-1])

    @property
    def words(self) -> str:
        return self.name.replace("_", " ")


def metric_for(group: dict[str, Seeds], options: ReportOptions) -> Metric:
    runs = [run for seeds in group.values() for run in seeds.values()]
    summed = any(word in runs[0].settings["task"].lower() for word in SUMMED_IN)
    summed &= all(
        "summed_return" in run.curves and "honest_return" not in run.curves for run in runs
    )
    name = options.metric or ("summed_return" if summed else "return")
    lowest = options.best == "lowest" or (options.best == "usual" and name in LOWEST_IS_BEST)
    return Metric(name, -1 if lowest else 1)
