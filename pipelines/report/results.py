"""Reading a folder's runs, grouped by what they compare. Only text files are read."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from commrl.core.errors import InputError
from commrl.core.settings import as_record, flatten
from commrl.pipelines.config import names
from commrl.pipelines.files import read_json
from commrl.pipelines.run.folder import RunFolder, code_of, config_from, stored_settings
from commrl.pipelines.run.metrics import HEADLINE
from commrl.pipelines.study.folder import STRESS, StudyFolder, current_stress

# Runs that differ only in these are seeds of one experiment.
_INCIDENTAL = ("seed", "device", "threads", "log.")
_MAX_SHOWN = 3


@dataclass(frozen=True)
class Result:
    """A finished run. Its score is its last evaluation, never its best."""

    settings: dict[str, Any]
    scores: dict[str, float]
    curves: dict[str, list[float]]
    stress: dict[str, dict[str, Any]]
    repeatable: bool  # its seed decided its episodes
    folder: Path
    messages: dict[str, Any]  # what `commrl analyse` found, if it ran on this checkpoint as it is

    @property
    def return_type(self) -> str:
        team = self.settings["learner"] in names.MIXING_LEARNERS
        return "team" if team else self.settings["pg.returns"]


Seeds = dict[int, Result]


@dataclass
class Results:
    """`groups[arena][label]` holds the finished seeds; `missing` says what became of the rest."""

    groups: dict[str, dict[str, Seeds]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    baseline: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the study's `[report]` table
    # Where a grid was collapsed: the arena, the method, its chosen setting and their number.
    choices: list[tuple[str, str, str, int]] = field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(label for arena in self.groups.values() for label in arena))

    def add(self, arena: str, label: str, result: Result) -> bool:
        seeds = self.groups.setdefault(arena, {}).setdefault(label, {})
        return seeds.setdefault(result.settings["seed"], result) is result


def read_results(path: Path) -> Results:
    """A study's runs, or if `path` is no study, all the runs in or under it."""
    if not path.is_dir():
        raise InputError(f"there is no folder {path}")
    study = StudyFolder(path)
    results = _of_study(study) if study.manifest.exists() else _of_loose_runs(path)
    if not results.groups:
        raise InputError("\n".join([f"{path} holds no finished run", *results.missing[:10]]))
    return results


def _of_study(study: StudyFolder) -> Results:
    manifest = study.read_manifest()
    results, rows = Results(baseline=manifest.get("baseline")), defaultdict(list)
    results.options = manifest.get("report", {})
    for run in manifest["runs"]:
        try:
            arena, label, seed, folder = (str(run[k]) for k in ("arena", "label", "seed", "folder"))
        except KeyError, TypeError:
            raise InputError(f"{study.manifest} is damaged or is not commrl's") from None
        if not (study.path / folder).resolve().is_relative_to(study.path.resolve()):
            raise InputError(f"{study.manifest} names a run outside its folder: {folder!r}")
        name = f"{label} on {arena}, seed {seed}"
        if (error := study.error_file(folder)).is_file():
            cause = error.read_text(encoding="utf-8").strip().rpartition("\n")[2]
            results.missing.append(f"{name} failed: {cause}")
        for result in _read(study.path / folder, name, results, explained=error.is_file()):
            rows[arena, label].append(result)
    for (arena, label), runs in rows.items():
        # One may have been extended, or trained under other defaults. It gets a row of its own.
        unlike = _varying(runs)
        values = [repr([run.settings.get(key) for key in unlike]) for run in runs]
        usual, kinds = max(values, key=values.count), list(dict.fromkeys(values))
        for run, own in zip(runs, values, strict=True):
            other = f"{label} variant={kinds.index(own)}"
            other = _named(label, unlike, run) if len(unlike) <= _MAX_SHOWN else other
            results.add(arena, label if own == usual else other, run)
    return results


def _of_loose_runs(path: Path) -> Results:
    results, kinds = Results(), defaultdict(list)
    for config in sorted(path.rglob("config.json")):
        name = config.parent.relative_to(path.parent).as_posix()
        for result in _read(config.parent, name, results):
            kinds[result.settings["task"], result.settings["method"]].append((name, result))
    for (task, method), runs in kinds.items():
        on_task = [result for (t, _), others in kinds.items() if t == task for _, result in others]
        of_task = [key for key in _varying(on_task) if decides_episodes(key)]
        of_method = [key for key in _varying([result for _, result in runs]) if key not in of_task]
        labels: dict[str, str] = {}
        for name, result in runs:
            values = repr([result.settings.get(key) for key in of_method])
            # With too many differences to list, the label is the first such run's folder.
            listed = _named(method, of_method, result) if len(of_method) <= _MAX_SHOWN else name
            if not results.add(
                _named(task, of_task, result), labels.setdefault(values, listed), result
            ):
                results.missing.append(f"{name} repeats another run's settings and seed")
    return results


def _varying(runs: list[Result]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    # Leave out what only follows another difference: the schedule follows `frames`, and the
    # code's digest follows the recipe's name unless that file was edited.
    varying = [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]
    followers = {"train.schedule_frames"} if "frames" in varying else set()
    recipes = {(run.settings["recipe"], run.settings["code"]) for run in runs}
    followers |= {"code"} if len(dict(recipes)) == len(recipes) else set()
    return [key for key in varying if not key.startswith(_INCIDENTAL) and key not in followers]


def _named(base: str, keys: list[str], run: Result) -> str:
    return " ".join([base, *(f"{key}={run.settings.get(key)}" for key in keys)])


def _read(path: Path, name: str, results: Results, explained: bool = False) -> Iterator[Result]:
    """The run in `path`, or nothing but a line in `results.missing`."""
    folder = RunFolder(path)
    try:
        summary = read_json(folder.summary)
        if not summary.get("finished"):
            if not explained:
                state = "is unfinished" if folder.config.exists() else "has not started"
                results.missing.append(f"{name} {state}")
            return
        record = read_json(folder.config)
        settings = flatten(as_record(config_from(stored_settings(record))))
        settings["recipe"] = record["recipe"]
        with folder.metrics.open(newline="", encoding="utf-8-sig") as file:
            header, *rows = filter(None, csv.reader(file))
        curves = {
            column: [float(cell or math.nan) for cell in cells]
            for column, cells in zip(header, zip(*rows, strict=True), strict=True)
        }
        if "agents" in summary and "summed_return" not in curves:
            curves["summed_return"] = [summary["agents"] * x for x in curves.get("return", ())]
        # Liars are no part of the team that is judged.
        for figure in ("return", "send_rate") if "honest_return" in summary else ():
            summary[figure], curves[figure] = (
                summary[f"honest_{figure}"],
                curves[f"honest_{figure}"],
            )
        summary["success"] = math.nan if summary["success"] is None else summary["success"]
        scores = {key: float(summary[key]) for key in (*HEADLINE, "frames", "episodes")}
        settings["code"] = code_of(folder.recipe) if folder.recipe.is_file() else None
        if not {"frames", "return"} <= curves.keys():
            raise InputError(f"{folder.metrics.name} lacks frames or return")
        stress = current_stress(path, summary["frames"], settings)
        if len(stress) < len(read_json(path / STRESS)):
            results.missing.append(
                f"{name} has trained on since its stress was measured; sweep again"
            )
        messages = read_json(folder.analysis)
        if messages and (messages["frames"], messages["changes"]) != (summary["frames"], {}):
            results.missing.append(
                f"{name} was analysed at another checkpoint, or under changed settings"
            )
            messages = {}
        yield Result(
            settings, scores, curves, stress, summary.get("repeatable", True), path, messages
        )
    except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
        results.missing.append(f"{name} cannot be read: {error}")


def decides_episodes(setting: str) -> bool:
    """Whether it is an option of the task. The kind of action is the learner's choice."""
    return setting.startswith("env.") and setting != "env.commrl_discrete"
