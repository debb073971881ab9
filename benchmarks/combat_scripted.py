"""Scripted allies for the combat simulator. All but `guided` read only observations and masks.

python benchmarks/combat_scripted.py prints their scores on every map.
"""

from functools import partial

import torch

from commrl import envs
from commrl.core import keys
from commrl.envs.combat.battle import PRESETS
from commrl.envs.combat.terrain import waypoint

WAITS = (0, 12)  # steps


def at_random(env, now):
    return (torch.rand(now[keys.ACTION_MASK].shape) + now[keys.ACTION_MASK]).argmax(-1)


def focus_fire(env, now):
    """Shoot the weakest in range; else close on the nearest in sight; else advance."""
    options, legal, seen = env.task.options, now[keys.ACTION_MASK], now[keys.OBSERVATION]
    allies, shape = env.n_agents, env.task.shape
    ally, enemy = (5 + shields + shape.type_bits for shields in shape.shields)
    count = (env.obs_size - allies * ally) // enemy
    foes = seen[..., 4 : 4 + count * enemy].unflatten(-1, (count, enemy))
    friends = seen[..., 4 + count * enemy : 4 - ally].unflatten(-1, (allies - 1, ally))
    visible, in_range = foes[..., 1] > 0, legal[..., 6:].clone()
    if medivacs := "medivac" in options.allies:  # marauders come first and medivacs last
        visible[:, :2, -1] = in_range[:, :2, -1] = False
    weakness = foes[..., 4 : 5 + shape.shields[1]].sum(-1) + 1e-3 * foes[..., 1]
    attack = 6 + weakness.where(in_range, torch.inf).argmin(-1)
    ahead = torch.tensor(options.enemy_start) - torch.tensor(options.ally_start)
    move = _towards(foes, visible, ahead.float())
    if medivacs:
        health = friends[:, -1, :, 4].where(in_range[:, -1, : allies - 1], 1)
        attack[:, -1] = (6 + health.argmin(-1)).where(health.amin(-1) < 1, 1)
        move[:, -1] = _towards(friends, friends[..., 0] > 0, ahead.float())[:, -1]
    move = move.where(legal.gather(-1, move[..., None])[..., 0], 1)
    return attack.where(in_range.any(-1), move) * ~legal[..., 0]


def guided(env, now, wait):
    """From the true state: after `wait` steps, go the shortest way to the overlord and attack."""
    legal, (x, y) = now[keys.ACTION_MASK], env.world["units"][:, :2, : env.n_agents].unbind(1)
    to_x, to_y, _ = waypoint(env.task._terrain.paths, torch.zeros_like(x), x, y, x[:, :1], y[:, :1])
    gains = torch.stack([to_y - y, y - to_y, to_x - x, x - to_x], -1)
    move = 2 + gains.where(legal[..., 2:6], -torch.inf).argmax(-1)
    move = move.where(env.world["step"].view(-1, 1) >= wait, 1)
    move[:, 0] = 1
    attack = 6 + legal[..., 6:].float().argmax(-1)
    return attack.where(legal[..., 6:].any(-1), move) * ~legal[..., 0]


def _towards(rows, visible, otherwise):
    nearest = rows[..., 1].where(visible, torch.inf).argmin(-1)
    way = rows[..., 2:4].take_along_dim(nearest[..., None, None], -2)[..., 0, :]
    dx, dy = way.where(visible.any(-1, keepdim=True), otherwise).unbind(-1)
    return torch.where(dx.abs() > dy.abs(), 4 + (dx < 0), 2 + (dy < 0))


def score(env, player):
    """Return, win and length of one episode in each environment."""
    now, total = env.reset(), 0
    while not now[keys.DONE].all():
        now.update({keys.ACTION: player(env, now), "_step": ~now[keys.DONE][:, 0]})
        now = env.step(now.exclude(keys.REWARD))["next"]
        total = total + now[keys.REWARD].mean((1, 2))
    return total, now[keys.SUCCESS][:, 0], env.world["step"]


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| Map | Random | Focus fire |\n|---|---|---|")
    for task in (f"combat/{name}" for name, options in PRESETS.items() if not options.starts):
        scores = [score(envs.make(task, 256), player) for player in (at_random, focus_fire)]
        cells = [f"{total.mean():.1f} ({won.float().mean():.0%})" for total, won, _ in scores]
        print(f"| `{task.removeprefix('combat/')}` |", " | ".join(cells), "|", flush=True)
    for task in ("combat/1o2r_vs_4r", "combat/1o10b_vs_1r"):
        for wait in WAITS:
            _, won, _ = score(envs.make(task, 1024), partial(guided, wait=wait))
            print(f"{task}, guided after {wait} steps: {won.float().mean():.0%}")
