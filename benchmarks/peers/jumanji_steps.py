"""Jumanji's foraging under random play; `foraging_steps.py` runs it.

Its own auto-reset would draw a new start at every step, so all are reset at the time limit.
"""

import statistics
import sys
import time

import jax
from jumanji.environments.routing.lbf.env import LevelBasedForaging
from jumanji.environments.routing.lbf.generator import RandomGenerator

LIMIT = 50
size, agents, foods, sight, coop, count, steps, turns = map(int, sys.argv[1:])
generator = RandomGenerator(size, agents, foods, fov=sight, force_coop=bool(coop))
env = LevelBasedForaging(generator, time_limit=LIMIT)


@jax.jit
def episode(key: jax.Array) -> jax.Array:
    def step(state: object, key: jax.Array) -> tuple[object, jax.Array]:
        state, now = jax.vmap(env.step)(state, jax.random.randint(key, (count, agents), 0, 6))
        return state, now.observation.agents_view.sum() + now.reward.sum()

    start, play = jax.random.split(key)
    state, _ = jax.vmap(env.reset)(jax.random.split(start, count))
    return jax.lax.scan(step, state, jax.random.split(play, LIMIT))[1]


def speed() -> float:
    began = time.process_time()
    for seed in range(steps // LIMIT):
        episode(jax.random.key(seed)).block_until_ready()
    return count * steps / (time.process_time() - began)


speed()  # compiles
print(statistics.median(speed() for _ in range(turns)))
