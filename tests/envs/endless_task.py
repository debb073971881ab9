"""Two agents are each paid for repeating the bit that they see, for ever."""

import numpy as np
from gymnasium import Env, spaces


class Endless(Env):
    observation_space = spaces.Tuple([spaces.Discrete(2)] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self._shown(), {}

    def step(self, actions):
        rewards = list(np.equal(actions, self.bits).astype(float))
        return self._shown(), rewards, False, False, {}

    def _shown(self):
        self.bits = tuple(self.np_random.integers(2, size=2))
        return self.bits
