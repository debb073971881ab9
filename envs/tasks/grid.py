"""Look-up tables for grids. A cell is numbered `row * width + col`, row 0 on top."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

UP, DOWN, LEFT, RIGHT, STAY = (-1, 0), (1, 0), (0, -1), (0, 1), (0, 0)


def coordinates(height: int, width: int) -> Tensor:
    """`[cells, 2]`: each cell's row and column."""
    return torch.cartesian_prod(torch.arange(height), torch.arange(width))


def places(cell: Tensor, width: int) -> Tensor:
    """`[..., 2]`: the row and column of each cell, as floats."""
    return torch.stack([cell // width, cell % width], -1).float()


def scaled_coordinates(height: int, width: int) -> Tensor:
    """`[cells, 2]`: row and column in [0, 1], to two decimals."""
    scaled = coordinates(height, width).double() / torch.tensor([height - 1, width - 1])
    return scaled.round(decimals=2).float()


def neighbours(height: int, width: int, offsets: Sequence[tuple[int, int]]) -> Tensor:
    """`[cells, offsets]`: the cell at each offset, or `height * width` off the grid."""
    row, col = (coordinates(height, width)[:, None] + torch.tensor(offsets)).unbind(-1)
    inside = (row >= 0) & (row < height) & (col >= 0) & (col < width)
    return (row * width + col).where(inside, height * width)


def moves(height: int, width: int, actions: Sequence[tuple[int, int]]) -> Tensor:
    """`[cells, actions]`: where each action leads; a move off the grid does nothing."""
    targets = neighbours(height, width, actions)
    return targets.where(targets < height * width, torch.arange(height * width)[:, None])


def windows(side: int, vision: int) -> Tensor:
    """`[cells, (2 vision + 1)²]`: the cells in sight, row by row; `side²` is off the grid."""
    span = range(-vision, vision + 1)
    return neighbours(side, side, [(row, col) for row in span for col in span])


def occupancy(cell: Tensor, present: Tensor, cells: int) -> Tensor:
    """`[B, cells + 1]`: the sum of `present` `[B, N]` on each cell, and 0 for off the grid."""
    return present.new_zeros(len(cell), cells + 1).scatter_add_(1, cell, present)


def distinct(count: int, picks: int, choices: int, generator: Generator) -> Tensor:
    """`[count, picks]`: a uniform sample without replacement from `range(choices)`."""
    return torch.rand(count, choices, generator=generator, device=generator.device).topk(picks)[1]
