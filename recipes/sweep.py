"""Train a whole study: `commrl sweep`, as a function."""

import sys
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from commrl.core.devices import find_device, using_threads
from commrl.core.errors import InputError
from commrl.core.reading import UnreadError
from commrl.core.settings import as_record, override
from commrl.pipelines.config import Config, resolve
from commrl.pipelines.config.resolve import option_of
from commrl.pipelines.files import read_json, write_json
from commrl.pipelines.run import RunFolder
from commrl.pipelines.run.folder import config_from, stored_settings
from commrl.pipelines.run.rehearsal import unread_in_training
from commrl.pipelines.study.cluster import RayPool
from commrl.pipelines.study.folder import (
    STRESS,
    UNSTRESSED,
    StudyFolder,
    current_stress,
    stress_name,
)
from commrl.pipelines.study.local import LocalPool, default_workers, devices_for
from commrl.pipelines.study.plan import Job, Study, read_study
from commrl.pipelines.study.pool import Pool, Work
from commrl.pipelines.study.schedule import run_all
from commrl.recipes import api
from commrl.recipes.catalog import find_recipe

STRESS_EPISODES = 512
MAX_WORKERS = 4096


def sweep(
    file: api.File,
    *,
    out: api.File,
    size: str | None = None,
    workers: int | None = None,
    device: str | None = None,
    ray: str | None = None,
    quiet: bool = False,
) -> dict[str, str]:
    """Train the runs of a study that `out` still lacks: `commrl sweep`.

    Workers import the calling script again, so call this under `if __name__ == "__main__"`.

    Args:
        file: The study's TOML file.
        out: A new folder, or that of an earlier sweep.
        size: One of the study's `[sizes]`; by default, its first.
        workers: The number of runs at once; by default, all that fit.
        device: By default, the study's. "cuda" uses every GPU.
        ray: The address of a Ray cluster to train on.
        quiet: Show no progress.

    Returns:
        The error of each run that failed, by its folder.
    """
    folder = StudyFolder(Path(out).resolve())
    if folder.manifest.exists():
        folder.read_manifest()
    elif not folder.is_free():
        raise InputError(f"{out} is in use and holds no study; choose another --out")
    study = checked_study(file, size, folder)
    configs = [_config_of(job, folder) for job in study.variants]
    jobs = replace(study, variants=_with_possible_stress(study, configs)).jobs()
    pool = pool_for(work, study, configs, workers, device, ray)
    # The pool closes before the lock is released, so that no worker outlasts it.
    with ExitStack() as stack, closing(pool):
        stack.enter_context(folder.locked())
        fields = ("label", "arena", "seed", "folder")
        folder.write_manifest(
            [{k: getattr(j, k) for k in fields} for j in jobs], study.baseline, **study.report
        )
        missing = {j.folder: j for j in jobs if not _is_done(j, folder.path / j.folder)}
        return run_all(pool, list(missing.values()), folder, quiet)


def checked_study(file: api.File, size: str | None, folder: StudyFolder) -> Study:
    """Read a study and dry-run each of its variants, so that none starts unless all can."""
    if (home := str(Path(file).resolve().parent)) not in sys.path:
        sys.path.append(home)

    return read_study(Path(file), size, partial(unread_settings, folder), folder.path)


def unread_settings(
    folder: StudyFolder, config: Config, recipe_file: Path | None, names: set[str]
) -> set[str]:
    """Which of the settings `names` this run would never read. Nothing is written."""
    recipe, run = find_recipe(config, recipe_file), RunFolder(folder.path / "unused")
    config = recipe.typed(config)
    return unread_in_training(config, recipe.parts, recipe.train, run, recipe.to_check(names))


def pool_for(
    task: Work,
    study: Study,
    configs: list[Config],
    workers: int | None,
    device: str | None,
    ray: str | None,
) -> Pool:
    """The workers that will do `task`: local processes, or with `ray` a cluster's."""
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"workers must be from 1 to {MAX_WORKERS}, got {workers}")
    if device is None and len(named := {config.device for config in configs}) > 1:
        raise InputError(f"a study trains on one kind of device, not {' and '.join(sorted(named))}")
    device, threads = device or configs[0].device, max(config.threads for config in configs)
    if ray is not None:
        return RayPool(task, study.home, workers, ray, device, threads)
    find_device(device)
    devices = devices_for(device)
    return LocalPool(task, study.home, workers or default_workers(threads, devices), devices)


def start_or_resume(
    job: Job, folder: Path, device: str, extend_to: int = 0, **options: Any
) -> None:
    """Train a job's run. One that exists with fewer frames than `extend_to` gets that budget."""
    run = RunFolder(folder)
    options["quiet"] = True
    if run.config.exists():
        frames = extend_to if run.read_config()[0].frames < extend_to else None
        api.resume(
            folder, frames=frames, device=device, task=job.task, recipe=job.recipe, **options
        )
        return
    config = config_from(job.record) if job.record else resolve(job.source, job.task, job.settings)
    config = override(config, {"seed": job.seed, "device": device})
    api.start(config, find_recipe(config, job.recipe), run, **options)


def work(job: Job, folder: Path, device: str, seconds: float | None) -> None:
    """Start or continue a job's run, then measure it under stress."""
    run = RunFolder(folder)
    if not read_json(run.summary).get("finished"):
        start_or_resume(job, folder, device, seconds=seconds, group=f"{job.label} on {job.arena}")
    config, recipe = api.open_run(run, job.recipe, job.task, {"device": device})
    scores, episodes = _measured(run), min(STRESS_EPISODES, config.eval.episodes)
    for name, change in _stresses(job, config).items():
        if name not in scores:
            scores[name] = api.scores(run, api.changed(config, change), recipe, episodes=episodes)
            scores[name]["frames"] = read_json(run.summary)["frames"]
    write_json(folder / STRESS, scores)


def _measured(run: RunFolder) -> dict[str, Any]:
    settings = stored_settings(read_json(run.config))
    return current_stress(run.path, read_json(run.summary)["frames"], settings)


def _stresses(job: Job, config: Config) -> dict[str, dict[str, Any]]:
    changes: dict[str, dict[str, Any]] = {UNSTRESSED: {}} if job.stress else {}
    for setting, value in job.stress:
        needed = {"liars.count": config.liars.count or 1} if setting == "liars.kind" else {}
        needed |= {"faults.count": config.faults.count or 1} if setting == "faults.kind" else {}
        changes[stress_name(setting, value)] = needed | {setting: value}
    return changes


def _is_done(job: Job, folder: Path) -> bool:
    run = RunFolder(folder)
    try:
        if not read_json(run.summary).get("finished"):
            return False
        measured = _measured(run)
    except InputError, KeyError:  # its worker will report it
        return False
    return all(stress_name(*stress) in measured for stress in job.stress)


def _config_of(job: Job, folder: StudyFolder) -> Config:
    """The settings that most of its seeds already have, so that a changed default mixes nothing."""
    fresh, stored = resolve(job.source, job.task, job.settings), []
    placed = {"seed": fresh.seed, "device": fresh.device, "threads": fresh.threads}
    for path in sorted((folder.path / job.group).glob("seed-*/config.json")):
        with suppress(InputError):  # its worker will report it
            stored.append(override(RunFolder(path.parent).read_config()[0], placed))
    # Where one was extended by hand, the rest keep the study's budget.
    votes = Counter(map(repr, stored))
    return min(stored, key=lambda config: (-votes[repr(config)], config.frames), default=fresh)


def _with_possible_stress(study: Study, configs: list[Config]) -> list[Job]:
    """Each job without any default stress that it cannot take, such as a liar among teams."""
    jobs, unread = [], {option_of(name) for name, _ in study.variants[0].stress}
    unread = set() if study.default_stress else unread
    for job, config in zip(study.variants, configs, strict=True):
        recipe = find_recipe(config, job.recipe)
        on_cpu = override(recipe.typed(config), {"device": "cpu"})
        changes, possible = _stresses(job, config), []
        for stress in job.stress:
            if stress[0].startswith("own.") and stress[0] not in api.late_settings(on_cpu):
                continue  # it is another method's
            try:
                stressed = api.changed(on_cpu, changes[name := stress_name(*stress)])
                if stressed.liars.learn and stressed.liars != config.liars:
                    raise InputError("it cannot add a learned liar; `commrl attack` trains one")
                asked = unread & {option_of(stress[0])}
                with using_threads(1):
                    unread -= asked - api.unread_when_scored(stressed, recipe, asked)
                possible.append(stress)
            except InputError as error:
                if not study.default_stress:
                    where = f"{job.label} on {job.arena}, under the [stress] {name}"
                    raise InputError(f"{where}: {error}") from None
        jobs.append(replace(job, stress=tuple(possible), record=as_record(config)))
    if unread:
        raise UnreadError(unread, "the study's [stress]")
    return jobs
