"""A battle's units as tensors: allies first, then enemies.

The rules work on `[blocks, units, lanes]`, where environments fill the lanes of each block. With
that axis last, every loop over units or pairs of units is vectorised.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from commrl.envs.combat.battle import Army, Unit

LEAST_SCAN, SCAN_PAST_RANGE = 5.0, 0.5


class Units(NamedTuple):
    """What changes. Each is [blocks, U, lanes]."""

    x: Tensor
    y: Tensor
    health: Tensor  # 0 when dead
    shield: Tensor
    cooldown: Tensor  # seconds until it can attack; a healer's energy
    calm: Tensor  # seconds since it was hurt
    target: Tensor  # a unit's index, or -1


class Stats(NamedTuple):
    """What does not. Each is [U, 1], and most are `Unit`'s fields."""

    health: Tensor
    shield: Tensor
    armour: Tensor
    regeneration: Tensor
    hits: Tensor
    splash: Tensor
    healing: Tensor
    range: Tensor
    cooldown: Tensor
    cooldown_scale: Tensor
    speed: Tensor
    radius: Tensor
    scan: Tensor  # how far an enemy looks for a target
    kind: Tensor  # its place in the one-hot type
    layer: Tensor  # of the terrain
    footing: Tensor  # its layer when it stands: a cliff can be crossed, but not stood on
    number: Tensor  # its own index
    hand: Tensor  # ±1, the side on which it walks round others


class Pairs(NamedTuple):
    """One unit to another. Each is [U, U, 1]."""

    harm: Tensor  # one attack's damage, before armour; 0 if it cannot hit
    may_target: Tensor  # 1 if it can hit or heal the other
    contact: Tensor  # the distance at which they collide; 0 if they never do
    friend: Tensor


class Shape(NamedTuple):
    """All that decides which operations a battle needs."""

    allies: int
    actions: int
    shields: tuple[bool, bool]  # of allies and of enemies
    type_bits: int
    heals: bool
    splashers: tuple[int, ...]
    has_corners: bool


def tables(allies: Army, enemies: Army, layers: tuple[str, ...], hunts: bool) -> tuple[Tensor, ...]:
    """`Stats` and `Pairs`, each stacked: few arguments make a compiled call cheap."""
    units = allies.units + enemies.units
    index = range(len(units))
    derived = {
        "scan": [
            torch.inf if hunts or u.healing else max(LEAST_SCAN, u.range + SCAN_PAST_RANGE)
            for u in units
        ],
        "kind": allies.kinds + enemies.kinds,
        "layer": [layers.index(unit.moves) for unit in units],
        "footing": [layers.index("air" if u.moves == "air" else "ground") for u in units],
        "number": list(index),
        "hand": [(-1) ** i for i in index],
    }
    stats = [derived.get(name) or [getattr(u, name) for u in units] for name in Stats._fields]

    def pair(i: int, j: int) -> tuple[float, ...]:
        one, other = units[i], units[j]
        friend = (i < len(allies.units)) == (j < len(allies.units))
        harm = 0.0 if friend else _harm(one, other)
        heals = friend and one.healing and other.biological and not other.healing
        contact = one.radius + other.radius if i != j and one.moves == other.moves else 0.0
        return harm, bool(harm or heals), contact, friend

    pairs = torch.tensor([[pair(i, j) for j in index] for i in index], dtype=torch.float32)
    return torch.tensor(stats).float()[..., None], pairs.permute(2, 0, 1)[..., None].contiguous()


def _harm(attacker: Unit, target: Unit) -> float:
    if not attacker.damage or (target.moves == "air" and not attacker.hits_air):
        return 0.0
    return attacker.hits * (attacker.damage + attacker.bonus * target.armoured)


def flag(condition: Tensor) -> Tensor:
    """As 0 or 1. Compiled code stores booleans one at a time, and floats a vector at a time."""
    return condition.float()


def distance(dx: Tensor, dy: Tensor) -> Tensor:
    return (dx * dx + dy * dy).sqrt()
