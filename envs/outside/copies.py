"""Many copies of a game: in this process, or shared out among worker processes."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import IO, Any

import psutil

from commrl.core.errors import CommrlError, TaskError
from commrl.envs.outside.finding import Source, as_task_error
from commrl.envs.outside.game import Game
from commrl.envs.outside.games import game_for
from commrl.envs.outside.rng import IsolatedRNG

CLOSING_SECONDS = 10.0
# For each copy concerned, the arguments of one call.
Calls = Mapping[int, tuple[Any, ...]]


class Copies:
    """Copies of a game in this process, each made at its first call. `timeout` is per call."""

    def __init__(self, source: Source, timeout: float | None) -> None:
        self._source, self._timeout = source, timeout
        self._games: dict[int, Game] = {}
        weakref.finalize(self, _close_games, self._games)

    def close(self) -> None:
        _close_games(self._games)

    def call(self, method: str, calls: Calls) -> dict[int, Any]:
        """Call `method` on each copy in `calls`, and return the results by the copy's index."""
        results = {}
        with as_task_error(self._source.name, f"{method}()"), _alarm(self._timeout) as restart:
            for row, arguments in calls.items():
                restart()
                if row not in self._games:
                    with IsolatedRNG(*arguments):  # a copy's first call is a reset, with its seed
                        self._games[row] = game_for(self._source, self._source.make())
                results[row] = getattr(self._games[row], method)(*arguments)
        return results


class Workers:
    """Like `Copies`, with copy i in worker process i mod `count`. Workers end with this one."""

    def __init__(self, source: Source, timeout: float, count: int) -> None:
        self._source, self._timeout, self._count = source, timeout, count
        self._workers: dict[int, tuple[subprocess.Popen, queue.SimpleQueue]] = {}
        weakref.finalize(self, _close_workers, self._workers)

    def close(self) -> None:
        _close_workers(self._workers)

    def call(self, method: str, calls: Calls) -> dict[int, Any]:
        shares: dict[int, dict[int, Any]] = {}
        for row, arguments in calls.items():
            shares.setdefault(row % self._count, {})[row] = arguments
        results, where = {}, f"{self._source.name}, in {method}()"
        try:
            for index, share in shares.items():
                if index not in self._workers:
                    self._workers[index] = self._started()
                with contextlib.suppress(OSError):  # a dead worker is reported below
                    send(self._workers[index][0].stdin, (method, share))
            for index, share in shares.items():
                process, answers = self._workers[index]
                for row in share:
                    if (answer := answers.get(timeout=self._timeout)) is None:
                        raise TaskError(f"{where}: its process ended with status {process.wait()}")
                    if isinstance(answer, CommrlError):
                        raise answer
                    (results[row],) = answer
        except BaseException as error:
            self.close()  # unread answers would be taken for those of the next call
            if isinstance(error, queue.Empty):
                raise TaskError(f"{where}: {_overdue(self._timeout)}") from None
            raise
        return results

    def _started(self) -> tuple[subprocess.Popen, queue.SimpleQueue]:
        # In its own process session it gets no Ctrl-C, so the run can finish its step and save.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "commrl.envs.outside.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        send(process.stdin, self._source)
        answers: queue.SimpleQueue = queue.SimpleQueue()
        threading.Thread(target=relay, args=(process.stdout, answers), daemon=True).start()
        return process, answers


def send(pipe: IO[bytes] | None, message: Any) -> None:
    """Write one pickled message to a pipe."""
    assert pipe is not None
    pipe.write(pickle.dumps(message))
    pipe.flush()


def relay(pipe: IO[bytes], inbox: queue.SimpleQueue) -> None:
    """Move messages from `pipe` to `inbox`, and add None once the other end has closed."""
    with pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            inbox.put(pickle.load(pipe))
    inbox.put(None)


def end_with_children(pid: int) -> None:
    """Kill a worker and all that it launched, such as a game."""
    with contextlib.suppress(ProcessLookupError, PermissionError, psutil.NoSuchProcess):
        if hasattr(os, "killpg"):
            os.killpg(pid, signal.SIGKILL)
        else:
            for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
                process.kill()


def _close_games(games: dict[int, Game]) -> None:
    while games:
        with contextlib.suppress(Exception):  # one that fails must not keep the rest open
            games.popitem()[1].close()


def _close_workers(workers: dict[int, tuple[Any, Any]]) -> None:
    for process, _ in workers.values():
        with contextlib.suppress(OSError):
            process.stdin.close()
    deadline = time.monotonic() + CLOSING_SECONDS
    while workers:
        process, _ = workers.popitem()[1]
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        end_with_children(process.pid)
        process.wait()


def _overdue(seconds: float | None) -> str:
    return f"no answer within {seconds:g} s; if it needs longer, raise --env.timeout"


@contextlib.contextmanager
def _alarm(seconds: float | None) -> Iterator[Any]:
    """Yield a function that restarts a timer, which interrupts a call that hangs."""
    usable = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    if not (seconds and usable) or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield lambda: None
        return

    def ring(*_: Any) -> None:
        raise TaskError(_overdue(seconds))

    before = signal.signal(signal.SIGALRM, ring)
    try:
        yield lambda: signal.setitimer(signal.ITIMER_REAL, seconds)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before or signal.SIG_DFL)
