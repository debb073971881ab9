"""Train a whole study: `commrl sweep`, as a function."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from commrl.core.devices import find_device, using_threads
from commrl.core.errors import InputError
from commrl.core.settings import override
from commrl.pipelines.config import Config, resolve
from commrl.pipelines.policy.link import connect
from commrl.pipelines.run import Run, RunFolder, seeding
from commrl.pipelines.run.folder import write_json
from commrl.pipelines.study.cluster import RayPool
from commrl.pipelines.study.folder import STRESS, UNSTRESSED, StudyFolder, read_json, stress_name
from commrl.pipelines.study.local import LocalPool, default_workers, devices_for
from commrl.pipelines.study.plan import Job, Study, read_study
from commrl.pipelines.study.pool import Pool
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
    configs = [_checked(job, study, folder) for job in study.variants]
    if device is None and len(named := {config.device for config in configs}) > 1:
        raise InputError(f"a study trains on one kind of device, not {' and '.join(sorted(named))}")
    device, threads = device or configs[0].device, max(config.threads for config in configs)
    pool: Pool
    if ray is None:
        find_device(device)
        devices = devices_for(device)
        pool = LocalPool(work, study.home, workers or default_workers(threads, devices), devices)
    else:
        pool = RayPool(work, study.home, workers, ray, device, threads)
    jobs = study.jobs()
    with folder.locked(), closing(pool):
        fields = ("label", "arena", "seed", "folder")
        folder.write_manifest([{k: getattr(j, k) for k in fields} for j in jobs], study.baseline)
        missing = {job.folder: job for job in jobs if not _is_done(job, folder.path / job.folder)}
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


def _checked(job: Job, study: Study, folder: StudyFolder) -> Config:
    """Build all that a job will, without training, so that nothing starts unless all can."""
    if str(study.home) not in sys.path:
        sys.path.append(str(study.home))
    where = f"{job.label} on {job.arena}"
    try:
        config = resolve(job.method, job.task, job.settings)
        on_cpu = override(config, {"device": "cpu"})
        parts = find_recipe(config, job.recipe).parts
        with using_threads(1), seeding.borrowed_generators():
            Run(on_cpu, parts, RunFolder(folder.path / job.folder), resume=True)
            for name, change in _stresses(job, config).items():
                where = f"{job.label} on {job.arena}, under the [stress] {name}"
                stressed = api.changed(on_cpu, change)
                if stressed.liars.learn and stressed.liars != config.liars:
                    raise InputError("it cannot add a learned liar; `commrl attack` trains one")
                task = seeding.make_env(stressed, 1)
                connect(parts(stressed, task), stressed, task)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return config
