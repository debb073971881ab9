"""A few episodes of random play, which show what an environment does not declare."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from commrl.core.errors import TaskError
from commrl.envs.outside.description import Description
from commrl.envs.outside.game import Outputs
from commrl.envs.tasks.base import MAX_HORIZON

EPISODES, STEPS = 16, 48  # after the first episode, play stops at either
ENDLESS_HORIZON = 1000
_COMPARED = ("observation", "reward", "alive", "legal", "terminated", "truncated")

# call(copy, "reset", seed) or call(copy, "step", action); there are two copies.
Call = Callable[[int, str, object], Outputs]


@dataclass(frozen=True)
class Trial:
    """What random play showed about an environment."""

    limit: int | None  # the declared time limit, or None if it has none or play ran past it
    longest: int | None = None  # the steps in the longest episode
    repeatable: bool = True  # the same seed gave the same episode
    rewards: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))  # [steps, N]
    endless: bool = False  # it never ended, so `limit` is commrl's


def try_out(call: Call, describe: Callable[[], Description], horizon: int | None) -> Trial:
    """Play random episodes through `call`. `describe` is called after the first reset."""
    # Reset twice with one seed, to find a reset that depends on the episode before (lbforaging's).
    once, first = call(0, "reset", 0), call(0, "reset", 0)
    found = describe()
    limit = found.limit if found.limit and found.limit <= MAX_HORIZON else None
    episodes = [_episode(call, 0, 0, found, horizon or limit or MAX_HORIZON, first)]
    longest, endless = len(episodes[0]) - 1, False
    if not (horizon or _is_over(episodes[0][-1])):
        if limit is None:
            limit, endless = ENDLESS_HORIZON, True
        elif later := _ends_later(call, found, episodes[0][-1], limit):
            limit, longest = None, later
    most, left = horizon or limit or MAX_HORIZON, STEPS
    while left > 0 and len(episodes) < EPISODES:
        episodes.append(_episode(call, 0, len(episodes), found, min(most, left)))
        left -= len(episodes[-1]) - 1
    # Replay them on a second copy in reverse order, to see if the seed alone decides an episode.
    repeatable = _same([once], [first]) and all(
        _same(played, _episode(call, 1, seed, found, len(played) - 1))
        for seed, played in list(enumerate(episodes))[:0:-1]
    )
    rewards = np.array(
        [outputs["reward"] for episode in episodes for outputs in episode[1:]], float
    )
    longest = max(longest, *(len(x) - 1 for x in episodes))
    return Trial(limit, longest, repeatable, rewards, endless)


def _episode(
    call: Call, copy: int, seed: int, found: Description, steps: int, first: Outputs | None = None
) -> list[Outputs]:
    generator, played = np.random.default_rng(seed), [first or call(copy, "reset", seed)]
    while len(played) <= steps and not _is_over(played[-1]):
        played.append(call(copy, "step", _random_action(found, played[-1], generator)))
        if len(played) > STEPS + 2:  # a long episode's observations would fill the memory
            played[-2] = {"reward": played[-2]["reward"]}
    return played


def _ends_later(call: Call, found: Description, outputs: Outputs, limit: int) -> int | None:
    """Play on past the declared `limit`, and return the step at which it truncates, if it does.

    The declared limit then counts something other than steps, such as rounds of turns.
    """
    generator = np.random.default_rng(0)
    for step in range(limit + 1, min(MAX_HORIZON, limit * (len(found.names) + 1)) + 1):
        try:
            outputs = call(0, "step", _random_action(found, outputs, generator))
        except TaskError:  # it relied on us to stop it
            return None
        if _is_over(outputs):
            # A termination may be chance, but a truncation is the environment's real limit.
            return step if outputs["truncated"] else None
    return None


def _random_action(
    found: Description, outputs: Outputs, generator: np.random.Generator
) -> np.ndarray:
    actions, legal = found.actions, outputs["legal"]
    uniform = generator.random(legal.shape, np.float32)
    if actions.continuous:
        low, high = actions.bounds()
        start = np.where(np.isfinite(low), low, np.minimum(high, 1) - 2)
        span = np.where(np.isfinite(high - low), high - low, 2)
        return np.where(legal, np.clip(start + uniform * span, low, high), -np.inf).astype(
            np.float32
        )
    best = (uniform + legal).reshape(len(legal), actions.parts or 1, -1).argmax(-1)
    return best if actions.parts else best[:, 0]


def _is_over(outputs: Outputs) -> bool:
    return bool(outputs["terminated"] or outputs["truncated"])


def _same(one: list[Outputs], other: list[Outputs]) -> bool:
    return len(one) == len(other) and all(
        np.array_equal(a[name], b[name], equal_nan=True)
        for a, b in zip(one, other, strict=True)
        for name in _COMPARED
    )
