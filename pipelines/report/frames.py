"""A study's runs and curves as pandas tables."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from commrl.pipelines.report.analysis import MESSAGE_FIGURES
from commrl.pipelines.report.results import read_results


class Tables(NamedTuple):
    """Both start with the columns `task`, `method` and `seed`, as a report names them."""

    runs: pd.DataFrame  # a row for each: its last figures, any analysis, its folder and settings
    curves: pd.DataFrame  # a row for each evaluation of each run


def tables(folder: str | Path) -> Tables:
    """The finished runs of a study, or of any folder."""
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
