"""Training speed and peak memory for each task and learner. Run it on an otherwise idle machine.

python benchmarks/speed.py [tasks | wide] [--seconds 4] [--device cpu]
"""

import argparse
import contextlib
import logging
import multiprocessing
import resource
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from tensordict import TensorDictBase

from commrl import envs
from commrl.core import keys
from commrl.pipelines.config import names, resolve
from commrl.pipelines.run import Run, RunFolder, evaluate, evaluation
from commrl.pipelines.run.run import Interrupted
from commrl.recipes.catalog import find_recipe

# Predator-Prey's modes differ only in their reward.
TASKS = [task for task in envs.TASKS if not task.endswith(("-competitive", "-cooperative"))]
# IC3Net's network, with its batch of about 8,000 frames.
WIDE = {"learner": "reinforce", "model.memory": "lstm", "model.width": 128, "train.envs": 400}


class TimedRun(Run):
    """A real run that stops itself after `seconds` of CPU time, with its replay buffer full."""

    seconds: float
    speeds: list[float]

    def collections(self, collector: Any, **stateful: Any) -> Iterator[TensorDictBase]:
        self.speeds, began, last = [], 0.0, 0.0
        for episodes in super().collections(collector, **stateful):
            if last:
                self.speeds.append(int(episodes[keys.VALID].sum()) / (time.process_time() - last))
            elif (buffer := stateful.get("buffer")) is not None:
                while len(buffer) < self.config.q.buffer:
                    buffer.extend(episodes)
            last = time.process_time()
            began = began or last
            if last - began > self.seconds and len(self.speeds) >= 3:
                signal.raise_signal(signal.SIGINT)
            yield episodes


def measure(
    method: str, task: str, settings: dict[str, Any], seconds: float
) -> tuple[float, float]:
    """Median frames per CPU-second of a collection with its updates, and peak gigabytes.

    The peak includes a checkpoint and an evaluation.
    """
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    config = resolve(method, task, settings, {"frames": 10**12, "log.checkpoint_seconds": 1e9})
    recipe = find_recipe(config)
    with tempfile.TemporaryDirectory() as out:
        run = TimedRun(config, recipe.parts, RunFolder(out), quiet=True)
        run.seconds = seconds
        with run, contextlib.suppress(Interrupted):
            recipe.train(run)
        evaluate(run.policy, config, evaluation.BATCH, seed=0)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return statistics.median(run.speeds), peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["tasks", "wide"])
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    # A new process for each cell, so that each has its own peak.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:

        def cell(method: str, task: str, settings: dict[str, Any]) -> str:
            job = (method, task, settings | {"device": args.device}, args.seconds)
            speed, peak = pool.apply(measure, job)
            return f"{round(speed, -2):,.0f} ({peak:.2f} GB)"

        if "tasks" in args.tables:
            print("| `immac` on |", " | ".join(f"`{name}`" for name in names.LEARNERS), "|")
            print("|---" * (len(names.LEARNERS) + 1) + "|")
            for task in TASKS:
                cells = [cell("immac", task, {"learner": name}) for name in names.LEARNERS]
                print(f"| `{task}` |", " | ".join(cells), "|", flush=True)
        if "wide" in args.tables:
            print("\n| LSTM 128, REINFORCE | `predator-prey/easy` |\n|---|---|")
            for method, settings in [("gin", {}), ("ic3net", {"preset": "paper"}), ("silent", {})]:
                figures = cell(method, "predator-prey/easy", WIDE | settings)
                print(f"| `{method}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
