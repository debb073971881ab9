"""Environments as `[blocks, ..., lanes]`. With that axis last, a rule's loops are vectorised."""

from collections.abc import Sequence

import torch
from torch import Tensor

LANES = 16  # floats in the widest CPU vector


def in_lanes(rows: Tensor, compiled: bool) -> Tensor:
    """[B, ...] -> [blocks, ..., lanes]. Compiled rules take two or more blocks of `LANES`."""
    lanes = LANES if compiled else len(rows)
    if compiled and (missing := max(-len(rows) % lanes, 2 * lanes - len(rows))):
        rows = torch.cat([rows, rows[:1].expand(missing, *rows.shape[1:])])
    return rows.unflatten(0, (-1, lanes)).movedim(1, -1).contiguous()


def lanes_second(*results: Tensor) -> list[Tensor]:
    """How a rule returns its results, so that `as_rows` need not copy them."""
    return [value.movedim(-1, 1).contiguous() for value in results]


def as_rows(results: Sequence[Tensor], count: int) -> list[Tensor]:
    """[blocks, lanes, ...] -> [count, ...]."""
    return [value.flatten(0, 1)[:count] for value in results]


def flag(condition: Tensor) -> Tensor:
    """As 0 or 1. Compiled code stores booleans one at a time, and floats a vector at a time."""
    return condition.float()
