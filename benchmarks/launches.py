"""The operations in one iteration of a GPU's run, counted on a CPU that is taken for one.

python benchmarks/launches.py METHOD TASK [NAME=VALUE ...]

Each is about one kernel, but a compiled rule or step, which is several, is not seen.
"""

import logging
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

from our_turns import endless
from tensordict import TensorDictBase

from commrl.core import devices
from commrl.core.internals import TorchDispatchMode
from commrl.pipelines.run import Run, RunFolder
from commrl.pipelines.speed import capture
from commrl.recipes.catalog import find_recipe

WARM_UP = 4
counts: Counter[str] = Counter()
inside = []


class Counting(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or "empty" in func.__name__):
            counts["operations inside graphs" if inside else "operations outside graphs"] += 1
        return func(*args, **(kwargs or {}))


def record(call: Any, *unused: Any) -> Any:
    def replay() -> Any:
        counts["graphs"] += 1
        inside.append(call)
        return (call(), inside.pop())[0]

    return replay


class Counted(Run):
    def collections(self, collector: Any, **stateful: Any) -> Iterator[TensorDictBase]:
        batches = super().collections(collector, **stateful)
        for _ in range(WARM_UP):
            yield next(batches)
        with Counting():
            counts.clear()
            episodes = next(batches)
            yield episodes
        print(*(f"{count:,} {name}" for name, count in counts.items()), sep="\n")
        sys.exit()


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    devices.HOSTS.clear()
    capture.record = record
    method, task, *words = sys.argv[1:]
    config = endless(method, task, words)
    recipe = find_recipe(config)
    with (
        tempfile.TemporaryDirectory() as out,
        Counted(config, recipe.parts, RunFolder(out), quiet=True) as run,
    ):
        recipe.train(run)
