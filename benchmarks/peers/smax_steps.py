"""Random legal play in JaxMARL's SMAX. It needs an environment with `pip install jaxmarl`.

Given MAP ENVS STEPS, it prints frames per CPU-second once for each line that it reads.
"""

import sys
import time

import jax
from jaxmarl import make
from jaxmarl.environments.smax import map_name_to_scenario

name, envs, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
env = make("HeuristicEnemySMAX", scenario=map_name_to_scenario(name))


def step(key, state):
    key, *draws = jax.random.split(key, 1 + env.num_agents)
    legal = env.get_avail_actions(state)
    actions = {
        agent: jax.random.categorical(draw, jax.numpy.log(legal[agent].astype(float)))
        for agent, draw in zip(env.agents, draws, strict=True)
    }
    seen, state, reward, done, _ = env.step(key, state, actions)
    return state, (seen, reward, done)


@jax.jit
def play(key, state):
    def all_envs(state, key):
        return jax.vmap(step)(jax.random.split(key, envs), state)

    return jax.lax.scan(all_envs, state, jax.random.split(key, steps))


_, state = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), envs))
for _ in range(2):  # the state's types settle after one call
    state, _ = jax.block_until_ready(play(jax.random.key(1), state))
for turn, _ in enumerate(sys.stdin):
    began = time.process_time()
    state, _ = jax.block_until_ready(play(jax.random.key(2 + turn), state))
    print("speed", envs * steps / (time.process_time() - began), flush=True)
