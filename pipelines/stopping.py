"""Stopping at a point where all can be saved."""

import signal
from typing import Any

from torchrl.checkpoint import StopOnSignal


class Interrupted(KeyboardInterrupt):
    """A signal or a deadline stopped the run, after it was saved."""


class StopRequest(StopOnSignal):
    """Only a second Ctrl-C stops at once. One end of a batch job can bring several SIGTERMs."""

    def __call__(self, signal_number: int, frame: Any) -> None:
        if not (self.requested and signal_number == signal.SIGTERM):
            super().__call__(signal_number, frame)
