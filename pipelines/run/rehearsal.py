"""A dry run, which stores nothing and stops as soon as it knows which settings it reads."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from tensordict import TensorDictBase

from commrl.core.devices import using_threads
from commrl.core.settings import override
from commrl.pipelines.config import Config
from commrl.pipelines.run import seeding
from commrl.pipelines.run.checkpoints import Checkpoints
from commrl.pipelines.run.folder import RunFolder
from commrl.pipelines.run.restoring import Builder
from commrl.pipelines.run.run import Run

STEPS = 4  # of each episode


class _Done(BaseException):
    """Leaves the recipe's loop. It is no `Exception`, so that a recipe cannot swallow it."""


class _Rehearsal(Run):
    def collections(self, collector: Any, **stateful: Any) -> Iterator[TensorDictBase]:
        objects, batches = self._objects(collector, stateful), iter(collector)
        Checkpoints(self.folder, self.config, objects)
        self.policy.fusion = None
        self.policy.captures = False
        self.env.window = self.env.window and min(self.env.window, STEPS)
        if hasattr(collector, "max_steps"):
            collector.max_steps = min(collector.max_steps or STEPS, STEPS)
        while self.reads.unread:
            frames = self.history.frames
            yield from self._iteration(batches, objects)
            if self._can_check_reads(frames):
                break
        raise _Done


def unread_in_training(
    config: Config,
    parts: Builder,
    train: Callable[[Run], None],
    folder: RunFolder,
    given: Collection[str],
) -> set[str]:
    """Which of `given` this run would not read. It fails as the run would, if that cannot start."""
    on_cpu = override(config, {"device": "cpu"})
    with using_threads(1), seeding.borrowed_generators():
        run = _Rehearsal(on_cpu, parts, folder, resume=True, given=given, quiet=True)
        with suppress(_Done), run:
            if run.reads.unread:
                train(run)
    return run.reads.unread
