"""One copy of an environment that steps alone. It needs no torch, so workers start quickly."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from commrl.core.errors import InputError
from commrl.envs.outside.description import Description
from commrl.envs.outside.finding import Source, parameters
from commrl.envs.outside.rng import IsolatedRNG

# One environment's row of each entry of a world, with `reward` and what `read_infos` gives.
Outputs = dict[str, Any]
_LIMITS = ("max_cycles", "max_steps", "max_episode_steps", "_max_episode_steps", "episode_limit")
_INNER = ("env", "aec_env", "_env")


class Game(ABC):
    """The adapter for one copy of an environment that has no batch.

    `description` is set by the first `reset`, or on construction if the game is `slow`.
    """

    description: Description
    # A game that is known to be slow gets a worker from the start, and plays no trial episodes.
    slow = False

    def __init__(self, source: Source, env: Any) -> None:
        self.source, self.env = source, env
        self._used = self._drew = False

    @abstractmethod
    def begin(self, seed: int) -> Outputs:
        """Start an episode."""

    @abstractmethod
    def advance(self, action: np.ndarray) -> Outputs:
        """Step a running episode. Continuous actions are in the environment's own units."""

    def reset(self, seed: int) -> Outputs:
        self._rng = IsolatedRNG(seed)
        with self._rng:
            return self.begin(seed)

    def step(self, action: np.ndarray) -> Outputs:
        # Swapping generators takes as long as a small step, so it is skipped if they are not used.
        if self.source.draws_globally is False:
            return self.advance(action)
        before = None if self.source.draws_globally else self._rng.position()
        with self._rng:
            outputs = self.advance(action)
        self._drew = self._drew or before is None or before != self._rng.position()
        return outputs

    def findings(self) -> tuple[Description, bool]:
        """Its description, and whether a step has drawn from a global generator."""
        return self.description, self._drew

    def seeded_reset(self, seed: int) -> Any:
        """Reset, and hand over the seed in whichever way the environment takes one."""
        if not self._used:
            source = self.source
            if source.takes("seed") and not ("seed" in source.arguments or _takes_seed(self.env)):
                self.close()
                self.adopt(source.make(seed=seed))
            for layer in layers(self.env):
                _accept_seed(layer)
            self._used = True
        return self.env.reset(seed=seed)

    def adopt(self, env: Any) -> None:
        self.env = env

    def render(self) -> Any:
        raise InputError("this task draws no picture")

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


def layers(env: Any) -> Iterator[Any]:
    """An environment and those that it wraps, outermost first."""
    while env is not None:
        yield env
        held = getattr(env, "__dict__", {})
        env = next((held[name] for name in _INNER if held.get(name) not in (None, env)), None)


def declared_limit(env: Any) -> int | None:
    """The time limit, under any of its usual names."""
    # With a plain `getattr`, a wrapper might warn, or forward the look-up to another process.
    found = (inspect.getattr_static(x, name, None) for x in layers(env) for name in _LIMITS)
    numbers = (x for x in found if isinstance(x, int | float | np.integer) and 1 < x < 1e18)
    return next(map(int, numbers), None)


def _resetting(env: Any) -> Iterator[Any]:
    return (layer for layer in layers(env) if callable(getattr(type(layer), "reset", None)))


def _takes_seed(env: Any) -> bool:
    """Whether the innermost environment can be given a seed once it has been made."""
    *_, inner = _resetting(env)
    return "seed" in parameters(type(inner).reset) or _has_seed_method(inner)


def _has_seed_method(env: Any) -> bool:
    return callable(method := getattr(type(env), "seed", None)) and len(parameters(method)) > 1


def _accept_seed(env: Any) -> None:
    """Patch `reset` to accept `seed` and `options`, which wrappers pass down regardless."""
    if not callable(getattr(type(env), "reset", None)):
        return
    reset, named = env.reset, parameters(env.reset)
    if {"seed", "options"} <= named.keys() or any(p.kind is p.VAR_KEYWORD for p in named.values()):
        return

    def lenient(seed: int | None = None, options: Any = None) -> Any:
        if "seed" in named:
            return reset(seed=seed)
        if seed is not None and _has_seed_method(env):
            env.seed(seed)
        return reset()

    env.reset = lenient


def blank(description: Description) -> Outputs:
    """One environment's outputs with no agent alive: zeros, and every action legal."""
    agents = len(description.names)
    return {
        "observation": np.zeros((agents, description.obs_size), np.float32),
        "state": np.zeros(description.state_size, np.float32),
        "legal": description.actions.offered.copy(),
        "alive": np.zeros(agents, bool),
        "stopped": np.zeros(agents, bool),  # by its own time limit, while others go on
        "reward": np.zeros(agents, np.float32),
        "verdict": np.full(agents, np.nan, np.float32),
        **{name: np.zeros((), bool) for name in ("terminated", "truncated", "dropped")},
        **{name: np.zeros((), np.float32) for name in description.stats},
    }
