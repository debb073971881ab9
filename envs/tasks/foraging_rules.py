"""Foraging's step and observations, as functions that can be compiled.

`things` `[blocks, 3, F + N, lanes]` are the foods in row-major order and then the agents, each as
row, column and level. A food that is gone is all zeros. Results have their lanes on axis 1.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from commrl.core.lanes import flag, lanes_second

UP, DOWN, LEFT, RIGHT, LOAD = range(1, 6)  # action 0 stays
BASE = 128  # above any row or column plus one, so that a thing packs into one float exactly


class Rules(NamedTuple):
    """The options that the compiled functions take as constants."""

    size: int
    foods: int
    sight: int
    penalty: float
    layered: bool


def advance(things: Tensor, action: Tensor, spawned: Tensor, *, fixed: Rules) -> list[Tensor]:
    """Return the next `things`, each agent's reward, their sum, and the food levels' sum."""
    food, agents = things.tensor_split([fixed.foods], 2)
    place, level, food_level = agents[:, :2], agents[:, 2, :, None], food[:, 2, None]
    present = flag(food_level > 0)

    move = [
        flag(action == more) - flag(action == less) for less, more in [(UP, DOWN), (LEFT, RIGHT)]
    ]
    goal = (place + torch.stack(move, 1)).clamp(0, fixed.size - 1)
    goal = goal.lerp(place, (flag(_manhattan(goal, food) == 0) * present).sum(2)[:, None])
    contenders = flag(_manhattan(goal, goal) == 0).sum(2)
    place = place.lerp(goal, flag(contenders == 1)[:, None])

    loads = flag(_manhattan(place, food) == 1) * present * flag(action == LOAD)[:, :, None]
    strength = (loads * level).sum(1, keepdim=True)
    taken = flag(strength >= food_level)
    share = taken * food_level / (strength * spawned[:, None, None]).clamp(min=1)
    reward = (loads * (level * share - fixed.penalty * (1 - taken))).sum(2)
    food = food * (1 - taken)
    after = torch.cat([food, torch.cat([place, agents[:, 2:]], 1)], 2)
    return lanes_second(after, reward, reward.sum(1), food[:, 2].sum(1))


def observe(things: Tensor, *, fixed: Rules) -> list[Tensor]:
    """Return a list that holds the observations, `[blocks, lanes, N, obs_size]`."""
    return lanes_second((_layered if fixed.layered else _listed)(things, fixed))


def _listed(things: Tensor, rules: Rules) -> Tensor:
    """The foods in sight, the agent itself, and the others in sight; (-1, -1, 0) fills gaps."""
    foods, sight = rules.foods, rules.sight
    own = things[:, :2, foods:, None]
    corner = (own - sight).clamp(min=0)

    def packed(others: Tensor, farthest: Tensor) -> Tensor:
        """Level, row and column as the digits of one number, or 0 if out of sight."""
        place = others[:, :2, None] - corner
        margin = place.minimum(farthest - others[:, :2, None])
        level = others[:, 2, None]
        visible = flag(margin[:, 0].minimum(margin[:, 1]).minimum(level - 1) >= 0)
        return visible * ((level * BASE + place[:, 0] + 1) * BASE + place[:, 1] + 1)

    food = packed(things[:, :, :foods], own + sight)
    # As in lbforaging, the window for agents is full-sized even where the grid's edge clips its
    # corner. Near an edge, agents are therefore seen from farther off than foods.
    agents = packed(things[:, :, foods:], corner + 2 * sight)
    itself = torch.eye(agents.shape[1], device=things.device)[..., None]
    others = _zeros_last(agents * (1 - itself))[:, :, :-1]
    listed = torch.cat([_zeros_last(food), (agents * itself).sum(2, keepdim=True), others], 2)
    high, level = (listed / BASE).floor(), (listed / BASE**2).floor()
    return torch.stack([high - BASE * level - 1, listed - BASE * high - 1, level], 3).flatten(2, 3)


def _zeros_last(packed: Tensor) -> Tensor:
    """Move the zeros to the end of axis 2, and keep the others' order."""
    # The compiler vectorises these running sums, but not `cumsum`.
    before = accumulate(flag(packed > 0).unbind(2)[:-1], initial=torch.zeros_like(packed[:, :, 0]))
    return torch.zeros_like(packed).scatter_add(2, torch.stack(list(before), 2).long(), packed)


def _layered(things: Tensor, rules: Rules) -> Tensor:
    """Agents' levels, foods' levels, and 1 where a cell is free, in a centred window."""
    window, (food, agents) = 2 * rules.sight + 1, things.tensor_split([rules.foods], 2)
    # Of agents that share a cell, the last is shown.
    later = things.new_ones(agents.shape[2], agents.shape[2]).triu(1)[..., None]
    last = flag((flag(_manhattan(agents, agents) == 0) * later).sum(2) == 0)
    corner = agents[:, :2, :, None] - rules.sight

    def layer(others: Tensor, level: Tensor) -> Tensor:
        place = others[:, :2, None] - corner
        row, column = (inside := place.clamp(0, window - 1)).unbind(1)
        level = level[:, None] * flag((place - inside).abs().sum(1) == 0)
        empty = level.new_zeros(*level.shape[:2], window**2, level.shape[-1])
        return empty.scatter_add(2, (row * window + column).long(), level)

    layers = [layer(agents, agents[:, 2] * last), layer(food, food[:, 2])]
    reach = corner + torch.arange(window, device=things.device)[:, None]
    rows, columns = flag(reach.clamp(0, rules.size - 1) == reach).unbind(1)
    on_grid = (rows[:, :, :, None] * columns[:, :, None]).flatten(2, 3)
    return torch.cat([*layers, on_grid * flag(layers[0] + layers[1] == 0)], 2)


def _manhattan(some: Tensor, others: Tensor) -> Tensor:
    """The Manhattan distance between each pair: `[blocks, some, others, lanes]`."""
    rows, columns = (some[:, :2, :, None] - others[:, :2, None]).abs().unbind(1)
    return rows + columns
