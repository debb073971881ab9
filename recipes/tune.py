"""Give each method of a study the same search for its settings: `commrl tune`, as a function."""

import csv
import hashlib
import json
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from commrl.core.errors import CommrlError, InputError
from commrl.core.extras import require
from commrl.core.reading import UnreadError
from commrl.core.settings import as_record, flatten, override
from commrl.pipelines.config import Config, given_names, resolve
from commrl.pipelines.config.methods import is_file
from commrl.pipelines.config.resolve import option_of
from commrl.pipelines.files import as_csv, replacing, write_json
from commrl.pipelines.run import RunFolder, seeding
from commrl.pipelines.study.folder import StudyFolder
from commrl.pipelines.study.plan import Job, Study, slug
from commrl.pipelines.study.pool import Pool
from commrl.pipelines.study.schedule import run_all
from commrl.pipelines.study.search import Search, read_tuning, usual_space
from commrl.recipes import api, sweep
from commrl.recipes.catalog import find_recipe

FORMAT = 1
AT_ONCE = 4  # trials in a batch; fixed, so that the number of workers changes no result
EARLY = 1 / 3  # of its budget, after which a trial may be pruned
EPISODES = 256


class TuneFolder(StudyFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.marker = self.path / "tune.json"


@dataclass
class _Trial:
    job: Job  # with the whole budget
    settings: dict[str, Any]
    search: Search
    asked: Any  # Optuna's; None for the defaults
    state: str = "running"
    early: float | None = None
    score: float | None = None


def tune(
    file: api.File,
    *,
    out: api.File,
    size: str | None = None,
    trials: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    ray: str | None = None,
    quiet: bool = False,
) -> dict[str, str]:
    """Search for each method's settings, then sweep the winners: `commrl tune`.

    Running it again continues. As with `sweep`, call it under `if __name__ == "__main__"`.

    Args:
        file: The study's TOML file, which may have a `[tune]` table.
        out: A new folder, or that of an earlier search. It gets `trials.csv`, the winners in
            `tuned.toml`, and their runs on the study's seeds under `study/`.
        size: One of the study's `[sizes]`; by default, its first.
        trials: For each method on each task; by default the study's, or 16.
        workers: As in `sweep`.
        device: As in `sweep`.
        ray: As in `sweep`.
        quiet: Show no progress.

    Returns:
        The error of each run of the final sweep that failed, by its folder.
    """
    folder, toml = TuneFolder(Path(out).resolve()), require("tomli_w", extra="tune")
    if not (folder.marker.exists() or folder.is_free()):
        raise InputError(f"{out} is in use and holds no search; choose another --out")
    study = sweep.checked_study(file, size, folder)
    options, asked = read_tuning(study.content.get("tune", {}))
    options = override(options, {} if trials is None else {"trials": trials})
    if set(study.seeds) & set(range(options.seed, options.seed + options.trials)):
        raise InputError("the trials would use some of the study's seeds; change tune.seed")
    configs = list(map(_typed_config, study.variants))
    spaces = [_space(*pair, asked, folder) for pair in zip(study.variants, configs, strict=True)]
    if unread := asked.keys() - {name for space in spaces for name in space}:
        raise UnreadError(unread, "the study")
    searches = [
        (job, config, Search(space, config, options.seed))
        for job, config, space in zip(study.variants, configs, spaces, strict=True)
        if space
    ]
    done: list[_Trial] = []
    pool = sweep.pool_for(_train_trial, study, configs, workers, device, ray)
    with ExitStack() as stack, closing(pool):
        stack.enter_context(folder.locked())
        write_json(folder.marker, {"format": FORMAT})
        for first in range(0, options.trials, AT_ONCE):
            numbers = range(first, min(first + AT_ONCE, options.trials))
            batch = [_trial(*x, number, options.seed) for x in searches for number in numbers]
            _run_trials(batch, pool, folder, quiet)
            done += batch
            _write(folder.path / "trials.csv", _table(done))
    winners = _winners(study, configs, done, folder)
    for job, entry in zip(study.variants, winners["methods"], strict=True):
        name = f"{slug(job.label)}-on-{slug(job.arena)}.toml"
        _write(folder.path / "settings" / name, toml.dumps(entry["settings"]))
    _write(tuned := folder.path / "tuned.toml", toml.dumps(winners))
    placed: dict[str, Any] = {"workers": workers, "device": device, "ray": ray, "quiet": quiet}
    return sweep.sweep(tuned, out=folder.path / "study", **placed)


def _space(job: Job, config: Config, asked: dict[str, Any], folder: TuneFolder) -> dict[str, Any]:
    """The usual ranges but for what the study fixes, and those `asked` for that this run reads."""
    recipe = find_recipe(config, job.recipe)
    with closing(seeding.make_env(on_cpu := override(config, {"device": "cpu"}), 1)) as env:
        usual = usual_space(config, env.task)
        parts = vars(recipe.parts(on_cpu, env)).values()
    if not any(list(part.parameters()) for part in parts if hasattr(part, "parameters")):
        return {}
    known = flatten(as_record(config))
    for name in (name for name in asked if name not in known and not name.startswith("own.")):
        override(config, {name: 0})  # which names the nearest setting
    own = {name for name in asked if name in known}
    own -= sweep.unread_settings(folder, config, job.recipe, own)
    free = {name: given for name, given in usual.items() if name not in job.settings}
    return free | {name: asked[name] for name in sorted(own)}


def _typed_config(job: Job) -> Config:
    """The job's settings, including the `own` ones that its recipe file declares."""
    config = resolve(job.source, job.task, job.settings)
    return find_recipe(config, job.recipe).typed(config)


def _trial(job: Job, config: Config, search: Search, number: int, first_seed: int) -> _Trial:
    """Trial `number` of a search. Trial 0 has the default settings."""
    asked = search.ask() if number else None
    settings = {
        k: float(f"{v:.3g}") if type(v) is float else v
        for k, v in (asked.params if asked else {}).items()
    }
    brief = {"eval.episodes": min(EPISODES, config.eval.episodes), "eval.points": 1}
    brief |= {"seed": first_seed + number, "train.schedule_frames": config.schedule_frames}
    record = as_record(override(config.with_budget(config.frames), settings | brief))
    digest = hashlib.sha256(json.dumps([job.group, record], sort_keys=True).encode()).hexdigest()
    group = f"trials/{slug(job.arena)}/{slug(job.label)}-{digest[:12]}"
    own = replace(job, seed=first_seed + number, group=group, stress=(), record=record)
    return _Trial(own, settings, search, asked)


def _run_trials(batch: list[_Trial], pool: Pool, folder: TuneFolder, quiet: bool) -> None:
    """Train all for a while, and those that are not pruned to their end."""

    def reach(trials: list[_Trial], share: float) -> list[tuple[_Trial, float]]:
        jobs = [_with_budget(trial.job, share) for trial in trials]
        if missing := [job for job in jobs if _score(job, folder) is None]:
            run_all(pool, missing, folder, quiet)
        scored = [(x, _score(job, folder)) for x, job in zip(trials, jobs, strict=True)]
        for trial, score in scored:
            trial.state = "fail" if score is None else trial.state
        return [(trial, score) for trial, score in scored if score is not None]

    for trial, score in reach(batch, EARLY):
        trial.early = score
        if trial.asked and trial.search.should_prune(trial.asked, score):
            trial.state = "pruned"
    for trial, score in reach([x for x in batch if x.state == "running"], 1):
        trial.state, trial.score = "complete", score
    for trial in (trial for trial in batch if trial.asked):
        trial.search.tell(trial.asked, trial.state, trial.score or 0.0)


def _with_budget(job: Job, share: float) -> Job:
    record = job.record or {}
    return replace(job, record=record | {"frames": max(1, round(share * record["frames"]))})


def _score(job: Job, folder: TuneFolder) -> float | None:
    """The honest agents' return as the run finished this budget, if it has."""
    run = RunFolder(folder.path / job.folder)
    rows = (
        csv.DictReader(run.metrics.read_text("utf-8").splitlines()) if run.metrics.exists() else ()
    )
    reached = (row for row in rows if int(row["frames"]) >= (job.record or {})["frames"])
    return next((float(row.get("honest_return") or row["return"]) for row in reached), None)


def _train_trial(job: Job, folder: Path, device: str, seconds: float | None) -> None:
    """In a worker, train a trial up to its present budget."""
    sweep.start_or_resume(job, folder, device, (job.record or {})["frames"], seconds=seconds)


def _winners(
    study: Study, configs: list[Config], trials: list[_Trial], folder: TuneFolder
) -> dict[str, Any]:
    """A study file's content, with each method's best settings on each task."""
    entries, home = [], folder.path
    for job, config in zip(study.variants, configs, strict=True):
        own = [x for x in trials if (x.job.label, x.job.arena) == (job.label, job.arena)]
        finished = [trial for trial in own if trial.score is not None]
        if own and not finished:
            raise CommrlError(
                f"every trial of {job.label} on {job.arena} failed; see {home}/trials"
            )
        best = max(finished, key=lambda trial: trial.score or 0.0).settings if own else {}
        entry = {"method": job.method, "name": job.label, "only": [job.arena]}
        if job.recipe is not None:
            file = Path(os.path.relpath(job.recipe, home)).as_posix()
            entry["method" if is_file(job.method) else "recipe"] = file
        # A study's shared settings need only be read by some of its runs, and these stand alone.
        unread = sweep.unread_settings(folder, config, job.recipe, given_names(job.settings))
        read = {name: x for name, x in job.settings.items() if option_of(name) not in unread}
        entries.append(entry | {"settings": read | best})
    arenas = {job.arena: job.task for job in study.variants}
    kept = {
        key: study.content[key] for key in ("baseline", "stress", "report") if key in study.content
    }
    tasks = [{"task": task, "name": name} for name, task in arenas.items()]
    return {"seeds": study.seeds, "tasks": tasks, "methods": entries} | kept


def _table(trials: list[_Trial]) -> str:
    rows = [
        {"method": x.job.label, "task": x.job.arena, "seed": x.job.seed, "state": x.state}
        | {"early_return": x.early, "return": x.score}
        | x.settings
        for x in trials
    ]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return as_csv([columns, *([row.get(name) for name in columns] for row in rows)])


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        file.write(text.encode())
