"""A user's own PettingZoo environment, with most of what real ones have."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Relay(ParallelEnv):
    """The scout sees the answer and leaves. The picker is there throughout, and a helper joins."""

    metadata: ClassVar = {"name": "relay"}
    possible_agents: ClassVar = ["scout", "picker", "helper"]

    def __init__(self, answers=3, ending="terminated"):
        self.answers, self.ending = answers, ending
        pixels, mask = spaces.Box(0, 255, (1, 2), np.uint8), spaces.MultiBinary(answers + 1)
        self.observation_spaces = {
            "scout": spaces.Discrete(answers),
            "picker": spaces.Dict({"observation": pixels, "action_mask": mask}),
            "helper": spaces.Box(-1, 1, (1,)),
        }
        self.action_spaces = {
            "scout": spaces.Discrete(1),
            "picker": spaces.Discrete(answers + 1, start=-1),
            "helper": spaces.MultiDiscrete([2, 3]),
        }

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.answer, self.time = np.random.default_rng(seed).integers(self.answers), 0
        self.agents = ["scout", "picker"]
        return self._seen(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents) and actions["picker"] != -1
        assert all(self.action_space(agent).contains(a) for agent, a in actions.items())
        self.time, self.last = self.time + 1, actions
        over, present = self.time == 3, {*self.agents, "helper"}
        reward = dict.fromkeys(present, float(over and actions["picker"] == self.answer))
        ended = {a: a == "scout" or (over and self.ending == "terminated") for a in present}
        cut = dict.fromkeys(present, over and self.ending == "truncated")
        self.agents = [] if over else ["picker", "helper"]
        return self._seen(present), reward, ended, cut, {agent: {} for agent in present}

    def render(self):
        return np.full((20, 30, 3), 60 * self.time, np.uint8)

    def _seen(self, agents):
        mask = np.array([0] + [1] * self.answers, np.int8)
        picker = {"observation": np.array([[255, 51 * self.time]], np.uint8), "action_mask": mask}
        seen = {"scout": self.answer, "picker": picker, "helper": np.array([-1], np.float32)}
        return {agent: seen[agent] for agent in agents}
