"""Three tugs push a barge to its berth, and hold it there. Actions are continuous.

A step is 10 s. The tugs push from sides 120° apart, each with a throttle from 0 to 1. Each has one
instrument, which reads east and north: the first, the metres to the berth; the second, the barge's
speed; the third, the wind's push. The berth starts up to 150 m away each way. A step earns 1 at the
berth and 0.37 at 40 m, less a little for fuel. An episode has 50 steps.

commrl train commnet tugs:Tugs
"""

import math

import torch
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

HEADINGS = torch.tensor([[math.cos(a), math.sin(a)] for a in torch.arange(3) * math.tau / 3])
STEP, THRUST, DRAG = 10.0, 0.3, 0.15  # seconds; m/s gained in a step; the share of speed lost
START, REACH, FUEL = 150.0, 40.0, 0.02
WIND, PERSISTENCE = 0.08, 0.95  # its usual push in m/s a step, and how much of it a step keeps


class Tugs(EnvBase):
    max_steps = 50

    def __init__(self, num_envs, device="cpu"):
        super().__init__(batch_size=[num_envs], device=device)
        self.team = team = (num_envs, len(HEADINGS))
        readings = Composite(observation=Unbounded((*team, 2)), shape=team)
        self.observation_spec = Composite(tugs=readings, shape=[num_envs])
        throttles = Composite(action=Bounded(0, 1, (*team, 1)), shape=team)
        self.action_spec = Composite(tugs=throttles, shape=[num_envs])
        self.reward_spec = Unbounded((num_envs, 1))
        self.done_spec = Binary(1, (num_envs, 1), dtype=torch.bool)
        self.way, self.speed, self.wind = torch.zeros(3, num_envs, 2, device=device)
        self.time = torch.zeros(num_envs, 1, device=device)

    def _reset(self, tensordict=None):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        rows = slice(None) if chosen is None else chosen.view(-1)
        self.way[rows] = torch.empty_like(self.way[rows]).uniform_(-START, START)
        self.wind[rows] = WIND * torch.randn_like(self.wind[rows])
        self.speed[rows], self.time[rows] = 0, 0
        return self.observe()

    def _step(self, tensordict):
        throttle = tensordict["tugs", "action"].squeeze(-1).clamp(0, 1)
        gust = WIND * (1 - PERSISTENCE**2) ** 0.5 * torch.randn_like(self.wind)
        push = THRUST * throttle @ HEADINGS.to(self.device) + self.wind
        self.speed, self.wind = (1 - DRAG) * self.speed + push, PERSISTENCE * self.wind + gust
        self.way, self.time = self.way - STEP * self.speed, self.time + 1
        near = (-self.way.norm(dim=-1, keepdim=True) / REACH).exp()
        reward = near - FUEL * throttle.sum(-1, keepdim=True)
        return self.observe().update({"reward": reward, "done": self.time >= self.max_steps})

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def observe(self):
        readings = torch.stack([self.way, self.speed, self.wind], 1)
        tugs = TensorDict({"observation": readings}, self.team)
        return TensorDict({"tugs": tugs}, self.batch_size, device=self.device)
