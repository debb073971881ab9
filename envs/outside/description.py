"""The sizes and spaces of an outside environment, and how its agents share one padded axis."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

_RIVAL = re.compile(r"adversar|^eve(_\d+)?$|^red(?![a-z])")  # as mpe2 and MAgent name them


@dataclass(frozen=True)
class ActionSpace:
    """One agent's: a choice among each of `counts`, or else values between two bounds."""

    counts: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    firsts: tuple[int, ...] = ()  # the number of each choice's first option, if not 0

    @classmethod
    def between(cls, low: np.ndarray, high: np.ndarray) -> "ActionSpace":
        return cls(low=tuple(np.ravel(low).tolist()), high=tuple(np.ravel(high).tolist()))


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
    names: list[str]
    actions: Actions
    obs_size: int
    limit: int | None = None  # the environment's own time limit
    image: tuple[int, int, int] | None = None  # height, width and channels; it comes first
    state_size: int = 0  # 0: all observations stand in for the state
    teams: list[int] | None = None  # None: by the agents' names
    stats: tuple[str, ...] = ()
    drops: bool = False  # an episode may be lost through no fault of the agents
    fields: list[list[dict[str, Any]] | None] | None = None  # each agent's, in its observation

    def spaces_of(self, slot: int) -> dict[str, Any]:
        """One agent's, as JSON, which has no infinity."""
        space = self.actions.spaces[slot]
        return {
            "name": self.names[slot],
            "fields": self.fields and self.fields[slot],
            "offered": self.actions.offered[slot].tolist(),
            "width": self.actions.width,
            "firsts": space.firsts or [0] * len(space.counts),
            "bounds": [
                [x if math.isfinite(x) else None for x in end] for end in (space.low, space.high)
            ],
        }

    def team_of_each_agent(self) -> list[int]:
        sides = self.teams or [bool(_RIVAL.search(name)) for name in self.names]
        return [int(side != sides[0]) for side in sides]
