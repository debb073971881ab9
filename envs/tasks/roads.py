"""The road maps of Traffic Junction: routes and cell ids."""

from collections.abc import Iterator
from dataclasses import dataclass

from commrl.envs.tasks.grid import DOWN, LEFT, RIGHT, UP

Cell = tuple[int, int]


@dataclass(frozen=True)
class Roads:
    """A square map with the same roads across and down. Traffic keeps to the right."""

    side: int
    starts: tuple[int, ...]  # each road's first row or column
    lanes: int
    entries: tuple[tuple[Cell, Cell], ...]  # cell and heading
    off_road_id: int

    def routes(self) -> list[list[Cell]]:
        """Every route, by entry, then by choice at each junction: straight, right, left."""
        turns = 2 if self.lanes > 1 else 0
        return [
            route for cell, heading in self.entries for route in self._drive([cell], heading, turns)
        ]

    def cell_ids(self) -> list[list[int]]:
        """Number the roads' cells, across then down; at a crossing the later number wins."""
        length = range(self.side)
        roads = [range(start, start + self.lanes) for start in self.starts]
        cells = [(row, col) for road in roads for row in road for col in length]
        cells += [(row, col) for road in roads for row in length for col in road]
        ids = {cell: number for number, cell in enumerate(cells)}
        return [[ids.get((row, col), self.off_road_id) for col in length] for row in length]

    def _drive(self, route: list[Cell], heading: Cell, turns: int) -> Iterator[list[Cell]]:
        ahead = list(self._ahead(route[-1], heading))
        axis = 0 if heading[0] else 1
        # A road that the car is already crossing belongs to the junction it has just used.
        roads = [s for s in self.starts if not s <= route[-1][axis] < s + self.lanes]
        road = next((s for cell in ahead for s in roads if cell[axis] == s), None)
        if road is None or not turns:
            yield route + ahead
            return
        right, left = (heading[1], -heading[0]), (-heading[1], heading[0])
        for choice in (heading, right, left):
            lane = road + (choice in (UP, RIGHT))
            reached = [cell[axis] for cell in ahead].index(lane) + 1
            yield from self._drive(route + ahead[:reached], choice, turns - 1)

    def _ahead(self, cell: Cell, heading: Cell) -> Iterator[Cell]:
        while True:
            cell = (cell[0] + heading[0], cell[1] + heading[1])
            if not (0 <= cell[0] < self.side and 0 <= cell[1] < self.side):
                return
            yield cell


MAPS = {
    # The original counts easy's ids on a side of 6, so one road cell shares the off-road id.
    "easy": Roads(7, (3,), 1, (((0, 3), DOWN), ((3, 0), RIGHT)), 12),
    "medium": Roads(
        14, (6,), 2, (((0, 6), DOWN), ((13, 7), UP), ((7, 0), RIGHT), ((6, 13), LEFT)), 56
    ),
    "hard": Roads(
        18,
        (4, 12),
        2,
        (
            *(((0, 4), DOWN), ((0, 12), DOWN), ((5, 0), RIGHT), ((13, 0), RIGHT)),
            *(((17, 5), UP), ((17, 13), UP), ((4, 17), LEFT), ((12, 17), LEFT)),
        ),
        144,
    ),
}
