"""Random rules, and those rules behind each interface that commrl reads."""

from typing import ClassVar

import numpy as np
import torch
from gymnasium import Env, spaces
from pettingzoo import AECEnv, ParallelEnv

NAMES = ["robot_{}", "{}", "Zoë {}", "red{}x", None]  # None: plain integers
ACTIONS = [
    lambda n: spaces.Discrete(n),
    lambda n: spaces.Discrete(n, start=-2),
    lambda n: spaces.MultiDiscrete([n, 2]),
    lambda n: spaces.Box(1, n, (2,), np.int64),
    lambda n: spaces.Dict(turn=spaces.Tuple([spaces.Discrete(n)] * 2), on=spaces.MultiBinary(2)),
]


def counts(space):
    """Each choice's options, and the number of its first."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return [choice for part in parts for choice in counts(part)]
    if isinstance(space, spaces.Discrete):
        return [(int(space.n), int(space.start))]
    if isinstance(space, spaces.Box):
        return [
            (int(high - low + 1), int(low)) for low, high in zip(space.low, space.high, strict=True)
        ]
    return [(int(n), 0) for n in getattr(space, "nvec", [2] * space.shape[0])]


def values(action):
    if isinstance(action, dict | tuple):
        parts = action.values() if isinstance(action, dict) else action
        return [value for part in parts for value in values(part)]
    return [int(x) for x in np.ravel(action)]


class Rules:
    """`design` decides the game, and an episode's `luck` all that happens in it.

    A `plain` one has like agents with one choice each, and a `together` one ends all at once.
    """

    def __init__(self, design, plain=False, together=False, turns=False):
        draw = np.random.default_rng(design)
        self.count, self.turns, self.together = int(draw.integers(2, 5)), turns, together
        form = NAMES[0] if plain else NAMES[draw.integers(len(NAMES))]
        self.names = [i if form is None else form.format(9 - i) for i in range(self.count)]
        self.acts = [ACTIONS[draw.integers(5)](int(draw.integers(2, 6))) for _ in self.names]
        self.acts = [spaces.Discrete(4)] * self.count if plain else self.acts
        self.masks = ["observation", "info", None][draw.integers(3)]
        self.shared, self.nested = draw.random() < 0.3, draw.random() < 0.5 and not plain
        self.wrap = [float, np.float32, lambda x: np.array([x])][draw.integers(3)]

    def start(self, luck):
        self.luck, self.time, draw = luck, 0, np.random.default_rng(luck)
        ends = 1 if self.together else self.count
        self.last = np.resize(draw.integers(1, 7, ends), self.count)
        self.cut = np.resize(draw.random(ends) < 0.5, self.count)

    def living(self):
        return [slot for slot in range(self.count) if self.time < self.last[slot]]

    def acting(self):
        living = self.living()
        return [living[self.time % len(living)]] if self.turns and living else living

    def legal(self, slot):
        draw = np.random.default_rng([self.luck, self.time, slot])
        masks = [draw.random(n) < 0.6 for n, _ in counts(self.acts[slot])]
        for mask in masks:
            mask[draw.integers(len(mask))] = True
        return [mask | (self.masks is None) for mask in masks]

    def seen(self, slot):
        return np.float32([self.luck, self.time, slot + 1])

    def play(self, actions):
        """From each acting slot's values, in the game's own numbers, to every slot's reward."""
        for slot in self.acting():
            firsts = [first for _, first in counts(self.acts[slot])]
            for mask, value, first in zip(self.legal(slot), actions[slot], firsts, strict=True):
                assert mask[value - first], "illegal action"
        code = [
            sum((i + 1) * x for i, x in enumerate(actions[slot])) + 20
            if slot in self.acting()
            else 0
            for slot in range(self.count)
        ]
        living, self.time = self.living(), self.time + 1
        paid = [sum(code) if self.shared else own + sum(code) / 4 for own in code]
        return [x * (self.shared or slot in living) for slot, x in enumerate(paid)]

    def ended(self, slot, cut):
        return bool(self.time >= self.last[slot] and self.cut[slot] == cut)

    def sees(self, slot):
        box = spaces.Box(0, 1000, (3,), np.float32)
        box = spaces.Dict(a=spaces.Tuple([box]), z=spaces.Discrete(2)) if self.nested else box
        size = sum(n for n, _ in counts(self.acts[slot]))
        masked = spaces.Dict(observation=box, action_mask=spaces.Box(0, 1, (size,), np.int8))
        return masked if self.masks == "observation" else box

    def shown(self, slot):
        seen = {"a": (self.seen(slot),), "z": 1} if self.nested else self.seen(slot)
        return {"observation": seen} | self.mask(slot) if self.masks == "observation" else seen

    def mask(self, slot):
        return {"action_mask": np.hstack(self.legal(slot)).astype(np.int8)}

    def info(self, slot):
        return self.mask(slot) if self.masks == "info" else {}


class Shell:
    metadata: ClassVar = {"name": "generated"}
    render_mode = None

    def __init__(self, design, **kind):
        self.rules, self.draw = Rules(design, **kind), np.random.default_rng(0)
        self.possible_agents = self.rules.names
        self.slots = {name: slot for slot, name in enumerate(self.rules.names)}

    def start(self, seed):
        self.draw = self.draw if seed is None else np.random.default_rng(seed)
        self.rules.start(int(self.draw.integers(1000)))
        self.agents = list(self.possible_agents)

    def each(self, function, names=None):
        return {name: function(self.slots[name]) for name in names or self.agents}

    def ends(self, cut, names=None):
        return self.each(lambda slot: self.rules.ended(slot, cut), names)


class Zoo(Shell):
    def observation_space(self, agent):
        return self.rules.sees(self.slots[agent])

    def action_space(self, agent):
        return self.rules.acts[self.slots[agent]]


class Parallel(Zoo, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.start(seed)
        return self.each(self.rules.shown), self.each(self.rules.info)

    def step(self, actions):
        rules = self.rules
        assert all(self.action_space(name).contains(x) for name, x in actions.items())
        paid = rules.play({self.slots[name]: values(x) for name, x in actions.items()})
        rewards = self.each(lambda slot: rules.wrap(paid[slot]), rules.shared and rules.names)
        result = self.each(rules.shown), rewards, self.ends(False), self.ends(True)
        infos, self.agents = self.each(rules.info), [rules.names[x] for x in rules.living()]
        return *result, infos


class Turns(Zoo, AECEnv):
    def reset(self, seed=None, options=None):
        self.start(seed)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.show([0] * self.rules.count)

    def observe(self, agent):
        return self.rules.shown(self.slots[agent])

    def step(self, action):
        if action is None:
            return self._was_dead_step(action)
        return self.show(self.rules.play({self.slots[self.agent_selection]: values(action)}))

    def show(self, paid):
        self.rewards, self.infos = self.each(paid.__getitem__), self.each(self.rules.info)
        self.terminations, self.truncations = self.ends(False), self.ends(True)
        self.agent_selection = self.rules.names[(self.rules.acting() or [0])[0]]

    def close(self):
        pass


class Listed(Shell, Env):
    def __init__(self, design, **kind):
        super().__init__(design, **kind)
        self.observation_space = spaces.Tuple(map(self.rules.sees, range(self.rules.count)))
        self.action_space = spaces.Tuple(self.rules.acts)

    def reset(self, seed=None, options=None):
        self.start(seed)
        return tuple(self.each(self.rules.shown).values()), self.infos()

    def step(self, actions):
        assert self.action_space.contains(actions)
        paid = self.rules.play(dict(enumerate(map(values, actions))))
        ends = [list(self.ends(cut).values()) for cut in (False, True)]
        ends = [flags[0] for flags in ends] if self.rules.together else ends
        seen = tuple(self.each(self.rules.shown).values())
        return seen, paid[0] if self.rules.shared else paid, *ends, self.infos()

    def infos(self):
        masks = [self.rules.mask(slot)["action_mask"] for slot in range(self.rules.count)]
        return {"action_mask": masks} if self.rules.masks == "info" else {}


class PyMARL(Shell):
    def get_env_info(self):
        sizes = {"n_actions": 4, "obs_shape": 3, "state_shape": 1, "episode_limit": 9}
        return sizes | {"n_agents": self.rules.count}

    def reset(self, seed=None, options=None):
        self.start(seed)

    def step(self, actions):
        rules = self.rules
        paid = rules.play(dict(enumerate(actions.view(-1, 1).tolist())))
        ends = rules.ended(0, False), rules.ended(0, True)
        return self.get_obs(), paid[0] if rules.shared else paid, *ends, {}

    def get_obs(self):
        return [self.rules.seen(slot) for slot in range(self.rules.count)]

    def get_state(self):
        return [self.rules.time]

    def get_avail_actions(self):
        return [self.rules.legal(slot)[0] for slot in range(self.rules.count)]


def keyed(design, **kind):
    inner = Parallel(design, **kind)

    class ByName(Env):
        observation_space = spaces.Dict([(x, inner.observation_space(x)) for x in inner.slots])
        action_space = spaces.Dict([(x, inner.action_space(x)) for x in inner.slots])
        reset, step = inner.reset, inner.step

    return ByName()


def wrapped(design, **kind):
    from torchrl.envs import PettingZooWrapper

    inner = (Turns if kind.get("turns") else Parallel)(design, **kind)
    inner.rules.wrap = float
    groups = {"robots": inner.possible_agents}
    return PettingZooWrapper(inner, use_mask=True, done_on_any=False, group_map=groups)


def serial(num_envs, design, **kind):
    from torchrl.envs import SerialEnv

    return SerialEnv(num_envs, lambda: wrapped(design, **kind))


def scenario(design, **kind):
    """VMAS has no truncation, so there every end is a termination."""
    from vmas.simulator.core import Agent, World
    from vmas.simulator.dynamics.static import Static
    from vmas.simulator.scenario import BaseScenario

    class Ruled(BaseScenario):
        def make_world(self, batch_dim, device):
            self.games = [Rules(design, **kind) for _ in range(batch_dim)]
            world = World(batch_dim, device)
            for name in self.games[0].names:
                world.add_agent(
                    Agent(name, action_size=1, discrete_action_nvec=[4], dynamics=Static())
                )
            return world

        def reset_world_at(self, env_index=None):
            for game in self.games:
                game.start(int(torch.randint(1000, ())))

        def post_step(self):
            pushed = torch.stack([agent.action.u for agent in self.world.agents], 1)
            chosen = ((pushed + 1) * 1.5).round().long().tolist()
            self.paid = torch.tensor(
                [
                    game.play(dict(enumerate(own))) if game.living() else [0] * game.count
                    for game, own in zip(self.games, chosen, strict=True)
                ]
            )

        def read(self, agent, function):
            slot = self.world.agents.index(agent)
            return torch.tensor(np.array([function(game, slot) for game in self.games]))

        def mask(self, agent, place):
            mask = {"action_mask": self.read(agent, lambda game, slot: game.legal(slot)[0])}
            return mask if self.games[0].masks == place else {}

        def observation(self, agent):
            return {"seen": self.read(agent, Rules.seen)} | self.mask(agent, "observation")

        def info(self, agent):
            return self.mask(agent, "info")

        def reward(self, agent):
            return self.paid[:, self.world.agents.index(agent)]

        def done(self):
            return torch.tensor([not game.living() for game in self.games])

    return Ruled()
