"""What a run has done so far, and the files that show it."""

import os
import time
import uuid
from contextlib import suppress
from typing import Any

import psutil
from torch import Tensor

from commrl.pipelines.config import Config
from commrl.pipelines.files import replacing, unless_held_open
from commrl.pipelines.run import curves
from commrl.pipelines.run.budget import Budget
from commrl.pipelines.run.folder import RunFolder
from commrl.pipelines.run.metrics import Tally

Clocks = tuple[float, float]  # wall and CPU


def clocks() -> Clocks:
    """The CPU time includes that of child processes, such as a task's workers or the compiler."""
    times, children = os.times(), 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            children += sum(child.cpu_times()[:4])
    ended = times.children_user + times.children_system
    return time.perf_counter(), time.process_time() + children + ended


class History:
    """Frames, time spent and one row per evaluation. It is part of every checkpoint."""

    def __init__(self, config: Config, started: Clocks) -> None:
        self.config, self._started = config, started
        self.run_id = uuid.uuid4().hex[:12]
        self.frames, self.budget = 0, Budget(config)
        self.rows: list[dict[str, Any]] = []
        self.findings: list[str] = []  # on the last evaluation
        self.training = Tally()  # since the last row
        # Thresholds as refitted for the last evaluation, by state_dict name; None until then.
        self.settled: dict[str, Tensor] | None = None
        self._earlier: Clocks = (0.0, 0.0)
        self._frames_at_start = 0
        self._drawn = 0  # how many rows `curves.png` shows

    @property
    def finished(self) -> bool:
        return self.frames >= self.budget.frames

    def add_row(self, scores: dict[str, Any], episodes: int) -> dict[str, Any]:
        training = {f"train/{name}": mean for name, mean in self.training.means().items()}
        self.rows.append({"frames": self.frames, "episodes": episodes} | scores | training)
        self.training = Tally()
        return self.rows[-1]

    def summary(self) -> dict[str, Any]:
        """The last evaluation, and the time that the run has taken over all its starts."""
        scores = {k: v for k, v in self.rows[-1].items() if not k.startswith("train/")}
        wall, cpu = self._seconds()
        scores["findings"] = self.findings if self.finished else []
        if self.finished and self.config.max_frames and self.budget.reason:
            scores["stopped_because"] = self.budget.reason
        return scores | {"finished": self.finished, "wall_seconds": wall, "cpu_seconds": cpu}

    def publish(self, folder: RunFolder, with_curves: bool) -> None:
        if not self.rows:
            return
        with unless_held_open():
            folder.write_metrics(self.rows)
        if with_curves and folder.plots and self._drawn < len(self.rows):
            self._drawn, config = len(self.rows), self.config
            title = f"{config.method} on {config.task} ({config.learner}, seed {config.seed})"
            with unless_held_open(), replacing(folder.curves) as file:
                curves.draw(file, self.rows, title)
        with unless_held_open():
            folder.write_summary(self.summary())

    def state_dict(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "frames": self.frames,
            "budget": self.budget.state_dict(),
            "rows": self.rows,
            "findings": self.findings,
            "training": self.training.state_dict(),
            "seconds": self._seconds(),
            "settled": self.settled,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id, self.frames, self.rows = state["run_id"], state["frames"], state["rows"]
        self.settled = state.get("settled", {})  # format 1 was scored as it was trained
        self.findings = state.get("findings", [])
        self.budget.load_state_dict(state.get("budget", self.budget.state_dict()))
        self.training.load_state_dict(state["training"])
        self._earlier, self._frames_at_start = state["seconds"], self.frames

    def _seconds(self) -> Clocks:
        if self.frames == self._frames_at_start:  # a start that trains nothing is not counted
            return self._earlier
        wall, cpu = clocks()
        return self._earlier[0] + wall - self._started[0], self._earlier[1] + cpu - self._started[1]
