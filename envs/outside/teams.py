"""Inferring an outside task's teams. Rewards are strong evidence, and agents' names are weak."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from commrl.core.errors import InputError
from commrl.envs.outside.description import Description

MAX_TEAMS = 8
# Rewards count as evidence once this many steps differ from the commonest one.
MIN_EVIDENCE_STEPS = 3
_ADVERSARY = re.compile(r"adversar|^eve_\d+$")  # as mpe2 names them
_COLOUR = re.compile(r"(?:^|_)(red|blue)[a-z]*_?\d+$")  # as MAgent2 names them
# The rule by which runs stored in format 1 were split into teams.
_FORMAT_1 = re.compile(r"adversar|^eve(_\d+)?$|^red(?![a-z])")


def given_teams(given: Any, names: Sequence[str]) -> list[int]:
    """Check the value of `env.teams`."""
    whole = isinstance(given, list | tuple) and all(type(team) is int for team in given)
    numbers = set(given) if whole else set()
    if not (whole and len(given) == len(names) and numbers == set(range(len(numbers)))):
        raise InputError(
            f"env.teams must be a list that numbers the teams from 0, for the agents "
            f"{', '.join(names)}; got {given!r}"
        )
    if len(numbers) > MAX_TEAMS:
        raise InputError(f"env.teams has {len(numbers)} teams, over the limit of {MAX_TEAMS}")
    return list(given)


def inferred_teams(
    description: Description, rewards: np.ndarray, format_1: bool
) -> tuple[list[int], str]:
    """Each agent's team, and the evidence. `rewards` `[steps, N]` are from random play."""
    names = description.names
    sides, why = description.teams, "as the task declares"
    if sides is None and format_1:
        sides, why = [bool(_FORMAT_1.search(name)) for name in names], "by their names"
    if sides is None:
        sides, why = _opposed(rewards), "since their rewards are opposite"
    if sides is None and not (rewards.any() and (rewards == rewards[:, :1]).all()):
        sides, why = _named(names), "by their names"
    if sides is None and are_constant_sum(rewards):
        raise ask_for_teams(names)
    teams = [int(side != sides[0]) for side in sides] if sides else [0] * len(names)
    return teams, why if any(teams) else "since nothing sets them apart"


def are_constant_sum(rewards: np.ndarray, steps: int = MIN_EVIDENCE_STEPS) -> bool | None:
    """Whether `rewards` `[steps, N]` are constant-sum; None if fewer than `steps` are evidence."""
    if len(varied := _varied(rewards)) < steps:
        return None
    return bool(np.ptp(rewards.sum(1)) <= 1e-5 * np.abs(varied).max())


def ask_for_teams(names: Sequence[str]) -> InputError:
    return InputError(
        f"the rewards of {', '.join(names)} cancel, so as one team they could learn nothing from "
        f"its reward. Number their teams, as in --env.teams '{list(range(len(names)))}', or give "
        "all 0 if they do share one."
    )


def _varied(rewards: np.ndarray) -> np.ndarray:
    """The steps whose rewards differ from the commonest step's, with that subtracted.

    The subtraction keeps a constant cost per step from hiding that the rewards are opposite.
    """
    if not len(rewards):
        return rewards
    rows, counts = np.unique(rewards, axis=0, return_counts=True)
    changes = rewards - rows[counts.argmax()]
    return changes[changes.any(1)]


def _opposed(rewards: np.ndarray) -> list[bool] | None:
    """The two sides, if every reward is a multiple of one pattern that has both signs."""
    if len(varied := _varied(rewards)) < MIN_EVIDENCE_STEPS:
        return None
    pattern = varied[0] / np.linalg.norm(varied[0])
    rest = varied - np.outer(varied @ pattern, pattern)
    single = np.abs(rest).max() <= 1e-5 * np.abs(varied).max() and pattern.all()
    return (pattern < 0).tolist() if single and pattern.min() < 0 < pattern.max() else None


def _named(names: Sequence[str]) -> list[bool] | None:
    colours = [found[1] for name in names if (found := _COLOUR.search(name))]
    sides = [bool(_ADVERSARY.search(name)) for name in names]
    if len(colours) == len(names):
        sides = [colour == "red" for colour in colours]
    return sides if len(set(sides)) > 1 else None
