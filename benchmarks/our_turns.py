"""A real commrl run that takes turns: python our_turns.py METHOD TASK [NAME=VALUE ...]."""

import logging
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from tensordict import TensorDictBase
from turns import Turns

from commrl.core import keys
from commrl.core.settings import Flag
from commrl.pipelines.config import Config, resolve
from commrl.pipelines.run import Run, RunFolder
from commrl.recipes.catalog import find_recipe

# Schedules span a usual run. Peers neither evaluate nor save while they are timed.
ENDLESS = {
    "frames": 10**12,
    "train.schedule_frames": 2_000_000,
    "eval": {"points": 1, "curve_episodes": 1},
    "log.checkpoint_seconds": 1e9,
}


def endless(method: str, task: str, words: list[str]) -> Config:
    """`words` are NAME=VALUE, and are read as a command's flags are."""
    pairs = (word.split("=") for word in words)
    return resolve(method, task, ENDLESS, {name: Flag(value) for name, value in pairs})


class TakingTurns(Run):
    def collections(self, collector: Any, **stateful: Any) -> Iterator[TensorDictBase]:
        turns = Turns()
        for episodes in super().collections(collector, **stateful):
            yield episodes
            turns(int(episodes[keys.VALID].sum()))


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    method, task, *words = sys.argv[1:]
    config = endless(method, task, words)
    recipe = find_recipe(config, method if method.endswith(".py") else None)
    with (
        tempfile.TemporaryDirectory() as out,
        TakingTurns(config, recipe.parts, RunFolder(out), quiet=True) as run,
    ):
        recipe.train(run)
