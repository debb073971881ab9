"""Your own PettingZoo task: a scout sees which door pays, and leaves before the pickers choose.

From this folder: commrl train commnet own_task:Doors --env.doors 4 --frames 20000
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Doors(ParallelEnv):
    def __init__(self, doors=3):
        self.metadata = {"name": "doors"}
        self.possible_agents = ["scout", "picker_0", "picker_1"]
        self.doors = doors

    def observation_space(self, agent):
        return spaces.Discrete(self.doors if agent == "scout" else 3)

    def action_space(self, agent):
        return spaces.Discrete(1 if agent == "scout" else self.doors)

    def reset(self, seed=None, options=None):
        self.door, self.time = np.random.default_rng(seed).integers(self.doors), 0
        self.agents = list(self.possible_agents)
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        over, observations = self.time == 2, self.observe()
        rewards = {agent: float(over and actions[agent] == self.door) for agent in self.agents}
        ended = {agent: over or agent == "scout" for agent in self.agents}
        self.agents = [agent for agent in self.agents if not ended[agent]]
        return (
            observations,
            rewards,
            ended,
            dict.fromkeys(ended, False),
            {agent: {} for agent in ended},
        )

    def observe(self):
        return {agent: self.door if agent == "scout" else self.time for agent in self.agents}
