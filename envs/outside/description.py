"""The sizes and spaces of an outside environment, and how its agents share one padded axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ActionSpace:
    """One agent's: a choice among each of `counts`, or else values between two bounds."""

    counts: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    firsts: tuple[int, ...] = ()  # the number of each choice's first option, if not 0
    nesting: Any = None  # of a Dict or a Tuple: the same as dictionaries and lists, of shapes

    @classmethod
    def between(cls, low: np.ndarray, high: np.ndarray) -> "ActionSpace":
        """The bounds are rounded inwards to float32, in which actions are computed."""
        exact = np.array([np.ravel(low), np.ravel(high)], float)
        with np.errstate(over="ignore"):
            ends = exact.astype(np.float32)
        outside = np.array([ends[0] < exact[0], ends[1] > exact[1]]) & np.isfinite(ends)
        inner = np.where(outside, np.nextafter(ends, ends[::-1]), ends)
        return cls(low=tuple(inner[0].tolist()), high=tuple(inner[1].tolist()))

    def __str__(self) -> str:
        if self.low:
            return f"{len(self.low)} continuous in [{min(self.low):g}, {max(self.high):g}]"
        if len(self.counts) == 1:
            return f"one of {self.counts[0]}"
        return f"{len(self.counts)} choices, of at most {max(self.counts)} options"


class Actions:
    """All agents' actions in one form.

    If any agent is continuous, all get `size` values, and one who chooses takes its largest.
    Otherwise there are `parts` choices, each padded to `width`; None means one, with no axis.
    """

    def __init__(self, spaces: Sequence[ActionSpace]) -> None:
        self.spaces, self.continuous = spaces, any(space.low for space in spaces)
        most = max(len(space.counts) for space in spaces)
        self.parts = most if most > 1 and not self.continuous else None
        self.width = max(max(space.counts, default=0) for space in spaces)
        self.size = max(most * self.width, *(len(space.low) for space in spaces))

    @cached_property
    def offered(self) -> np.ndarray:
        """[N, size], True for the actions that each agent has at all."""
        return np.stack([self.legal(slot) for slot in range(len(self.spaces))])

    def legal(self, slot: int, masks: Sequence[np.ndarray] = ()) -> np.ndarray:
        """[size], given a mask for each of the agent's choices. An empty mask allows all."""
        space, legal = self.spaces[slot], np.zeros(self.size, bool)
        legal[: len(space.low)] = True
        if self.parts:  # a choice that the agent lacks has one option
            legal[:: self.width] = True
        for part, count in enumerate(space.counts):
            allowed = masks[part] if masks and np.any(masks[part]) else True
            legal[part * self.width :][:count] = allowed
        return legal

    def waiting(self, slot: int) -> np.ndarray:
        """[size], for an agent whose turn it is not: with no choice, nothing is learned from it."""
        only_first = [np.arange(count) == 0 for count in self.spaces[slot].counts]
        return self.legal(slot, only_first) & (not self.continuous)

    def choices(self, slot: int, action: np.ndarray) -> list[int]:
        counts = self.spaces[slot].counts
        if not self.continuous:
            return list(np.ravel(action)[: len(counts)].tolist())
        return [int(action[i * self.width :][:count].argmax()) for i, count in enumerate(counts)]

    def bounds(self) -> np.ndarray:
        """[2, N, size]: the lowest and highest of each value, infinite where there is none."""
        bounds = np.full((2, len(self.spaces), self.size), np.inf, np.float32)
        bounds[0] = -np.inf
        for slot, space in enumerate(self.spaces):
            bounds[:, slot, : len(space.low)] = space.low, space.high
        return bounds


@dataclass(frozen=True)
class Description:
    kind: str  # as in "a VMAS scenario"
    names: list[str]
    actions: Actions
    obs_size: int
    limit: int | None = None  # the environment's own time limit
    image: tuple[int, int, int] | None = None  # height, width and channels; it comes first
    state_size: int = 0  # 0: all observations stand in for the state
    teams: list[bool] | None = None  # the sides, if the environment declares them
    stats: tuple[str, ...] = ()
    drops: bool = False  # an episode may be lost through no fault of the agents
    fields: list[list[dict[str, Any]] | None] | None = None  # each agent's, in its observation
    # Where its masks, state and success have been found so far.
    origins: dict[str, str] = field(default_factory=dict)

    def spaces_of(self, slot: int) -> dict[str, Any]:
        """One agent's, as JSON, which has no infinity."""
        space = self.actions.spaces[slot]
        return {
            "name": self.names[slot],
            "fields": self.fields and self.fields[slot],
            "offered": self.actions.offered[slot].tolist(),
            "width": self.actions.width,
            "nesting": space.nesting,
            "firsts": space.firsts or [0] * len(space.counts),
            "bounds": [
                [x if math.isfinite(x) else None for x in end] for end in (space.low, space.high)
            ],
        }
