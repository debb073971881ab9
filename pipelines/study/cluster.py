"""Running a study's jobs on a Ray cluster that shares no disk with this machine.

A task trains a run for a short while and sends its files back, and the next task continues from
them. Resuming is exact, so the result is a local run's, and a lost worker costs one slice.
"""

import os
import socket
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from commrl.core.errors import CommrlError, InputError
from commrl.core.extras import require
from commrl.pipelines.files import replacing
from commrl.pipelines.run.folder import RunFolder
from commrl.pipelines.study.local import BYTES_PER_WORKER, WORKERS_PER_GPU
from commrl.pipelines.study.plan import Job
from commrl.pipelines.study.pool import Outcome, Work, attempt

SLICE_SECONDS = 120.0
Files = dict[str, bytes]


class RayPool:
    """Runs jobs on the Ray cluster at `address`, in slices of `SLICE_SECONDS`."""

    def __init__(
        self, work: Work, home: Path, size: int | None, address: str, device: str, threads: int
    ) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # Under `uv run`, Ray would upload the whole working directory.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        _require_listener(address)
        self._ray = ray = require("ray", extra="ray")
        try:
            ray.init(address, logging_level="ERROR", log_to_driver=False)
        except (ray.exceptions.RayError, RuntimeError) as error:
            raise CommrlError(f"cannot join the Ray cluster at {address}: {error}") from None
        gpus = 0 if device == "cpu" else 1 / WORKERS_PER_GPU
        self._needs = {"CPU": threads, "GPU": gpus, "memory": BYTES_PER_WORKER}
        self._work, self._home, self._limit = work, home, size
        self._device = device.partition(":")[0]  # Ray shows a task only its own GPU
        # A process for each slice, so that nothing of one user's module outlives its run.
        shares = {"num_cpus": threads, "num_gpus": gpus, "memory": BYTES_PER_WORKER}
        self._task = ray.remote(**shares, max_calls=1, max_retries=0)(_slice)
        self._running: dict[Any, tuple[Job, Path]] = {}
        if not self._capacity():
            print(
                f"the cluster has no room for a run yet, which needs {self._needs}", file=sys.stderr
            )

    @property
    def size(self) -> int:
        """What the cluster can run now, and one more, which lets it scale up."""
        return self._limit or self._capacity() + 1

    def _capacity(self) -> int:
        """How many runs the cluster can hold at once. Each must fit on one node."""
        return sum(
            int(min(node["Resources"].get(k, 0) // need for k, need in self._needs.items() if need))
            for node in self._ray.nodes()
            if node["Alive"]
        )

    def start(self, job: Job, folder: Path) -> None:
        code = _read(self._home, self._home.glob("*.py"))
        sent = job
        if job.recipe is not None:
            beside = _read(job.recipe.parent, [job.recipe, *job.recipe.parent.glob("*.py")])
            code |= {f"recipe/{name}": content for name, content in beside.items()}
            sent = replace(job, recipe=Path("recipe", job.recipe.name))
        files = _read(folder, folder.rglob("*"))
        task = self._task.remote(
            self._work, sent, code, files, self._device, int(self._needs["CPU"]), SLICE_SECONDS
        )
        self._running[task] = (job, folder)

    def wait(self, seconds: float) -> list[tuple[Job, Outcome]]:
        errors, ended = self._ray.exceptions, []
        for task in self._ray.wait(list(self._running), timeout=seconds)[0]:
            job, folder = self._running.pop(task)
            try:
                outcome, files = self._ray.get(task)
                with RunFolder(folder).locked():
                    _write(folder, files)
            except (errors.RayTaskError, CommrlError) as error:
                outcome = Outcome("failed", str(error))
            except errors.RayError as error:
                outcome = Outcome("died", str(error))
            ended.append((job, outcome))
        return ended

    def close(self) -> None:
        self._ray.shutdown()


def _require_listener(address: str) -> None:
    """Fail at once on a wrong address, which Ray itself would retry for minutes."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"a Ray address is HOST:PORT, ray://HOST:PORT or auto; got {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address} ({error})") from None


def _slice(
    work: Work, job: Job, code: Files, files: Files, device: str, cores: int, seconds: float
) -> tuple[Outcome, Files]:
    with tempfile.TemporaryDirectory() as scratch:
        home, folder = Path(scratch, "code"), Path(scratch, "run")
        _write(home, code)
        _write(folder, files)
        job = replace(job, recipe=job.recipe and home / job.recipe)
        return attempt(work, job, folder, home, device, cores, seconds), _read(
            folder, folder.rglob("*")
        )


def _read(root: Path, paths: Iterable[Path]) -> Files:
    kept = (path for path in paths if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in kept}


def _write(root: Path, files: Files) -> None:
    # Cut short at any file, this still leaves a run that resumes, and none that seems finished.
    order = {"config.json": 0, "checkpoint/state.npz": 1, "summary.json": 3}
    for name in sorted(files, key=lambda name: order.get(name, 2)):
        path = root / name
        if not path.resolve().is_relative_to(root.resolve()):
            raise CommrlError(f"a worker sent a file outside its run: {name!r}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(files[name])
