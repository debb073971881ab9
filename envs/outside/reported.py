"""The numbers that a batch of episodes reports in its infos, step by step."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from commrl.core.errors import say_once
from commrl.envs.outside.figures import INFO, MAX_NUMBERS, SUCCESS_KEYS, SUM, entries


class InfoTracker:
    """Keeps each number's last value and its sum, since it may or may not be a running total."""

    def __init__(self) -> None:
        self._values: dict[str, tuple[Tensor, Tensor]] = {}

    def restart(self, chosen: Tensor | None) -> None:
        if chosen is None:
            self._values = {}
            return
        for name, (last, total) in self._values.items():
            self._values[name] = last.masked_fill(chosen, torch.nan), total.masked_fill(chosen, 0)

    def add(self, numbers: Mapping[str, Tensor], chosen: Tensor | None) -> None:
        """Record one step's `numbers`, each `[B]` and NaN where it was not reported."""
        for name, value in numbers.items():
            if name not in self._values and len(self._values) == MAX_NUMBERS:
                say_once(f"Only the first {MAX_NUMBERS} numbers in the task's infos are reported")
                continue
            last, total = self._values.get(name, (torch.nan, 0.0))
            reported = value.isfinite() if chosen is None else value.isfinite() & chosen
            self._values[name] = value.where(reported, last), value.where(reported, 0) + total

    def figures(self) -> dict[str, Tensor]:
        return {
            INFO + name + end: value
            for name, pair in self._values.items()
            for end, value in zip(("", SUM), pair, strict=True)
        }


def read_batched(
    infos: Sequence[Mapping[str, Any]], like: Tensor, origins: dict[str, str]
) -> dict[str, Any]:
    """`figures.read_infos` for infos that hold tensors, over a batch shaped `like`, `[*B]`."""
    verdicts, found = [], dict[str, list[Tensor]]()
    for info in infos:
        key = next((key for key in SUCCESS_KEYS if _is_one_each(info.get(key), like)), None)
        if key:
            origins["success"] = f"`{key}` in the infos"
        verdicts.append(info[key].reshape(like.shape).float() if key else like * torch.nan)
        for name, value in entries(info):
            if _is_one_each(value, like):
                found.setdefault(name, []).append(value.reshape(like.shape).float())
    numbers = {name: torch.stack(each).mean(0) for name, each in found.items()}
    return {"verdict": torch.stack(verdicts, -1), "numbers": numbers}


def _is_one_each(value: Any, like: Tensor) -> bool:
    return isinstance(value, Tensor) and value.numel() == like.numel()
