"""One sixteenth of a game second: enemies choose targets, then all units fight and move at once."""

from typing import Any

import torch
from torch import Tensor

from commrl.core.lanes import flag
from commrl.envs.combat.roster import Pairs, Shape, Stats, Units, distance, pairs_of, unit_indices
from commrl.envs.combat.terrain import Terrain, wall_at, waypoint

TICK = 1 / 16
NORTH, SOUTH, EAST, WEST, FIRST_TARGET = range(2, 7)  # after no-op and stop
MOVE = 2.0
SHORTEST_DELAY, LONGEST_DELAY = -1 / 16, 1 / 8  # added to a cooldown
SHIELD_DELAY, SHIELD_RATE = 10.0, 2.0
ENERGY_START, ENERGY_RATE, ENERGY_CAP, ENERGY_PER_HEALTH = 50.0, 0.5625, 200.0, 0.33
HEALER_SCAN = 6.0
HELP_RANGE = 4.0  # how much farther off an enemy notices a unit that has just fired
# A waiting enemy returns only to within this of its start, so that a group does not jostle.
WAITING_RADIUS = 1.5
SPLASH_DEPTH = 0.3
LEAST_DAMAGE = 0.5  # of a hit on health, whatever the armour
# The share of a push that is turned sideways: enough to get round two bodies that touch.
SIDESTEP = 0.7
_IDLE = 1e3  # the rank of an idle unit in `_pushes`, above any walker's
_NO_TARGET = 2.0**23
_SPENT = 1e6  # a cooldown that outlasts any episode


def tick(
    state: Tensor,
    action: Tensor,
    cooldown_noise: Tensor,
    goals: Tensor,
    stats: Tensor,
    pairs: Tensor,
    *terrain: Tensor,
    fixed: Shape,
) -> tuple[Tensor]:
    """Return the next `state`, which is `Units` stacked on axis 1.

    `action` and `cooldown_noise`, a uniform draw for each unit, are the same for a step's ticks.
    """
    units, own, shape = Units(*state.unbind(1)), Stats(*stats.unbind(1)), fixed
    pair = pairs_of(own, shape.allies) if shape.drawn else Pairs(*pairs)
    field, number = Terrain(*terrain), unit_indices(units.x)
    ordered, dest_x, dest_y, marches = _orders(units, own, action, goals)
    if shape.enemy_waits:
        strayed = flag(distance(dest_x - units.x, dest_y - units.y) > WAITING_RADIUS)
        marches = marches.where(number < shape.allies, strayed)
    target = torch.cat([ordered, _enemy_targets(units, own, pair, shape)], 1)
    index = target.clamp(min=0).long()

    def of_target(value: Tensor) -> Tensor:
        return value.expand_as(target).gather(1, index)

    alive = flag(units.health > 0)
    engaged = alive * flag(of_target(units.health).minimum(target + 1) > 0)
    goal_x = of_target(units.x).where(engaged > 0, dest_x)
    goal_y = of_target(units.y).where(engaged > 0, dest_y)
    left = distance(goal_x - units.x, goal_y - units.y)
    left = left - (own.radius + of_target(own.radius)) * engaged
    in_range = engaged * flag(left <= own.range)
    walks = alive * (1 - in_range) * engaged.maximum(marches)

    cooldown = (units.cooldown - TICK).clamp(min=0)
    fires = in_range * flag(cooldown + own.healing <= 0)
    cooldown = cooldown + fires * (
        own.cooldown + SHORTEST_DELAY + (LONGEST_DELAY - SHORTEST_DELAY) * cooldown_noise
    )
    shot = fires * flag(own.blast == 0) * (target + 1) - 1
    # A baneling that is killed explodes in the next tick. A huge cooldown then marks it as spent.
    explodes = flag(own.blast > 0) * fires.maximum((1 - alive) * flag(cooldown <= 0))
    shield, health, unhurt_for = _hurt(
        units, own, *_incoming(units, own, pair, shape, shot, explodes, goal_x, goal_y)
    )
    if shape.blasters:
        health, cooldown = health * (1 - explodes), cooldown + _SPENT * explodes
    gained = own.regeneration * TICK
    if shape.heals:
        energy, missing = units.cooldown, of_target(own.health - units.health)
        given = (own.healing * TICK).minimum(energy / ENERGY_PER_HEALTH).minimum(missing) * in_range
        energy = (energy - ENERGY_PER_HEALTH * given + ENERGY_RATE * TICK).clamp(max=ENERGY_CAP)
        cooldown = energy.where(own.healing > 0, cooldown)
        gained = gained + given[:, :, None].where(target[:, :, None] == number, 0).sum(1)
    survives = flag(health > 0)
    health = (health.clamp(min=0) + gained).minimum(own.health) * survives
    shield = (shield + SHIELD_RATE * TICK * flag(unhurt_for > SHIELD_DELAY)).minimum(
        own.shield
    ) * survives

    onward: Tensor | float = 0.0
    if shape.has_corners:
        goal_x, goal_y, onward = waypoint(field.paths, own.layer, units.x, units.y, goal_x, goal_y)
    ahead = distance(goal_x - units.x, goal_y - units.y).clamp(min=1e-6)
    share = (own.speed * TICK).minimum(left) / ahead * walks
    step_x, step_y = share * (goal_x - units.x), share * (goal_y - units.y)
    rank = walks * (ahead + onward) + (1 - walks - 2 * in_range) * _IDLE
    push_x, push_y = _pushes(units.x + step_x, units.y + step_y, alive, walks, rank, pair)
    side = 1 - 2 * (number - 2 * (number / 2).floor())  # +1 or -1: which way it sidesteps
    turn = SIDESTEP * side * walks * engaged.maximum(flag(number >= shape.allies))
    step_x, step_y = step_x + push_x - turn * push_y, step_y + push_y + turn * push_x
    share = (own.speed * TICK / distance(step_x, step_y).clamp(min=1e-6)).clamp(max=1) * alive
    x, y = units.x + share * step_x, units.y + share * step_y
    room, out_x, out_y = wall_at(field.walls, x, y, own.layer.where(walks > 0, own.footing))
    overlap = (own.radius - room).clamp(min=0).minimum(2 * own.speed * TICK)
    x, y = x + overlap * out_x, y + overlap * out_y
    return (
        torch.stack([x, y, health, shield, cooldown, unhurt_for, engaged * (target + 1) - 1], 1),
    )


def _orders(units: Units, own: Stats, action: Tensor, goals: Tensor) -> tuple[Tensor, ...]:
    """Decode actions and goals.

    Returns each ally's target, or -1. Then, for all units, the x and y to walk to when they have no
    target, and 1 where they do walk.
    """
    allies = action.shape[1]
    chosen = action - FIRST_TARGET + allies * flag(own.healing[:, :allies] == 0)
    east = flag(action == EAST) - flag(action == WEST)
    north = flag(action == NORTH) - flag(action == SOUTH)
    return (
        chosen.where(action >= FIRST_TARGET, -1),
        torch.cat([units.x[:, :allies] + MOVE * east, goals[:, 0]], 1),
        torch.cat([units.y[:, :allies] + MOVE * north, goals[:, 1]], 1),
        torch.cat([east.abs() + north.abs(), torch.ones_like(goals[:, 0])], 1),
    )


def _enemy_targets(units: Units, own: Stats, pair: Pairs, shape: Shape) -> Tensor:
    """Each enemy's target, or -1.

    A fighter keeps a target that is in range or fighting back, and otherwise takes the nearest that
    it notices. A healer takes the most hurt friend nearby, or follows the nearest.
    """
    number = unit_indices(units.x)
    first, last = shape.allies, len(number) if shape.heals else shape.allies
    me, other = (
        Units(*(x[:, first:, None] for x in units)),
        Units(*(x[:, None, :last] for x in units)),
    )
    mine, theirs = (
        Stats(*(x[:, first:, None] for x in own)),
        Stats(*(x[:, None, :last] for x in own)),
    )
    apart = distance(other.x - me.x, other.y - me.y)
    gap = apart - mine.radius - theirs.radius
    gap = gap.where(other.target != number[first:, None], 0)  # an attacker counts as in range
    order = (1 + apart).where((me.target != number[:last]) | (gap > mine.range), 0)
    if shape.heals:
        hurt = (other.health < theirs.health) & (apart <= HEALER_SCAN)
        order = (other.health / theirs.health).where(hurt, 1 + apart).where(mine.healing > 0, order)
    # An ally that has just fired is noticed from farther off. Otherwise a team could pick off a
    # waiting army one by one, from just outside the others' scan.
    scan = mine.scan + HELP_RANGE * flag(other.cooldown > 0) * flag(theirs.healing == 0)
    possible = (gap <= scan) & (other.health * pair.may_target[:, first:, :last] > 0)
    # The index is packed into the low digits, since `amin` vectorises far better than `argmin`.
    best = (256 * (256 * order).floor() + number[:last]).where(possible, _NO_TARGET).amin(2)
    return (best - 256 * (best / 256).floor()).where(best < _NO_TARGET, -1)


def _incoming(
    units: Units,
    own: Stats,
    pair: Pairs,
    shape: Shape,
    shot: Tensor,
    explodes: Tensor,
    x: Tensor,
    y: Tensor,
) -> tuple[Tensor, Tensor]:
    """The damage and the number of hits on each unit. `shot` is whom each fires at, at (x, y)."""
    number, radius = unit_indices(shot), own.radius[:, None]
    strikes: list[tuple[Any, Tensor]] = [(slice(None), flag(shot[:, :, None] == number))]
    if rows := _rows(shape.splashers):
        shot, x, y, width = (value[:, rows, None] for value in (shot, x, y, own.splash))
        aim_x, aim_y = x - units.x[:, rows, None], y - units.y[:, rows, None]
        length = distance(aim_x, aim_y).clamp(min=1e-6)
        # Stacking makes the compiled code compute these once, and not again for every pair.
        sweeps = flag(shot >= 0) * flag(width > 0)
        each = torch.stack([aim_x / length, aim_y / length, x, y, shot, sweeps], 1)
        aim_x, aim_y, x, y, shot, sweeps = each.unbind(1)
        dx, dy = units.x[:, None] - x, units.y[:, None] - y
        along = ((dx * aim_x + dy * aim_y).abs() - SPLASH_DEPTH / 2).clamp(min=0)
        across = ((dx * aim_y - dy * aim_x).abs() - width / 2).clamp(min=0)
        touched = flag(along * along + across * across <= radius * radius) * sweeps
        strikes.append((rows, touched * flag(pair.damage[:, rows] > 0) * flag(shot != number)))
    if rows := _rows(shape.blasters):
        dx, dy = (value[:, None] - value[:, rows, None] for value in (units.x, units.y))
        near = dx * dx + dy * dy <= (own.blast[:, rows, None] + radius) ** 2
        strikes.append((rows, flag(near & (pair.damage[:, rows] > 0)) * explodes[:, rows, None]))
    damage = [(pair.damage[:, rows] * struck).sum(1) for rows, struck in strikes]
    hits = [(own.hits[:, rows, None] * struck).sum(1) for rows, struck in strikes]
    return sum(damage[1:], damage[0]), sum(hits[1:], hits[0])


def _rows(slots: tuple[int, ...]) -> slice | list[int]:
    """As a slice if they adjoin, which compiles to faster code than a list does."""
    adjoin = slots and len(slots) == slots[-1] - slots[0] + 1
    return slice(slots[0], slots[-1] + 1) if adjoin else list(slots)


def _hurt(units: Units, own: Stats, damage: Tensor, hits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the new shield, health and time unhurt.

    Shields absorb damage first, and armour is taken off what is left of each hit.
    """
    absorbed = damage.minimum(units.shield)
    each = (damage / hits.clamp(min=1)).clamp(min=1e-6)
    whole = ((damage - absorbed) / each + 1e-4).floor()
    rest = damage - absorbed - whole * each
    lost = whole * (each - own.armour).clamp(min=LEAST_DAMAGE) + (rest - own.armour).clamp(min=0)
    return (
        units.shield - absorbed,
        units.health - lost,
        (units.unhurt_for + TICK).where(hits == 0, 0),
    )


def _pushes(
    x: Tensor, y: Tensor, alive: Tensor, walks: Tensor, rank: Tensor, pair: Pairs
) -> tuple[Tensor, Tensor]:
    """How far each unit gives way to the bodies that it overlaps.

    Among friends the higher `rank` gives way: the idle to walkers, walkers to those nearer their
    goal, and all to those who fire. So a crowd cannot crush its front. Foes push only walkers.
    """
    dx, dy = x[:, :, None] - x[:, None], y[:, :, None] - y[:, None]
    i_walk, it_walks = walks[:, :, None], walks[:, None]
    overlap = (pair.contact * alive[:, None] * (dx * dx + dy * dy + 1e-8).rsqrt() - 1).clamp(min=0)
    to_friend = ((rank[:, :, None] - rank[:, None]) * 16 + 0.5).clamp(0, 1)
    share = overlap * (pair.friend * to_friend + (1 - pair.friend) * i_walk * (1 - it_walks / 2))
    return (share * dx).sum(2), (share * dy).sum(2)
