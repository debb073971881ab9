"""A study's runs and curves as pandas tables."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from commrl.pipelines.report.analysis import MESSAGE_FIGURES
from commrl.pipelines.report.results import read_results


class Tables(NamedTuple):
    """Two data frames. Both start with the columns `task`, `method` and `seed`.

    Attributes:
        runs: A row for each run, with its last figures, any analysis, its folder and its settings.
        curves: A row for each evaluation of each run.
    """

    runs: pd.DataFrame
    curves: pd.DataFrame


def tables(folder: str | Path) -> Tables:
    """Read the finished runs of a study, or of any folder of runs, as pandas tables."""
    runs, curves = [], []
    for arena, group in read_results(Path(folder)).groups.items():
        for label, seeds in group.items():
            for seed, run in seeds.items():
                named = {"task": arena, "method": label, "seed": seed}
                last = {name: curve[-1] for name, curve in run.curves.items()} | run.scores
                last |= {
                    name: run.messages[name] for name in MESSAGE_FIGURES if name in run.messages
                }
                settings = {f"settings.{name}": value for name, value in run.settings.items()}
                runs.append(named | last | {"folder": str(run.folder)} | settings)
                curves.append(pd.DataFrame(named | run.curves))
    return Tables(pd.DataFrame(runs), pd.concat(curves, ignore_index=True))
