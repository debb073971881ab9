"""Copies of a game as one batched task."""

import time
from contextlib import closing
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor

from commrl.core.devices import usable_cores
from commrl.envs.outside.base import OutsideTask, require_limits
from commrl.envs.outside.copies import Calls, Copies, Workers
from commrl.envs.outside.description import Description
from commrl.envs.outside.finding import Source, is_importable
from commrl.envs.outside.game import Game, blank
from commrl.envs.outside.options import AdapterOptions
from commrl.envs.outside.trying import Trial, try_out
from commrl.envs.tasks.base import Scene, World

SLOW_STEP = 1e-3  # seconds; messages to a worker cost about a tenth of this
STARTING = 5.0  # seconds that workers take to start, so they wait until steps have cost as much
EVALUATED_COPIES = 64


class SerialTask(OutsideTask):
    """Copies of a game that has no batch, stepped one after another.

    If its steps turn out to be slow, it moves to worker processes at the next full reset.
    """

    reused_in_evaluation, batched = True, False

    def __init__(
        self, source: Source, options: AdapterOptions, device: torch.device, sample: Game
    ) -> None:
        self._sample = sample
        super().__init__(source, options, device)
        self.eval_batch = None if sample.slow else EVALUATED_COPIES
        self._copies: Copies | Workers = Copies(self.source, options.timeout)
        self._seconds, self._steps = 0.0, 0

    def describe(self) -> tuple[Description, Trial]:
        self._sample.close()
        if self._sample.slow:
            self.source = replace(self.source, draws_globally=False)
            return self._sample.description, Trial(self._sample.description.limit, repeatable=False)
        timeout = self.options.timeout
        # If the user asked for workers, even the trial episodes run outside this process.
        copies = (
            Workers(self.source, timeout, 1)
            if self.options.workers
            else Copies(self.source, timeout)
        )

        def call(row: int, method: str, *arguments: object) -> Any:
            return copies.call(method, {row: arguments})[row]

        with closing(copies):
            trial = try_out(
                call, lambda: require_limits(call(0, "findings")[0]), self.options.horizon
            )
            found, drew = call(0, "findings")
        self.source = replace(self.source, state_size=found.state_size, draws_globally=drew)
        return found, trial

    def for_evaluation(self) -> SerialTask:
        """Use new copies if state carried between episodes could change the result."""
        return self if self.repeatable or self._sample.slow else self.clone()

    def clone(self) -> Self:
        clone = super().clone()
        clone._copies = Copies(self.source, self.options.timeout)
        return clone

    def close(self) -> None:
        super().close()
        self._copies.close()

    def reset_simulator(self, count: int, generator: Generator) -> dict[str, Any]:
        if (
            isinstance(self._copies, Copies)
            and self.chosen is None
            and (n := self._worker_count(count))
        ):
            self._copies.close()
            self._copies = Workers(self.source, self.options.timeout, n)
        seeds = self.seeds(count, generator)
        return self._outputs("reset", {row: (seeds[row],) for row in self.rows(count)}, count)

    def step_simulator(self, world: World, action: Tensor) -> dict[str, Any]:
        actions, over = action.cpu().numpy(), (world["terminated"] | world["truncated"]).tolist()
        calls = {row: (actions[row],) for row in self.rows(len(action)) if not over[row]}
        began = time.perf_counter()
        outputs = self._outputs("step", calls, len(action))
        self._seconds += time.perf_counter() - began
        self._steps += len(calls)
        return outputs | {name: outputs[name] | world[name] for name in ("terminated", "truncated")}

    def scene(self, world: World, action: Tensor | None) -> Scene:
        return Scene.of_picture(self._copies.call("render", {0: ()})[0])

    def _worker_count(self, count: int) -> int:
        """The number of worker processes for `count` copies, or 0 to stay in this process."""
        if self.options.workers is not None:
            return int(self.options.workers)
        if not is_importable(self.source.name):
            return 0
        if self._sample.slow:  # it waits on a game in another process, so cores are no limit
            return max(count, usable_cores())
        slow = self._seconds > max(SLOW_STEP * self._steps, STARTING)
        return usable_cores() if slow and min(count, usable_cores()) > 1 else 0

    def _outputs(self, method: str, calls: Calls, count: int) -> dict[str, Any]:
        answers: dict[int, Any] = self._copies.call(method, calls)
        idle = blank(self.description)
        rows = [answers.get(row, idle) for row in range(count)]
        stacked = {name: np.array([row[name] for row in rows]) for name in idle}
        numbers = [row.get("numbers", {}) for row in rows]
        return {name: torch.from_numpy(x).to(self.device) for name, x in stacked.items()} | {
            "numbers": {
                name: torch.tensor([x.get(name, np.nan) for x in numbers], device=self.device)
                for name in dict.fromkeys(name for reported in numbers for name in reported)
            }
        }
