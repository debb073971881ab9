"""A batch layout for compiled rules: `[blocks, ..., lanes]` in place of `[B, ...]`.

A lane is one environment. With those on the last axis, the compiler vectorises across environments.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

LANES = 16  # floats in the widest CPU vector


def in_lanes(rows: Tensor, compiled: bool) -> Tensor:
    """`[B, ...]` -> `[blocks, ..., lanes]`.

    Uncompiled rules get one block. Compiled rules need two or more blocks of `LANES`, so the batch
    is padded with copies of its first row.
    """
    lanes = LANES if compiled else len(rows)
    if compiled and (missing := max(-len(rows) % lanes, 2 * lanes - len(rows))):
        rows = torch.cat([rows, rows[:1].expand(missing, *rows.shape[1:])])
    return rows.unflatten(0, (-1, lanes)).movedim(1, -1).contiguous()


def lanes_second(*results: Tensor) -> list[Tensor]:
    """Move each result's lanes to axis 1. Rules do this last, so that `as_rows` need not copy."""
    return [value.movedim(-1, 1).contiguous() for value in results]


def as_rows(results: Sequence[Tensor], count: int) -> list[Tensor]:
    """`[blocks, lanes, ...]` -> `[count, ...]`, which drops any padding."""
    return [value.flatten(0, 1)[:count] for value in results]


def flag(condition: Tensor) -> Tensor:
    """A condition as a float, 0 or 1. Compiled code vectorises stores of floats, not of bools."""
    return condition.float()
