"""SMACv2's extended partial observability: who may see an enemy that another saw first."""

import torch
from torch import Tensor

from commrl.envs.tasks.base import World

MOVES = 4  # an observation's values before its rows of enemies
HEALTH = 4  # in a row; it is above zero for exactly those who are in sight


def unseen(count: int, allies: int, enemies: int, device: torch.device) -> World:
    """The state before any enemy has been seen.

    `spotter` `[B, enemies]` is the agent that saw each enemy first, or -1. `rights`
    `[B, allies, enemies]` is True where an agent may see an enemy.
    """
    return {
        "spotter": torch.full((count, enemies), -1, device=device),
        "rights": torch.zeros(count, allies, enemies, dtype=torch.bool, device=device),
    }


def restrict(now: World, before: World, granted: Tensor, row_size: int) -> World:
    """Zero the enemies that an agent may not see in `now`, and return the new state.

    When an enemy is first seen, its spotter gains the right to see it, and so does each agent for
    which `granted` `[B, allies, enemies]` is True. The spotter's death clears those rights.
    """
    allies, enemies = granted.shape[1:]
    rows = now["observation"][..., MOVES : MOVES + enemies * row_size].unflatten(-1, (enemies, -1))
    rank = torch.arange(allies, device=granted.device)[:, None]
    lowest = rank.where(rows[..., HEALTH] > 0, allies).amin(1)
    spotter, dead = before["spotter"], now["legal"][..., 0]
    held = (spotter >= 0) & ~dead.gather(1, spotter.clamp(min=0))
    spotter = spotter.where(held, lowest.where(lowest < allies, -1))
    rights = before["rights"].where(held[:, None], granted | (rank == spotter[:, None]))
    rows *= rights.unsqueeze(-1)
    return {"spotter": spotter, "rights": rights}
