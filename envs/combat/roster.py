"""A battle's units as tensors, `[blocks, units, lanes]`: allies first, then enemies."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from commrl.core.lanes import flag
from commrl.envs.combat.battle import Army, CombatOptions, Unit

LEAST_SCAN, SCAN_PAST_RANGE = 5.0, 0.5


class Units(NamedTuple):
    """The units' changing state. Each field is `[blocks, U, lanes]`."""

    x: Tensor
    y: Tensor
    health: Tensor  # 0 when dead
    shield: Tensor
    cooldown: Tensor  # seconds until it can attack; a healer's energy
    unhurt_for: Tensor  # seconds since it was hurt
    target: Tensor  # a unit's index, or -1


class Stats(NamedTuple):
    """The units' fixed attributes, most of which are fields of `Unit`.

    Each is `[1, U, 1]`, or `[blocks, U, lanes]` if each episode draws its own teams.
    """

    health: Tensor
    shield: Tensor
    armour: Tensor
    regeneration: Tensor
    damage: Tensor
    bonus: Tensor
    light_bonus: Tensor
    hits: Tensor
    splash: Tensor
    blast: Tensor
    healing: Tensor
    range: Tensor
    sight: Tensor
    order_range: Tensor
    cooldown: Tensor
    cooldown_scale: Tensor
    speed: Tensor
    radius: Tensor
    armoured: Tensor
    light: Tensor
    biological: Tensor
    hits_air: Tensor
    flies: Tensor
    scan: Tensor  # how far an enemy looks for a target
    kind: Tensor  # its place in the one-hot type
    layer: Tensor  # the index of the terrain layer that it moves in
    footing: Tensor  # its layer when it stands: a cliff can be crossed, but not stood on


class Pairs(NamedTuple):
    """Tables from one unit to another. Each is `[1, U, U, 1]`, or batched as `Stats` are."""

    damage: Tensor  # one attack's damage, before armour; 0 if it cannot hit
    may_target: Tensor  # 1 if it can hit or heal the other
    contact: Tensor  # the distance at which they collide; 0 if they never do
    friend: Tensor


class Shape(NamedTuple):
    """The constants that decide which operations a battle needs, and so what is compiled."""

    allies: int
    actions: int
    shields: tuple[bool, bool]  # of allies and of enemies
    type_bits: int
    heals: bool
    splashers: tuple[int, ...]  # the slots that may hold a unit with splash damage
    blasters: tuple[int, ...]  # the slots that may hold a unit that explodes
    has_corners: bool  # some paths must bend round walls
    enemy_waits: bool
    drawn: bool  # teams differ between environments
    smacv2: bool
    masks_by_range: bool


def kinds_table(armies: Sequence[Army], layers: tuple[str, ...], options: CombatOptions) -> Tensor:
    """`[field of Stats, K]`: a column for each of the allies' kinds, and then the enemies'."""

    def column(unit: Unit, kind: int, agent: bool) -> list[float]:
        scan = max(LEAST_SCAN, unit.range + SCAN_PAST_RANGE) if unit.scan is None else unit.scan
        derived = {
            "sight": (unit.sight or options.sight) if agent else 0,
            "flies": unit.moves == "air",
            "scan": torch.inf if options.enemy_hunts or unit.healing else scan,
            "kind": kind,
            "layer": layers.index(unit.moves),
            "footing": layers.index("air" if unit.moves == "air" else "ground"),
        }
        return [derived[name] if name in derived else getattr(unit, name) for name in Stats._fields]

    columns = [
        column(unit, kind, army is armies[0])
        for army in armies
        for kind, unit in enumerate(army.kinds.values())
    ]
    return torch.tensor(columns, dtype=torch.float32).T.contiguous()


def pairs_of(own: Stats, allies: int) -> Pairs:
    one, other = Stats(*(x[:, :, None] for x in own)), Stats(*(x[:, None] for x in own))
    number = unit_indices(own.health)
    side = flag(number < allies)
    friend = flag(side[:, None] == side)[None]
    each = one.damage + one.bonus * other.armoured + one.light_bonus * other.light
    reaches = flag(one.damage > 0) * (1 - other.flies * (1 - one.hits_air))
    damage = (1 - friend) * reaches * one.hits * each
    heals = friend * flag(one.healing > 0) * other.biological * flag(other.healing == 0)
    collides = flag(one.layer == other.layer) * flag(number[:, None] != number)
    return Pairs(damage, flag(damage + heals > 0), (one.radius + other.radius) * collides, friend)


def unit_indices(per_unit: Tensor) -> Tensor:
    """`[U, 1]`: each unit's index, as a float."""
    return torch.arange(per_unit.shape[1], dtype=torch.float32, device=per_unit.device)[:, None]


def distance(dx: Tensor, dy: Tensor) -> Tensor:
    return (dx * dx + dy * dy).sqrt()
