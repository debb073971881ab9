"""What an environment's infos say: whether an episode succeeded, and any other numbers."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

MASK = "action_mask"
SUCCESS_KEYS = ("success", "is_success", "battle_won")
INFO, SUM = "info/", "/sum"  # a number is reported as info/NAME and info/NAME/sum
SCORED = "scored"  # 1 for an episode in which the task said anything about success
MAX_NUMBERS = 32
_NOT_FIGURES = {MASK, "active_agent", "episode_limit", "TimeLimit.truncated", *SUCCESS_KEYS}


def mask_origin(observed: bool) -> str:
    """Say where action masks were found, for the summary that a run prints."""
    return f"`{MASK}` in the {'observations' if observed else 'infos'}"


def entries(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the entries of an info, except masks and success, with nested names joined by "/"."""
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from entries(value, f"{prefix}{key}/")
        elif key not in _NOT_FIGURES:
            yield f"{prefix}{key}", value


def number(value: Any) -> float:
    """Convert one finite number to a float, and anything else to NaN."""
    if not isinstance(value, int | float):
        single = getattr(value, "shape", None) is not None and math.prod(value.shape) == 1
        value = value.item() if single else None
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan


def read_infos(infos: list[Mapping[Any, Any]], origins: dict[str, str]) -> dict[str, Any]:
    """Read one step's infos, one for each agent, and note in `origins` where success was found.

    Returns `verdict` `[N]`, each agent's success flag or NaN if it has none, and `numbers`, the
    mean over agents of each other numeric entry.
    """
    verdict, found = np.full(len(infos), np.nan, np.float32), dict[str, list[float]]()
    for slot, info in enumerate(infos):
        for key in SUCCESS_KEYS if info else ():
            if key in info and not math.isnan(said := number(info[key])):
                verdict[slot], origins["success"] = said, f"`{key}` in the infos"
                break
        for name, value in entries(info):
            if not math.isnan(value := number(value)):
                found.setdefault(name, []).append(value)
    return {"verdict": verdict, "numbers": {name: sum(x) / len(x) for name, x in found.items()}}
