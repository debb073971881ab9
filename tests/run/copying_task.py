"""Two agents are each paid for naming the other's coin, and scripted teams that play it."""

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from commrl.components import MeanInbox, Part
from commrl.components.gates import OpenGate
from commrl.core import keys
from commrl.pipelines.policy import Parts


class Coins(ParallelEnv):
    possible_agents = ("first", "second")
    max_cycles = 2

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.luck, self.steps = np.random.default_rng(seed), 0
        self.agents = list(self.possible_agents)
        return self._tossed()

    def _tossed(self):
        self.coins = self.luck.integers(2, size=(2, 1)).astype(np.float32)
        infos = {name: {"first_coin": self.coins[0, 0]} for name in self.possible_agents}
        return dict(zip(self.possible_agents, self.coins, strict=True)), infos

    def step(self, actions):
        right = np.mean(
            [actions[name] == self.coins[1 - i, 0] for i, name in enumerate(self.agents)]
        )
        self.steps += 1
        paid, over, cut = (dict.fromkeys(self.agents, x) for x in (right, self.steps == 2, False))
        self.agents = self.agents * (self.steps < 2)
        seen, infos = self._tossed()
        return seen, paid, over, cut, infos


class Say(Part):
    """Its coin as ±1, in a `dialect` of 1 or -1."""

    def __init__(self, dialect):
        super().__init__([keys.OBSERVATION], [keys.MESSAGE])
        self.register_buffer("dialect", torch.tensor(float(dialect)))

    def compute(self, coin):
        return (2 * coin - 1) * self.dialect


class Answer(Part):
    """What it hears, with odds of e to the power `trust`; or its own coin."""

    def __init__(self, dialect, trust, own=False):
        super().__init__([keys.OBSERVATION, keys.INBOX], [keys.LOGITS, keys.ACTION])
        self.register_buffer("trust", torch.tensor(float(dialect * trust)))
        self.own = own

    def compute(self, coin, inbox):
        logits = torch.cat([0 * coin, self.trust * (2 * coin - 1 if self.own else inbox)], -1)
        return logits, logits.argmax(-1)


class Blank(Part):
    def __init__(self):
        super().__init__([keys.OBSERVATION], [keys.EMBEDDING])

    def compute(self, coin):
        return coin


def scripted(dialect=1, trust=30, own=False):
    def parts(config, env):
        head = Answer(dialect, trust, own)
        return Parts(
            encoder=Blank(), speaker=Say(dialect), gate=OpenGate(), receiver=MeanInbox(), head=head
        )

    return parts
