"""The sizes and spaces of an outside environment, and how its agents share one padded axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ActionSpace:
    """One agent's actions: choices with `counts` options each, or values from `low` to `high`."""

    counts: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    firsts: tuple[int, ...] = ()  # the number of each choice's first option, if not 0
    nesting: Any = None  # a Dict or Tuple space as dictionaries and lists of its leaves' shapes

    @classmethod
    def between(cls, low: np.ndarray, high: np.ndarray) -> ActionSpace:
        """A continuous space. Its bounds are rounded inwards to float32, the type of actions."""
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
    """All agents' action spaces, padded to one form with `size` entries.

    If any agent is continuous, all get `size` values, and a discrete agent takes their argmax.
    Otherwise there are `parts` choices, each padded to `width`; `parts` is None for just one.
    """

    def __init__(self, spaces: Sequence[ActionSpace]) -> None:
        self.spaces, self.continuous = spaces, any(space.low for space in spaces)
        most = max(len(space.counts) for space in spaces)
        self.parts = most if most > 1 and not self.continuous else None
        self.width = max(max(space.counts, default=0) for space in spaces)
        self.size = max(most * self.width, *(len(space.low) for space in spaces))

    @cached_property
    def offered(self) -> np.ndarray:
        """`[N, size]`, True for the actions in each agent's space, and False for padding."""
        return np.stack([self.legal(slot) for slot in range(len(self.spaces))])

    def legal(self, slot: int, masks: Sequence[np.ndarray] = ()) -> np.ndarray:
        """The agent's mask `[size]`, from a mask for each choice. An all-False one allows all."""
        space, legal = self.spaces[slot], np.zeros(self.size, bool)
        legal[: len(space.low)] = True
        if self.parts:  # a choice that the agent lacks has one option
            legal[:: self.width] = True
        for part, count in enumerate(space.counts):
            allowed = masks[part] if masks and np.any(masks[part]) else True
            legal[part * self.width :][:count] = allowed
        return legal

    def waiting(self, slot: int) -> np.ndarray:
        """The mask `[size]` of an agent whose turn it is not: no choice, so nothing is learned."""
        only_first = [np.arange(count) == 0 for count in self.spaces[slot].counts]
        return self.legal(slot, only_first) & (not self.continuous)

    def choices(self, slot: int, action: np.ndarray) -> list[int]:
        """The option picked in each of the agent's choices, from its padded `action`."""
        counts = self.spaces[slot].counts
        if not self.continuous:
            return list(np.ravel(action)[: len(counts)].tolist())
        return [int(action[i * self.width :][:count].argmax()) for i, count in enumerate(counts)]

    def bounds(self) -> np.ndarray:
        """`[2, N, size]`: the lowest and highest of each value, infinite where there is none."""
        bounds = np.full((2, len(self.spaces), self.size), np.inf, np.float32)
        bounds[0] = -np.inf
        for slot, space in enumerate(self.spaces):
            bounds[:, slot, : len(space.low)] = space.low, space.high
        return bounds


@dataclass(frozen=True)
class Description:
    """What an adapter has found out about an outside environment."""

    kind: str  # as in "a VMAS scenario"
    names: list[str]
    actions: Actions
    obs_size: int
    limit: int | None = None  # the environment's own time limit
    image: tuple[int, int, int] | None = None  # height, width and channels; observed first
    state_size: int = 0  # 0: all observations stand in for the state
    teams: list[bool] | None = None  # the sides, if the environment declares them
    stats: tuple[str, ...] = ()
    drops: bool = False  # an episode may be lost through no fault of the agents
    # For each agent, where each leaf of its observation space lies in the flat vector.
    fields: list[list[dict[str, Any]] | None] | None = None
    # Where its masks, state and success have been found so far.
    origins: dict[str, str] = field(default_factory=dict)

    def spaces_of(self, slot: int) -> dict[str, Any]:
        """One agent's spaces, for an export. JSON has no infinity, so such a bound is None."""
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
