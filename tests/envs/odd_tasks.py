"""Environments as people really write them. Unless it says otherwise, each pays 1 for 4 steps."""

import random
from typing import ClassVar

import numpy as np
import torch
from gymnasium import Env, spaces
from pettingzoo import AECEnv, ParallelEnv
from vmas.simulator.core import Agent, World
from vmas.simulator.dynamics.static import Static
from vmas.simulator.scenario import BaseScenario

BOX = spaces.Box(-1e4, 1e4, (2,), np.float32)


class Four(ParallelEnv):
    metadata: ClassVar = {"name": "four"}
    possible_agents: ClassVar = ["ann", "bo"]
    sees, acts, steps = BOX, spaces.Discrete(3), 4

    def observation_space(self, agent):
        return self.sees

    def action_space(self, agent):
        return self.acts

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        return {a: self.seen(a) for a in self.agents}, {a: {} for a in self.agents}

    def step(self, actions):
        self.time, self.actions = self.time + 1, actions
        parts = (self.seen, self.paid, self.ended, self.cut, self.info)
        result = [{a: part(a) for a in self.agents} for part in parts]
        self.agents = [a for a in self.agents if not (result[2][a] or result[3][a])]
        return self.altered(*result)

    def altered(self, *result):
        return result

    def seen(self, agent):
        return np.float32([self.time, 1])

    def paid(self, agent):
        return float(self.acts.contains(self.actions[agent]))

    def ended(self, agent):
        return False

    def cut(self, agent):
        return self.time >= self.steps

    def info(self, agent):
        return {}


def variant(base=Four, **members):
    return type("Variant", (base,), members)


AllKey = variant(steps=99, altered=lambda s, o, r, *_: (o, r, {"__all__": s.time == 4}, {}, {}))
OneFlag = variant(steps=99, altered=lambda s, o, r, *_: (o, 1.0, s.time == 4, False, {}))
Long = variant(steps=1100, possible_agents=["ann"])
MisleadingLimit = variant(max_steps=2)
MaskBesideSpace = variant(
    sees=spaces.MultiDiscrete([5, 2]),
    seen=lambda self, a: {"observation": (self.time, 1), "action_mask": np.int8([0, 0, 1])},
    paid=lambda self, a: float(self.actions[a] == 2),
)
Nested = variant(
    acts=spaces.Dict(arm=spaces.Tuple([spaces.Discrete(3, start=4)] * 2), on=spaces.MultiBinary(2))
)
NestedBoxes = variant(
    acts=spaces.Dict(push=spaces.Box(2, 3, (2, 2)), turn=spaces.Box(-9, -8, (1,)))
)
WholeBox = variant(acts=spaces.Box(-2, 3, (2,), np.int32))
NarrowBox = variant(acts=spaces.Box(-0.1, 0.3, (3,), np.float64))
NoSeed = variant(reset=lambda self: Four.reset(self))
WrongKeys = variant(altered=lambda s, o, r, *rest: (o, dict(enumerate(r.values())), *rest))
FourValues = variant(altered=lambda s, o, r, ended, cut, info: (o, r, cut, info))
NoLastSight = variant(altered=lambda s, o, *rest: (o if s.agents else {}, *rest))
OldReset = variant(reset=lambda self, seed=None, options=None: Four.reset(self)[0])
MixedAction = variant(acts=spaces.Tuple([spaces.Discrete(2), BOX]))
RLlib = variant(get_agent_ids=lambda self: {"ann", "bo"})
OwnLimit = variant(cut=lambda self, a: self.time >= (2 if a == "ann" else 4))
EarlySuccess = variant(
    ended=lambda self, a: a == "ann", info=lambda self, a: {"success": a == "ann"}
)
IsSuccess = variant(info=lambda self, a: {"is_success": np.float32(self.time == 4)})
PassingSuccess = variant(info=lambda self, a: {"success": self.time == 2})
Collisions = variant(
    info=lambda s, a: {"collisions": s.time * (a == "bo"), "on": {"fuel": 0.5}, "name": "x"}
)
WithState = variant(
    state_space=spaces.Dict(clock=spaces.Box(0, 9, (1,), np.float32), more=BOX),
    state=lambda self: {"clock": np.float32([self.time]), "more": np.float32([5, 6])},
)
GlobalDraws = variant(paid=lambda self, a: np.random.rand() + random.random() + torch.rand(()))
Unseeded = variant(paid=lambda self, a: np.random.default_rng().random())


class NoRoster(ParallelEnv):
    def reset(self, seed=None, options=None):
        self.agents = ["ann"]
        return {"ann": np.float32([0, 1])}, {}


class SpaceAfterReset(Four):
    def reset(self, seed=None, options=None):
        self.acts, self.options = spaces.Discrete(5), 5
        return super().reset()

    def action_space(self, agent):
        return spaces.Discrete(self.options)


class Options(Four):
    given: ClassVar = {}

    def __init__(self, horizon=4, name="", seed=0, level="1", teams=0, device="", config=None):
        self.steps = horizon
        self.given.update(name=name, seed=seed, level=level, teams=teams, device=device)
        self.given["config"] = config


class Inherited(Options):
    def __init__(self, **options):
        super().__init__(**options)


class Deaf(Four):
    def __init__(self, **options):
        pass


class Sides(Four):
    """`pay` is own, same, zero-sum, or the sign of each agent's share in one stake."""

    def __init__(self, names, pay, after=0):
        self.possible_agents, self.pay, self.after = names, pay, after

    def paid(self, agent):
        chosen, slot = list(self.actions.values()), self.possible_agents.index(agent)
        self.after -= 1
        if self.after > 0:
            return 0
        if isinstance(self.pay, list):
            return self.pay[slot] * (chosen[0] - chosen[-1]) - 0.01
        return {"own": chosen[slot], "same": sum(chosen)}.get(
            self.pay, chosen[slot] - np.mean(chosen)
        )


class Relay(AECEnv):
    """Two partners move once each, and are paid if they chose 3 and then 1."""

    possible_agents: ClassVar = ["first", "second"]
    metadata: ClassVar = {"name": "relay"}
    render_mode = None

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return spaces.Discrete(4)

    def observe(self, agent):
        return np.float32([len(self.moves), 1])

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.agent_selection = list(self.possible_agents), [], "first"
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.show()

    def step(self, action):
        if action is None:
            return self._was_dead_step(action)
        self.moves.append(int(action))
        self.agent_selection = "second"
        return self.show()

    def show(self):
        self.rewards = dict.fromkeys(self.agents, float(self.moves == [3, 1]))
        self.terminations = dict.fromkeys(self.agents, len(self.moves) == 2)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {name: {} for name in self.agents}

    def close(self):
        pass


def torchrl(inner="Four", **options):
    from torchrl.envs import PettingZooWrapper

    return PettingZooWrapper(globals()[inner](), **options)


def serial(num_envs):
    from torchrl.envs import SerialEnv

    return SerialEnv(num_envs, torchrl)


def parallel(num_envs):
    from torchrl.envs import ParallelEnv

    return ParallelEnv(num_envs, torchrl, mp_start_method="fork")


class Pair(Env):
    observation_space, action_space = spaces.Tuple([BOX] * 2), spaces.Tuple([Four.acts] * 2)

    def __init__(self, reward=(1, 1)):
        self.reward = reward

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros((2, 2), np.float32), {}

    def step(self, actions):
        self.time += 1
        return np.ones((2, 2), np.float32), self.reward, False, self.time == 4, {}


class Runner:
    """PyMARL's interface. It takes a seed only as it is made, and needs a tensor."""

    def __init__(self, seed):
        self.draw = np.random.default_rng(seed)

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 2, "obs_shape": 1, "state_shape": 1, "episode_limit": 4}

    def reset(self):
        self.time, self.luck = 0, self.draw.random()

    def step(self, actions):
        assert torch.is_tensor(actions) and actions.cpu().numpy().shape == (2,)
        self.time += 1
        return {0: 1, 1: 1}[actions[0]], self.time == 4, {"luck": self.luck}

    def get_obs(self):
        return [[self.luck]] * 2

    def get_state(self):
        return [0]

    def get_avail_actions(self):
        return np.ones((2, 2))


class Arms(BaseScenario):
    """It always succeeds. With `masked`, only standing still is legal, and moving costs 1."""

    def make_world(self, batch_dim, device, joints=2, masked=False, paid=(), horizon=1, seed=0):
        world, self.masked, self.paid = World(batch_dim, device), masked, paid
        self.pay = horizon + seed
        for name in ("left", "right"):
            world.add_agent(Agent(name, action_size=joints, dynamics=Static()))
        return world

    def reset_world_at(self, env_index=None):
        pass

    def observation(self, agent):
        mask = torch.eye(9)[[0] * self.world.batch_dim]
        return {"place": agent.state.pos} | ({"action_mask": mask} if self.masked else {})

    def reward(self, agent):
        if self.paid and agent.name == "right":
            return torch.ones(self.paid)
        return self.pay - (agent.action.u.ne(0).any(1) & self.masked).float()

    def info(self, agent):
        return {"is_success": torch.ones(self.world.batch_dim), "heat": agent.state.pos[:, 0] + 2}


class TimedArms(Arms):
    max_steps = 130


class Stored(WithState):
    """Format 1 set red apart by its name, kept `horizon` from the factory, and read no state."""

    possible_agents: ClassVar = ["red", "green"]

    def __init__(self, horizon=6):
        self.steps = horizon

    def paid(self, agent):
        return 30.0 * (self.actions[agent] == self.time % 3)


class Dither(Four):
    """Only an agent who does not repeat its last action is paid, and it cannot see that action."""

    steps = 20

    def seen(self, agent):
        return np.float32([0, 1])

    def reset(self, seed=None, options=None):
        self.last = {}
        return super().reset()

    def paid(self, agent):
        before, self.last[agent] = self.last.get(agent), self.actions[agent]
        return float(before != self.last[agent])


class Roles(Four):
    """Each agent sees a level of its own, with noise. A `broken` one sees only a large constant."""

    possible_agents: ClassVar = ["a", "b", "c", "d"]

    def __init__(self, gap=1.0, broken=None):
        self.gap, self.broken = gap, broken

    def reset(self, seed=None, options=None):
        self.draw = np.random.default_rng(seed)
        return super().reset()

    def seen(self, agent):
        level = self.gap * self.possible_agents.index(agent) + self.draw.normal(size=2)
        return np.float32([9, 9] if agent == self.broken else level)
