"""What SMAC's interface reports after a step: observations, masks, state and reward."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from commrl.core.lanes import flag, lanes_second
from commrl.envs.combat.battle import SIDE
from commrl.envs.combat.roster import Shape, Stats, Units, distance
from commrl.envs.combat.terrain import CELLS, square_of
from commrl.envs.combat.tick import ENERGY_CAP, FIRST_TARGET, NORTH, TICK

KILL_REWARD, WIN_REWARD, BEST_RETURN = 10.0, 200.0, 20.0


class Outcome(NamedTuple):
    """The results of a step, each a float tensor `[blocks, lanes, ...]`."""

    units: Tensor
    observation: Tensor
    legal: Tensor
    state: Tensor
    left: Tensor  # the allies whose lives have just ended
    totals: Tensor  # reward, whether it is over, whether it is won, dead allies, dead enemies


def outcome(
    before: Tensor,
    after: Tensor,
    action: Tensor,
    stats: Tensor,
    open_cells: Tensor,
    *,
    fixed: Shape,
) -> list[Tensor]:
    """Compute an `Outcome` from the stacked `Units` before and after a step."""
    earlier, units = Units(*before.unbind(1)), Units(*after.unbind(1))
    own = Stats(*stats.unbind(1))
    allies = fixed.allies
    reward, over, won = _result(earlier, units, own, fixed)
    in_range = _legal(units, own, open_cells, own.order_range, fixed)
    anywhere = torch.full_like(own.order_range, torch.inf)
    legal = in_range if fixed.masks_by_range else _legal(units, own, open_cells, anywhere, fixed)
    dead = flag(units.health <= 0)
    choices = torch.arange(fixed.actions, dtype=action.dtype, device=action.device)
    taken = flag(action[:, :, None] == choices[:, None]).flatten(1, 2)
    found = Outcome(
        after,
        _observation(units, own, in_range, fixed),
        legal,
        torch.cat([*_state(units, own, fixed), taken], 1),
        (flag(earlier.health > 0) * dead.maximum(over[:, None]))[:, :allies],
        torch.stack([reward, over, won, dead[:, :allies].sum(1), dead[:, allies:].sum(1)], 1),
    )
    return lanes_second(*found)


def _result(before: Units, now: Units, own: Stats, shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """The reward, whether the battle is over, and whether the allies have won."""
    allies = shape.allies
    damage_taken = before.health + before.shield - now.health - now.shield
    killed = flag(before.health > 0) - flag(now.health > 0)
    fighting = now.health * flag(own.healing == 0)
    lost, beaten = flag(fighting[:, :allies].sum(1) <= 0), flag(fighting[:, allies:].sum(1) <= 0)
    won = beaten * (1 - lost)
    earned = (damage_taken + KILL_REWARD * killed)[:, allies:].sum(1)
    # SMAC takes the absolute value, which pays for an enemy's healing too.
    earned = (earned.clamp(min=0) if shape.smacv2 else earned.abs()) + WIN_REWARD * won
    most = WIN_REWARD + (own.health + own.shield + KILL_REWARD)[:, allies:].sum(1)
    return earned * (BEST_RETURN / most), lost.maximum(beaten), won


def _legal(units: Units, own: Stats, open_cells: Tensor, reach: Tensor, shape: Shape) -> Tensor:
    """The action mask, `[blocks, allies, actions, lanes]`, for targets within `reach`."""
    allies, targets, living = shape.allies, shape.actions - FIRST_TARGET, flag(units.health > 0)
    x, y, alive = units.x[:, :allies], units.y[:, :allies], living[:, :allies]
    moves = []
    for to_x, to_y in [(x, y + 1), (x, y - 1), (x + 1, y), (x - 1, y)]:
        inside = (to_x.minimum(to_y) >= 0) & (to_x.maximum(to_y) < SIDE)
        cell = (own.layer[:, :allies] * CELLS + square_of(to_x, to_y)).long()
        moves.append(open_cells[cell] * alive * flag(inside))

    def near(side: slice, wanted: Tensor) -> Tensor:
        dx, dy = units.x[:, None, side] - x[:, :, None], units.y[:, None, side] - y[:, :, None]
        found = flag(distance(dx, dy) <= reach[:, :allies, None])
        found = found * wanted[:, None, side] * alive[:, :, None]
        return pad(found, [0, 0, 0, targets - found.shape[2]])

    aims = near(slice(allies, None), living)
    if shape.heals and allies <= targets:
        healer = flag(own.healing > 0)
        aims = aims.lerp(near(slice(allies), living * (1 - healer)), healer[:, :allies, None])
    return torch.cat([torch.stack([1 - alive, alive, *moves], 2), aims], 2)


def _unit_features(units: Units, own: Stats, shape: Shape, enemy: bool) -> list[Tensor]:
    """One side's health, shield and type, each `[blocks, side, lanes]`."""
    side = slice(shape.allies, None) if enemy else slice(shape.allies)
    shields = [units.shield / own.shield.clamp(min=1e-6)] if shape.shields[enemy] else []
    kinds = [flag(own.kind == kind).expand_as(units.x) for kind in range(shape.type_bits)]
    return [value[:, side] for value in (units.health / own.health, *shields, *kinds)]


def _observation(units: Units, own: Stats, legal: Tensor, shape: Shape) -> Tensor:
    allies, sight = shape.allies, own.sight[:, : shape.allies, None]
    x, y, alive = units.x[:, :allies, None], units.y[:, :allies, None], 1 - legal[:, :, 0]

    def rows(first: Tensor | float, their_x: Tensor, their_y: Tensor, *body: Tensor) -> Tensor:
        dx, dy = their_x - x, their_y - y
        apart = distance(dx, dy)
        seen = flag(apart < sight) * flag(body[0] > 0) * alive[:, :, None]
        features = [first, apart / sight, dx / sight, dy / sight, *body]
        return torch.stack([seen * feature for feature in features], 3).flatten(2, 3)

    foes = [
        units.x[:, allies:],
        units.y[:, allies:],
        *_unit_features(units, own, shape, enemy=True),
    ]
    flags = legal[:, :, FIRST_TARGET : FIRST_TARGET + foes[0].shape[1]]
    mine = _unit_features(units, own, shape, enemy=False)
    rank = torch.arange(allies, device=x.device)
    others = rank[:-1] + (rank[:-1] >= rank[:, None])
    place = [units.x[:, :allies] / SIDE, units.y[:, :allies] / SIDE] if shape.smacv2 else []
    before_type = len(mine) - shape.type_bits
    itself = [*mine[:before_type], *place, *mine[before_type:]]
    parts = [
        legal[:, :, NORTH:FIRST_TARGET],
        rows(flags, *(value[:, None] for value in foes)),
        rows(1.0, *(value[:, others] for value in (units.x, units.y, *mine))),
        torch.stack([value * alive for value in itself], 2),
    ]
    return torch.cat(parts, 2)


def _state(units: Units, own: Stats, shape: Shape) -> list[Tensor]:
    x, y = (units.x - SIDE / 2) / SIDE, (units.y - SIDE / 2) / SIDE
    charge = units.cooldown / (TICK * own.cooldown_scale).where(own.healing == 0, ENERGY_CAP)
    sides = []
    for enemy, side in enumerate([slice(shape.allies), slice(shape.allies, None)]):
        health, *rest = _unit_features(units, own, shape, bool(enemy))
        middle = [x, y] if enemy else [charge, x, y]
        features = [health, *(value[:, side] for value in middle), *rest]
        sides.append(torch.stack([value * flag(health > 0) for value in features], 2).flatten(1, 2))
    return sides
