"""SMACv2's extended partial observability: who may see an enemy that another saw first."""

import torch
from torch import Tensor

from commrl.envs.tasks.base import World

MOVES = 4  # an observation's values before its rows of enemies
HEALTH = 4  # in a row; it is above zero for exactly those who are in sight


def unseen(count: int, allies: int, enemies: int, device: torch.device) -> World:
    """`spotter` [B, E] is who saw each enemy first, or -1; `rights` [B, A, E] is who may see it."""
    return {
        "spotter": torch.full((count, enemies), -1, device=device),
        "rights": torch.zeros(count, allies, enemies, dtype=torch.bool, device=device),
    }


def restrict(now: World, before: World, lucky: Tensor, row_size: int) -> World:
    """Blank in `now` the enemies that an agent has no right to see, and return the new rights.

    The `lucky` [B, A, E] gain a right along with a first spotter. Its death ends them all.
    """
    allies, enemies = lucky.shape[1:]
    rows = now["observation"][..., MOVES : MOVES + enemies * row_size].unflatten(-1, (enemies, -1))
    rank = torch.arange(allies, device=lucky.device)[:, None]
    lowest = rank.where(rows[..., HEALTH] > 0, allies).amin(1)
    spotter, dead = before["spotter"], now["legal"][..., 0]
    held = (spotter >= 0) & ~dead.gather(1, spotter.clamp(min=0))
    spotter = spotter.where(held, lowest.where(lowest < allies, -1))
    rights = before["rights"].where(held[:, None], lucky | (rank == spotter[:, None]))
    rows *= rights.unsqueeze(-1)
    return {"spotter": spotter, "rights": rights}
