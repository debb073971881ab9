"""How long a run lasts, and how far along its schedules are."""

from typing import Any

import numpy as np

from commrl.core.reading import unrecorded
from commrl.pipelines.config import Config

WORTHWHILE = 0.05  # share of the gain so far that another `frames` frames must promise
PATIENCE = 0.125  # share of `max_frames` after which a run that has learned nothing gives up
LATE, FEWEST_POINTS = 1 / 2, 6  # the share of the run so far that a trend is fitted to
# A run that starts from a trained team has little exploration, a lower rate and no curriculum.
FINE_TUNING_PROGRESS = 0.75
WARM_UP = 0.2  # share of such a run's schedule over which the rate rises from 0


class Budget:
    """With `max_frames`, the schedules wait at their middle for as long as the return rises.

    Their second half then lasts half as long as the run so far, or its usual length if that is
    more. The decision reads training's own returns, so evaluation does not change it.
    """

    @unrecorded()
    def __init__(self, config: Config) -> None:
        self._least, self._most = config.frames, config.max_frames
        self._schedule, self._fine_tunes = config.schedule_frames, config.init is not None
        self._turn = self._schedule / 2  # where the schedules' second half begins
        self._curve: list[list[float]] = []  # each collection's frames and mean return
        self.reason: str | None = None  # why the budget stopped growing

    @property
    def frames(self) -> int:
        """The frames at which the run will end, unless it improves further."""
        if self._most is None:
            return self._least
        return max(self._least, min(self._most, round(self._turn + self._cooling)))

    @property
    def _cooling(self) -> float:
        return max(self._schedule, self._turn) / 2

    def progress(self, frames: int) -> tuple[float, float]:
        """The share of the schedules that has passed, and a factor on the learning rate."""
        share = min(1.0, frames / self._schedule)
        if self._fine_tunes:
            passed = FINE_TUNING_PROGRESS + (1 - FINE_TUNING_PROGRESS) * share
            return passed, min(1.0, share / WARM_UP)
        if self._turn > self._schedule / 2:
            share = 0.5 + 0.5 * min(1.0, (frames - self._turn) / self._cooling)
        # What takes long to learn has a faint gradient, which large steps drown in noise.
        return share, min(1.0, self._schedule / self._turn) ** 0.5

    def observe(self, frames: int, mean_return: float | None) -> None:
        """Take in a collection that ended at `frames`. It has no return if no episode ended."""
        if self._most is None or self.reason:
            return
        if mean_return is not None:
            self._curve.append([frames, mean_return])
        if frames >= self._turn:
            self.reason = self._reason_to_stop(frames, self._most)
            if self.reason is None:
                self._turn = frames

    def _reason_to_stop(self, frames: int, most: int) -> str | None:
        if frames + max(self._schedule, frames) / 2 > most:
            return f"max_frames is {most:,}"
        late = np.array([point for point in self._curve if point[0] > (1 - LATE) * frames])
        if len(late) < FEWEST_POINTS:
            return None
        before = (late[:, 0] - frames) / self._schedule
        rise, level = np.polyfit(before, late[:, 1], 1)
        noise = (late[:, 1] - level - rise * before).std(ddof=2)
        error, gain = noise / (before.std() * len(late) ** 0.5), level - self._curve[0][1]
        if gain > 3 * noise + 1e-9 * abs(level):
            # A noisy line, tested at every collection, dips sooner or later. That proves nothing.
            may_pay = max(rise, 0) + 1.5 * error > WORTHWHILE * gain
            return None if may_pay else "the return has levelled off"
        if frames < PATIENCE * most or rise > 2 * error + 1e-9 * abs(level):
            return None
        return "the return has not risen"

    def state_dict(self) -> dict[str, Any]:
        return {"turn": self._turn, "curve": self._curve, "reason": self.reason}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._turn, self._curve, self.reason = state["turn"], state["curve"], state["reason"]
