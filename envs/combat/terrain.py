"""Look-up tables for walls and paths. A cell's number is `SIDE * x + y`."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from commrl.envs.combat.battle import SIDE, Region

FINE = 4  # wall tables have this many squares along a cell
CELLS, SQUARES = SIDE**2, (FINE * SIDE) ** 2
STRAIGHT = -1.0
CLEARANCE = 0.4  # how far a straight path stays from walls


class Terrain(NamedTuple):
    """The tables of each layer that a battle's units move in, end to end."""

    open: Tensor  # [layers × CELLS], 1 where a move may aim
    # [3, layers × SQUARES]: the nearest wall as a line, at a distance a·x + b·y + c from (x, y).
    walls: Tensor
    # [layers × CELLS × CELLS]: the way from one cell to another. It is STRAIGHT, or else
    # waypoint + CELLS × the distance that remains from that waypoint, in units of 1 / FINE.
    paths: Tensor


def square_of(x: Tensor, y: Tensor, fine: int = 1) -> Tensor:
    """The number of the cell at a point, or of its square if there are `fine` along a cell."""
    x, y = ((fine * z).floor().clamp(0, fine * SIDE - 1) for z in (x, y))
    return fine * SIDE * x + y


def wall_at(walls: Tensor, x: Tensor, y: Tensor, layer: Tensor | int = 0) -> tuple[Tensor, ...]:
    """A point's distance from the nearest wall, negative inside it, and the wall's normal."""
    square = (square_of(x, y, FINE) + layer * SQUARES).long()
    out_x, out_y, offset = (row[square] for row in walls)
    return out_x * x + out_y * y + offset, out_x, out_y


def waypoint(
    paths: Tensor, layer: Tensor, x: Tensor, y: Tensor, to_x: Tensor, to_y: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Where the shortest path between two points first turns or ends, and its length from there."""
    entry = paths[((layer * CELLS + square_of(x, y)) * CELLS + square_of(to_x, to_y)).long()]
    onward = (entry / CELLS).floor()
    column = ((entry - CELLS * onward) / SIDE).floor()
    row = entry - CELLS * onward - SIDE * column
    return (
        to_x.where(entry < 0, column + 0.5),
        to_y.where(onward < 0, row + 0.5),
        onward.relu() / FINE,
    )


def in_view(walls: Tensor, start: Tensor, end: Tensor, clearance: float = CLEARANCE) -> Tensor:
    """Whether the straight way between points `[..., 2]` keeps `clearance` from walls."""
    start, end = torch.broadcast_tensors(start, end)
    shape, start, way = start.shape[:-1], start.flatten(0, -2), (end - start).flatten(0, -2)
    length = way.norm(dim=1)
    rows, walked = torch.arange(len(start)), torch.zeros(len(start))
    clear = torch.zeros(len(start), dtype=torch.bool)
    # Sphere tracing: each stride is the distance to the nearest wall, so none is skipped.
    while len(rows):
        point = start[rows] + way[rows] * (walked / length[rows].clamp(min=1e-6))[:, None]
        room = wall_at(walls, *point.T)[0]
        walked = walked + room
        free, arrived = room >= clearance, walked >= length[rows]
        clear[rows[free & arrived]] = True
        rows, walked = rows[free & ~arrived], walked[free & ~arrived]
    return clear.view(shape)


@functools.lru_cache(16)
def build(
    ground: tuple[Region, ...], cliffs: tuple[Region, ...], layers: tuple[str, ...]
) -> Terrain:
    """Tables for `layers`, which are values of a unit's `moves`."""
    walkable, steep = _covered(ground), _covered(cliffs)
    passable = {"ground": walkable & ~steep, "cliffs": walkable | steep, "air": _covered(((),))}
    # As in SMAC, a flyer may only be ordered towards walkable ground.
    aims = [passable["ground" if layer == "air" else layer] for layer in layers]
    walls = [_walls(passable[layer]) for layer in layers]
    paths = [_paths(passable[layer], wall) for layer, wall in zip(layers, walls, strict=True)]
    return Terrain(torch.cat(aims).float(), torch.cat(walls, 1), torch.cat(paths).flatten())


def _centres(side: int = SIDE) -> Tensor:
    return torch.cartesian_prod(*[torch.arange(side) + 0.5] * 2)


def _covered(regions: tuple[Region, ...]) -> Tensor:
    x, y = _centres().T
    covered = torch.zeros(CELLS, dtype=torch.bool)
    for region in regions:
        inside = torch.ones_like(covered)
        for value, (low, high) in zip((x, y, y - x, x + y), region, strict=False):
            inside &= (low <= value) & (value <= high)
        covered |= inside
    return covered


def _walls(passable: Tensor) -> Tensor:
    if not passable.any():
        return torch.tensor([[0.0], [0.0], [-1.0]]).repeat(1, SQUARES)
    grid = pad(passable.view(SIDE, SIDE), [1] * 4)
    # The middles of the cell sides that part open ground from wall, and their half-lengths.
    across_x, across_y = (grid[1:] != grid[:-1]).nonzero(), (grid[:, 1:] != grid[:, :-1]).nonzero()
    along_y, along_x = torch.tensor([0, 0.5]), torch.tensor([0.5, 0])
    middle = torch.cat([across_x - along_y, across_y - along_x])
    half = torch.cat([along_y.expand(len(across_x), 2), along_x.expand(len(across_y), 2)])
    lines = []
    for points in (_centres(FINE * SIDE) / FINE).split(2048):
        nearest = points[:, None].clamp(middle - half, middle + half)
        chosen = (points[:, None] - nearest).square().sum(-1).argmin(1)
        wall = nearest[torch.arange(len(points)), chosen]
        out = torch.nn.functional.normalize(points - wall, dim=1)
        out = out.where(passable[square_of(*points.T).long(), None], -out)
        lines.append(torch.cat([out, -(out * wall).sum(1, keepdim=True)], 1))
    return torch.cat(lines).T.contiguous()


def _paths(passable: Tensor, walls: Tensor) -> Tensor:
    """Shortest paths bend only beside a wall's outer corners, so they are found among those."""
    grid = pad(passable.view(SIDE, SIDE), [1] * 4)

    def beside(dx: int, dy: int) -> Tensor:
        return grid.roll((dx, dy), (0, 1))[1:-1, 1:-1].flatten()

    turns = [beside(dx, 0) & beside(0, dy) & ~beside(dx, dy) for dx in (-1, 1) for dy in (-1, 1)]
    cells = passable.nonzero().squeeze(1)
    corners = torch.stack(turns).any(0)[cells].nonzero().squeeze(1)
    if not len(corners):
        return torch.full((CELLS, CELLS), STRAIGHT)

    points = _centres()[cells]
    seen = in_view(walls, points[:, None], points)
    hop = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    hop = hop.where(seen, torch.inf)
    onward = hop[corners]  # from each corner to every cell, by Floyd-Warshall
    for rank, corner in enumerate(corners):
        onward = onward.minimum(onward[:, corner, None] + onward[rank])
    hop.fill_diagonal_(torch.inf)
    shortest, heading = torch.full_like(hop, torch.inf), torch.full_like(hop, STRAIGHT)
    for rank, corner in enumerate(corners):
        length = hop[:, corner, None] + onward[rank]
        by_way_of = cells[corner] + CELLS * (FINE * onward[rank]).round()
        heading = by_way_of.where((length < shortest) & ~seen, heading)
        shortest = shortest.minimum(length)
    # A place in a wall, such as that of a colossus on a cliff, counts as the nearest open cell.
    nearest = torch.cdist(_centres(), points).argmin(1)
    return heading[nearest][:, nearest]
