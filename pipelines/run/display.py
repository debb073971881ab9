"""Progress on standard error: a live bar in a terminal, and a line per evaluation elsewhere."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn


class Display:
    """Shows how far a run is, its speed, the time left and its latest scores."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
        self._bar = Progress(
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=quiet or not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting")
        self._status = ""
        self.begin(0)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, emoji=False)

    def begin(self, frames: int) -> None:
        """Measure speed from here."""
        self._first, self._began = frames, time.perf_counter()

    def advance(self, frames: int, budget: int) -> None:
        speed = (frames - self._first) / (time.perf_counter() - self._began)
        left = timedelta(seconds=round(max(0, budget - frames) / speed))
        share = min(1, frames / budget)
        self._status = f"{share:4.0%} {frames:>11,} frames {speed:>7,.0f}/s  {left} left"
        self._bar.update(self._task, completed=frames, total=budget, description=self._status)

    def evaluated(self, row: Mapping[str, Any]) -> None:
        success = "" if row["success"] is None else f"success {row['success']:.2f}  "
        scores = f"return {row['return']:.3f}  {success}send rate {row['send_rate']:.2f}"
        self.say(f"{self._status}  {scores}" if self._status else scores)
