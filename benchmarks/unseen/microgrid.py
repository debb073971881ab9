"""Four wind farms must together supply what their four villages use. Actions are continuous.

A step is half an hour, and an episode is a day. Wind and demand drift, apart for each farm. A farm
sees only its own wind, demand and set point, in kW, and moves its set point by up to 40 kW. It
supplies its set point, or less if the wind is short. The villages share one grid, so the team pays
15 cents a step for each kW by which the total supply misses the total demand.

commrl train commnet microgrid:Microgrid
"""

import torch
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

FARMS, RATED, RAMP, PRICE = 4, 250.0, 40.0, 0.15
MEAN, SPREAD = (130.0, 80.0), (70.0, 30.0)  # of the wind and the demand, in kW
PERSISTENCE = 0.97


class Microgrid(EnvBase):
    max_steps = 48

    def __init__(self, num_envs, device="cpu"):
        super().__init__(batch_size=[num_envs], device=device)
        self.team = team = (num_envs, FARMS)

        def grouped(**specs):
            return Composite(farms=Composite(specs, shape=team), shape=[num_envs])

        self.observation_spec = grouped(observation=Unbounded((*team, 3)))
        self.action_spec = grouped(action=Bounded(-RAMP, RAMP, (*team, 1)))
        self.reward_spec = Unbounded((num_envs, 1))
        flag = Binary(1, (num_envs, 1), dtype=torch.bool)
        self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=[num_envs])
        self.weather = torch.zeros(*team, 2, device=device)  # in standard deviations
        self.set_point = torch.zeros(team, device=device)
        self.time = torch.zeros(num_envs, 1, device=device)

    def _reset(self, tensordict=None):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        rows = slice(None) if chosen is None else chosen.view(-1)
        self.weather[rows] = torch.randn_like(self.weather[rows])
        self.set_point[rows], self.time[rows] = MEAN[1], 0
        return self.observe()

    def _step(self, tensordict):
        change = tensordict["farms", "action"].squeeze(-1).clamp(-RAMP, RAMP)
        self.set_point = (self.set_point + change).clamp(0, RATED)
        wind, demand = self.power()
        miss = (self.set_point.minimum(wind) - demand).sum(-1, keepdim=True).abs()
        gust = (1 - PERSISTENCE**2) ** 0.5 * torch.randn_like(self.weather)
        self.weather = PERSISTENCE * self.weather + gust
        self.time += 1
        late = self.time >= self.max_steps
        ends = {"done": late, "truncated": late.clone(), "terminated": torch.zeros_like(late)}
        return self.observe().update({"reward": -PRICE * miss, **ends})

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def power(self):
        mean, spread = self.weather.new_tensor([MEAN, SPREAD])
        return (mean + spread * self.weather).clamp(0, RATED).unbind(-1)

    def observe(self):
        seen = torch.stack([*self.power(), self.set_point], -1)
        farms = TensorDict({"observation": seen}, self.team)
        return TensorDict({"farms": farms}, self.batch_size, device=self.device)
