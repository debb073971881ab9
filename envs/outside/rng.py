"""Private copies of the global random generators, for an environment that draws from those."""

import random
import sys
from typing import Any

import numpy as np


class IsolatedRNG:
    """A context in which Python's, NumPy's and torch's global generators follow `seed`.

    Each entry continues where the last one ended, and each exit restores the outer generators.
    """

    def __init__(self, seed: int) -> None:
        outer = _states()
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
        self._own = _states()
        _set(outer)

    def __enter__(self) -> None:
        self._outer = _states()
        _set(self._own)

    def __exit__(self, *error: object) -> None:
        self._own = _states()
        _set(self._outer)

    def position(self) -> tuple[Any, ...]:
        """A comparable value that changes with every draw."""
        python, numpy, *others = self._own
        return python, numpy[1].tobytes(), *numpy[2:], *(x.numpy().tobytes() for x in others)


def _states() -> list[Any]:
    torch = sys.modules.get("torch")  # a worker has it only if the environment imported it
    return [random.getstate(), np.random.get_state(), *([torch.get_rng_state()] if torch else [])]


def _set(states: list[Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    for state in states[2:]:
        sys.modules["torch"].set_rng_state(state)
