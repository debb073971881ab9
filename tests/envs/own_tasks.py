"""Users' own environments: sound ones of each kind, and broken ones."""

import os
import time
from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class OneShot(ParallelEnv):
    """Each episode is `steps` steps. Subclasses give the spaces, what is seen and what is paid."""

    metadata: ClassVar = {"name": "one_shot"}
    possible_agents: ClassVar = ["left", "right"]
    steps = 1

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.random, self.time = np.random.default_rng(seed), 0
        self.agents, self.target = list(self.possible_agents), self.random.uniform(-1, 1, 2)
        return {a: self.seen(a) for a in self.agents}, {a: {} for a in self.agents}

    def step(self, actions):
        assert all(self.action_space(a).contains(action) for a, action in actions.items())
        self.time += 1
        names, over = self.agents, self.time == self.steps
        self.agents = [] if over else names
        seen, paid = {a: self.seen(a) for a in names}, {a: self.paid(a, actions) for a in names}
        return seen, paid, dict.fromkeys(names, over), dict.fromkeys(names, False), {}

    def seen(self, agent):
        return self.target.astype(np.float32)

    def paid(self, agent, actions):
        return 0.0


class Dials(OneShot):
    """Turn a dial from 10 to 20 to what is seen, or press the button on the side that is."""

    def action_space(self, agent):
        return spaces.Box(10, 20, (2,)) if agent == "left" else spaces.Discrete(2, start=5)

    def paid(self, agent, actions):
        if agent == "right":
            return float(actions[agent] == 5 + (self.target[0] > 0))
        return 1 - np.abs((actions[agent] - 15) / 5 - self.target).mean()


class Locks(OneShot):
    """A lock has too many settings to list, but each of its wheels pays for itself."""

    def action_space(self, agent):
        return spaces.MultiDiscrete([4] * 7) if agent == "left" else spaces.MultiBinary(2)

    def paid(self, agent, actions):
        if agent == "right":
            return (actions[agent] == (self.target > 0)).mean()
        return (actions[agent] == (np.arange(7) + (self.target[0] > 0)) % 4).mean()


class Spot(OneShot):
    """One agent sees a picture, channels first, with a spot in its upper or lower half."""

    def observation_space(self, agent):
        picture = {"picture": spaces.Box(0, 255, (3, 32, 24), np.uint8)} if agent == "left" else {}
        return spaces.Dict(picture | {"name": spaces.Tuple([spaces.Discrete(2)])})

    def seen(self, agent):
        picture = np.zeros((3, 32, 24), np.uint8)
        row, column = int(14 + 13.9 * self.target[0]), int(10 + 9.9 * self.target[1])
        picture[1, row : row + 4, column : column + 4] = 255
        return {"picture": picture, "name": (agent == "left",)}

    def paid(self, agent, actions):
        return float(actions["right"] == (self.target[0] > 0))


class Spies(OneShot):
    """Only the first of each team sees its sign, and the second must name it."""

    possible_agents: ClassVar = ["blue_0", "blue_1", "red_0", "red_1"]

    def seen(self, agent):
        sign = np.sign(self.target[int(agent.startswith("red"))])
        return np.array([sign * agent.endswith("0"), 1], np.float32)

    def paid(self, agent, actions):
        # Red names the opposite, so that no one policy can serve both teams.
        red = agent.startswith("red")
        return float(actions[agent[:-1] + "1"] == ((self.target[int(red)] > 0) != red))


class Broken(OneShot):
    steps = 3

    def __init__(self, fault=None, after=0, pause=0.0):
        self.fault, self.after, self.pause, self.count = fault, after, pause, 0
        self.steps = None if fault == "endless" else 3

    def step(self, actions):
        self.count += 1
        time.sleep(self.pause)
        print("chatter")
        seen, paid, *rest = super().step(actions)
        match self.fault if self.count > self.after else None:
            case "raises":
                raise KeyError("wheel")
            case "hangs":
                time.sleep(600)
            case "exits":
                os._exit(3)
            case "not-a-number":
                seen["right"] = np.array([0, np.nan])
            case "shape":
                seen["right"] = np.zeros(5)
            case "absent":
                del seen["right"]
            case "infinite":
                paid["left"] = np.inf
            case "text":
                paid["left"] = "much"
            case "mask":
                rest[-1] = {"left": {"action_mask": np.ones(3)}}
            case "stranger":
                self.agents = [*self.agents, "ghost"]
        return seen, paid, *rest


def batched_torchrl(num_envs, device="cpu"):
    from torchrl.envs import VmasEnv

    return VmasEnv("simple_speaker_listener", num_envs=num_envs, device=device, max_steps=4)


def single_torchrl(categorical=True):
    from mpe2 import simple_speaker_listener_v4 as task
    from torchrl.envs import PettingZooWrapper

    return PettingZooWrapper(task.parallel_env(max_cycles=4), categorical_actions=categorical)


def beacon_scenario():
    from commrl.envs.exposed.as_vmas import Scenario

    return Scenario("beacon")


def masked_torchrl():
    from mpe2 import simple_spread_v4 as task
    from torchrl.envs import PettingZooWrapper

    return PettingZooWrapper(task.parallel_env(max_cycles=4), use_mask=True)


def counted_torchrl(num_envs):
    from torchrl.envs import StepCounter, VmasEnv

    return VmasEnv("navigation", num_envs=num_envs).append_transform(StepCounter(4))


class Switches(OneShot):
    def action_space(self, agent):
        return spaces.MultiBinary(3)

    def reset(self, seed=None, options=None):
        seen, _ = super().reset(seed)
        return seen, {name: {"action_mask": np.int8([2, 1, 0])} for name in seen}


class Throttle(OneShot):
    """The first value of an action has bounds, and the second has none."""

    def action_space(self, agent):
        return spaces.Box(np.float32([-1, -np.inf]), np.float32([1, np.inf]))


class Rovers(Dials):
    """Observations with parts out of alphabetical order, and choices that do not start at 0."""

    def observation_space(self, agent):
        choices = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])])
        return spaces.Dict({"place": spaces.Box(-1, 1, (2,), float), "gears": choices})

    def seen(self, agent):
        return {"place": self.target, "gears": (int(self.target[0] > 0) - 1, [1, 2])}

    def step(self, actions):
        self.given = actions
        return *super().step(actions)[:4], {"left": {"success": self.target[1] > 0}}
