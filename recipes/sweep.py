"""Train a whole study: `commrl sweep`, as a function."""

import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from commrl.core.devices import find_device, using_threads
from commrl.core.errors import InputError
from commrl.core.settings import override
from commrl.pipelines.config import Config, resolve
from commrl.pipelines.files import read_json, write_json
from commrl.pipelines.policy.link import connect
from commrl.pipelines.run import Run, RunFolder, seeding
from commrl.pipelines.study.cluster import RayPool
from commrl.pipelines.study.folder import STRESS, UNSTRESSED, StudyFolder, stress_name
from commrl.pipelines.study.local import LocalPool, default_workers, devices_for
from commrl.pipelines.study.plan import DEFAULT_STRESS, Job, Study, read_study
from commrl.pipelines.study.pool import Pool
from commrl.pipelines.study.schedule import run_all
from commrl.recipes import api
from commrl.recipes.catalog import Recipe, find_recipe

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
    """Train what `out` still lacks of the study in `file`. Return each failed run's error.

    Workers import the calling script again, so call this under `if __name__ == "__main__"`.
    """
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"workers must be from 1 to {MAX_WORKERS}, got {workers}")
    study, folder = read_study(Path(file), size), StudyFolder(Path(out).resolve())
    if folder.manifest.exists():
        folder.read_manifest()
    elif not folder.is_free():
        raise InputError(f"{out} is in use and holds no study; choose another --out")
    checked = [_checked(job, study, folder) for job in study.variants]
    configs, jobs = [x for x, _ in checked], replace(study, variants=[j for _, j in checked]).jobs()
    if device is None and len(named := {config.device for config in configs}) > 1:
        raise InputError(f"a study trains on one kind of device, not {' and '.join(sorted(named))}")
    device, threads = device or configs[0].device, max(config.threads for config in configs)
    with ExitStack() as stack:
        pool: Pool
        if ray is None:
            find_device(device)
            devices = devices_for(device)
            pool = LocalPool(
                work, study.home, workers or default_workers(threads, devices), devices
            )
        else:
            pool = RayPool(work, study.home, workers, ray, device, threads)
        with closing(pool):  # before the lock is released, so that no worker outlasts it
            stack.enter_context(folder.locked())
            fields = ("label", "arena", "seed", "folder")
            folder.write_manifest(
                [{k: getattr(j, k) for k in fields} for j in jobs], study.baseline
            )
            missing = {j.folder: j for j in jobs if not _is_done(j, folder.path / j.folder)}
            return run_all(pool, list(missing.values()), folder, quiet)


def work(job: Job, folder: Path, device: str, seconds: float | None) -> None:
    """Start or continue a job's run, then measure it under stress."""
    run = RunFolder(folder)
    options: dict[str, Any] = {"recipe": job.recipe, "quiet": True, "seconds": seconds}
    if not run.config.exists():
        settings = job.settings | {"seed": job.seed, "device": device}
        api.train(job.method, job.task, settings, out=folder, **options)
    elif not read_json(run.summary).get("finished"):
        api.resume(folder, device=device, task=job.task, **options)
    config, scores = run.read_config()[0], read_json(folder / STRESS)
    episodes = min(STRESS_EPISODES, config.eval.episodes)
    for name, change in _stresses(job, config).items():
        if name not in scores:
            scores[name] = api.evaluate(
                folder, change, episodes=episodes, device=device, recipe=job.recipe, task=job.task
            )
    write_json(folder / STRESS, scores)


def _stresses(job: Job, config: Config) -> dict[str, dict[str, Any]]:
    changes: dict[str, dict[str, Any]] = {UNSTRESSED: {}} if job.stress else {}
    for setting, value in job.stress:
        lying = {"liars.count": config.liars.count or 1} if setting == "liars.kind" else {}
        changes[stress_name(setting, value)] = lying | {setting: value}
    return changes


def _is_done(job: Job, folder: Path) -> bool:
    try:
        summary, measured = read_json(RunFolder(folder).summary), read_json(folder / STRESS)
    except InputError:  # its worker will report it
        return False
    return bool(summary.get("finished")) and all(stress_name(*s) in measured for s in job.stress)


def _checked(job: Job, study: Study, folder: StudyFolder) -> tuple[Config, Job]:
    """Build all that a job will, without training, so that nothing starts unless all can.

    It comes back without any default stress that it cannot take, such as a liar among teams.
    """
    if str(study.home) not in sys.path:
        sys.path.append(str(study.home))
    where, possible = f"{job.label} on {job.arena}", []
    with using_threads(1), seeding.borrowed_generators():
        try:
            config = resolve(job.method, job.task, job.settings)
            on_cpu, recipe = override(config, {"device": "cpu"}), find_recipe(config, job.recipe)
            Run(on_cpu, recipe.parts, RunFolder(folder.path / job.folder), resume=True)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        changes = _stresses(job, config)
        for stress in job.stress:
            try:
                _build_stressed(on_cpu, recipe, changes[name := stress_name(*stress)])
                possible.append(stress)
            except InputError as error:
                if job.stress != DEFAULT_STRESS:
                    raise InputError(f"{where}, under the [stress] {name}: {error}") from None
    return config, replace(job, stress=tuple(possible))


def _build_stressed(config: Config, recipe: Recipe, change: dict[str, Any]) -> None:
    stressed = api.changed(config, change)
    if stressed.liars.learn and stressed.liars != config.liars:
        raise InputError("it cannot add a learned liar; `commrl attack` trains one")
    task = seeding.make_env(stressed, 1)
    connect(recipe.parts(stressed, task), stressed, task)
