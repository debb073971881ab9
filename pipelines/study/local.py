"""Running a study's jobs on this machine, each in a process of its own."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from commrl.core.devices import free_memory, usable_cores
from commrl.pipelines.study.forking import worker_context
from commrl.pipelines.study.plan import Job
from commrl.pipelines.study.pool import Outcome, Work, attempt

BYTES_PER_WORKER = 1_200_000_000  # the largest default run
WORKERS_PER_GPU = 4  # one small network leaves most of a GPU idle


def devices_for(device: str) -> list[str]:
    """Plain `cuda` means every GPU."""
    return [f"cuda:{i}" for i in range(torch.cuda.device_count())] if device == "cuda" else [device]


def default_workers(threads: int, devices: Sequence[str]) -> int:
    """As many as the cores, the memory and any GPUs allow."""
    limits = [usable_cores() // threads, free_memory() // BYTES_PER_WORKER]
    if "cpu" not in devices:
        limits.append(WORKERS_PER_GPU * len(devices))
    return max(1, min(limits))


class LocalPool:
    """Runs up to `size` jobs at once, each in a new process on the least busy device."""

    def __init__(self, work: Work, home: Path, size: int, devices: Sequence[str]) -> None:
        self.size, self._work, self._home, self._devices = size, work, home, devices
        self._running: dict[Any, tuple[Job, Any, str]] = {}
        self._context = worker_context(work.__module__)

    def start(self, job: Job, folder: Path) -> None:
        busy = [device for *_, device in self._running.values()]
        device = min(self._devices, key=busy.count)
        answer, reply = self._context.Pipe(duplex=False)
        arguments = (
            reply,
            self._work,
            job,
            folder,
            self._home,
            device,
            max(1, usable_cores() // self.size),
        )
        process = self._context.Process(target=_serve, args=arguments)
        process.start()
        reply.close()
        # Wait on the pipe, not the process: a SIGTERM to the whole job also kills the fork
        # server, which would have reported the exit.
        self._running[answer] = (job, process, device)

    def wait(self, seconds: float) -> list[tuple[Job, Outcome]]:
        ended = []
        for answer in wait(list(self._running), seconds):
            job, process, _ = self._running.pop(answer)
            outcome = _receive_outcome(answer)
            process.join()
            ended.append(
                (job, outcome or Outcome("died", f"its process ended with {process.exitcode}"))
            )
        return ended

    def close(self) -> None:
        """Ask the workers to save and stop, and wait for them."""
        for answer, (_, process, _) in self._running.items():
            if not answer.poll():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGTERM)
        for answer, (_, process, _) in self._running.items():
            _receive_outcome(answer)
            process.join()


def _receive_outcome(answer: Any) -> Outcome | None:
    try:
        return answer.recv()
    except EOFError:
        return None


def _serve(reply: Any, work: Callable[..., None], *arguments: Any) -> None:
    gc.freeze()
    if hasattr(os, "setsid"):  # so that Ctrl-C reaches it once, through the sweep
        os.setsid()
    threading.Thread(target=_follow_parent, daemon=True).start()
    reply.send(attempt(work, *arguments))


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    signal.raise_signal(signal.SIGTERM)
