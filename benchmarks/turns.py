"""Taking turns: how one trainer is timed beside another. It needs only the standard library.

A trainer reads a number of seconds from standard input, trains for at least that long, and prints
`done FRAMES CPU_SECONDS WALL_SECONDS`. It prints one such line at first, when ready, and ends when
its input does.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple


class Turns:
    """The trainer's side. Call it with the frames of each finished iteration."""

    def __init__(self) -> None:
        self._frames, self._seconds, self._began = 0, 0.0, (0.0, 0.0)

    def __call__(self, frames: int) -> None:
        self._frames += frames
        cpu, wall = time.process_time() - self._began[0], time.perf_counter() - self._began[1]
        if wall < self._seconds:
            return
        print("\ndone", self._frames, cpu, wall, flush=True)
        if not (line := sys.stdin.readline()):
            sys.exit()
        self._frames, self._seconds = 0, float(line)
        self._began = time.process_time(), time.perf_counter()


class Speed(NamedTuple):
    per_cpu_second: float
    per_wall_second: float
    start_seconds: float  # of wall time: starting, compiling and one iteration


def race(commands: Sequence[Sequence[str]], seconds: float, turns: int) -> list[Speed]:
    """Median speeds of trainers that run one at a time, in rotation, after a turn to warm up."""
    with ExitStack() as stack:
        trainers, starts = [], []
        for command in commands:
            began = time.perf_counter()
            trainers.append(subprocess.Popen(command, stdin=-1, stdout=-1, text=True))
            _reading(stack.enter_context(trainers[-1]))
            starts.append(time.perf_counter() - began)
        rounds = [[_turn(trainer, seconds) for trainer in trainers] for _ in range(1 + turns)]
    return [
        Speed(*map(statistics.median, zip(*speeds, strict=True)), start)
        for *speeds, start in zip(*rounds[1:], starts, strict=True)
    ]


def together(commands: Sequence[Sequence[str]], seconds: float) -> float:
    """The summed frames per wall second of trainers that all run at once."""
    with ExitStack() as stack:
        opened = (subprocess.Popen(x, stdin=-1, stdout=-1, text=True) for x in commands)
        trainers = list(map(stack.enter_context, opened))
        list(map(_reading, trainers))
        for trainer in trainers:
            print(seconds, file=trainer.stdin, flush=True)
        return sum(frames / wall for frames, _, wall in map(_reading, trainers))


def _turn(trainer: subprocess.Popen, seconds: float) -> tuple[float, float]:
    print(seconds, file=trainer.stdin, flush=True)
    frames, cpu, wall = _reading(trainer)
    return frames / cpu, frames / wall


def _reading(trainer: subprocess.Popen) -> list[float]:
    for line in trainer.stdout:
        if line.startswith("done "):
            return list(map(float, line.split()[1:]))
    raise SystemExit(f"{' '.join(map(str, trainer.args))} ended early")
