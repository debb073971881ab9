"""Training speed at usual and at tenfold sizes. Run it on an otherwise idle machine.

python benchmarks/speed.py [methods | learners | tasks | channels | teams] [--compile] [--device D]

Cells are thousands of agents' steps per CPU-second, so a flat row means that cost is linear.
"""

import argparse
import contextlib
import gc
import logging
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from our_turns import ENDLESS
from tensordict import TensorDictBase

from commrl.core import keys
from commrl.core.errors import InputError
from commrl.pipelines.config import names, resolve
from commrl.pipelines.run import Run, RunFolder
from commrl.recipes import METHODS
from commrl.recipes.catalog import find_recipe

# Each task at its usual size, then with ten times the agents, then the steps. None: it cannot be.
SIZES: dict[str, list[dict[str, Any] | None]] = {
    "beacon": [{}, {"agents": 40}, {"horizon": 80}],
    "blocker": [{}, None, {"horizon": 400}],
    "spread": [{}, None, {"horizon": 500}],
    "predator-prey/easy": [{}, {"predators": 30, "size": 7}, {"horizon": 200, "size": 7}],
    "traffic-junction/easy": [{}, {"slots": 50}, {"horizon": 200}],
    "combat/3m": [{}, {"allies": "30 marine", "enemies": "30 marine"}, None],
    "vmas/navigation": [{"n_agents": 2}, {"n_agents": 20}, {"n_agents": 2, "horizon": 1000}],
    "pettingzoo/mpe2.simple_spread_v4": [{}, {"N": 30}, {"max_cycles": 250}],
}
LINKS = [
    {"channel.loss": 0.2},
    {"channel.loss": 0.2, "channel.burst": 3},
    {"channel.delay": 2},
    {"channel.noise": 0.1},
    {"channel.range": 2},
    {"channel.graph": "ring"},
    {"channel.bits": 4},
    {"channel.codebook": 6},
    {"channel.budget": 2},
    {"liars.count": 1},
    {"defence.reliability": True},
    {"defence.average": "median"},
]
TASK, ENVS, TEAMS = "predator-prey/easy", 16, (4, 16, 64, 256)
BASE = {"learner": "ippo", "train.envs": ENVS, "q.buffer": 64, "train.max_steps": None}


class Timed(Exception):
    """Ends a run with its speed."""


class TimedRun(Run):
    def collections(self, collector: Any, **stateful: Any) -> Iterator[TensorDictBase]:
        speeds, marks = [], []
        for episodes in super().collections(collector, **stateful):
            marks.append(time.process_time())
            if marks[1:]:
                steps = int(episodes[keys.VALID].sum()) * self.env.n_agents
                speeds.append(steps / (marks[-1] - marks[-2]))
            if marks[-1] - marks[0] > 0.3:
                raise Timed(statistics.median(speeds))
            yield episodes


def measure(method: str, task: str, *settings: dict[str, Any]) -> str:
    """Over a real run's first collections, each with its updates."""
    with tempfile.TemporaryDirectory() as out, contextlib.suppress(InputError):
        config = resolve(method, task, ENDLESS, BASE, *settings)
        recipe = find_recipe(config)
        try:
            with TimedRun(config, recipe.parts, RunFolder(out), quiet=True) as run:
                recipe.train(run)
        except Timed as timed:
            return f"{timed.args[0] / 1000:.3g}"
    return "refused"


def rows(table: str) -> Iterator[tuple[str, str, str, list[dict[str, Any] | None]]]:
    """A row's name, method and task, and each cell's settings."""

    def sized(task: str, settings: dict[str, Any]) -> list[dict[str, Any] | None]:
        usual, *larger = (None if env is None else settings | {"env": env} for env in SIZES[task])
        return [usual, usual and usual | {"train.envs": 10 * ENVS, "q.batch": 320}, *larger]

    for method in METHODS if table in ("methods", "teams") else ():
        if table == "methods":
            yield method, method, TASK, sized(TASK, {})
        else:
            yield method, method, "beacon", [{"env.agents": count} for count in TEAMS]
    for learner in names.LEARNERS if table == "learners" else ():
        yield learner, "immac", TASK, sized(TASK, {"learner": learner})
    for task in SIZES if table == "tasks" else ():
        yield task, "immac", task, sized(task, {})
    for link in LINKS if table == "channels" else ():
        name = " ".join(f"{key}={value}" for key, value in link.items())
        yield name, "commnet", TASK, sized(TASK, link)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = ["methods", "learners", "tasks", "channels", "teams"]
    parser.add_argument("tables", nargs="*", default=tables)
    parser.add_argument(
        "--compile", action="store_true", help="as long runs do; 40 s a cell at first"
    )
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    gc.freeze()
    shared = {"device": args.device, "train.compile": args.compile}
    for table in args.tables:
        headings = ["usual", "10× envs", "10× agents", "10× steps"]
        headings = [f"{count} agents" for count in TEAMS] if table == "teams" else headings
        print(f"\n| {table} |", " | ".join(headings), "|\n" + "|---" * 5 + "|")
        for name, method, task, cells in rows(table):
            # A new process for each row, so that none inherits another's heap.
            with multiprocessing.get_context("fork").Pool(1) as pool:
                speeds = [
                    pool.apply(measure, (method, task, x, shared)) if x else "" for x in cells
                ]
            print(f"| `{name}` |", " | ".join(speeds), "|", flush=True)


if __name__ == "__main__":
    main()
