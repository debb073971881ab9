"""One copy of an environment that steps alone. It needs no torch, so workers start quickly."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from commrl.core.errors import InputError
from commrl.envs.outside.description import Description

# One environment's row of each entry of a world, and of `reward`.
Shown = dict[str, np.ndarray]


class Game(ABC):
    """`make()` gives the environment. `description` is set without starting an episode."""

    description: Description
    slow = False  # known to be, so that it has a worker from the start

    def __init__(self, make: Callable[..., Any], env: Any, image_side: int) -> None:
        self.make, self.env, self.image_side = make, env, image_side

    @abstractmethod
    def reset(self, seed: int) -> Shown: ...

    @abstractmethod
    def step(self, action: np.ndarray) -> Shown:
        """Only ever called on a running episode. Continuous values are in the agents' own units."""

    def render(self) -> Any:
        raise InputError("this task draws no picture")

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


def blank(description: Description) -> Shown:
    agents = len(description.names)
    return {
        "observation": np.zeros((agents, description.obs_size), np.float32),
        "state": np.zeros(description.state_size, np.float32),
        "legal": description.actions.offered.copy(),
        "alive": np.zeros(agents, bool),
        "reward": np.zeros(agents, np.float32),
        **{name: np.zeros((), bool) for name in ("terminated", "truncated", "success", "dropped")},
        **{name: np.zeros((), np.float32) for name in description.stats},
    }
