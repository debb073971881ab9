"""Three winches move a crane's hook after a bobbing deck. Actions are continuous.

A step is 0.5 s. Each winch drives one axis, with a force that gives up to 0.6 m/s² against some
drag. It sees its own speed and, through its camera, how far the deck is from the hook along the
next winch's axis, to within 10 cm. So no winch sees its own error. The deck starts up to 5 m away
along each axis, and drifts. The team earns 1 a step on the mark, and half of that at 1.5 m. An
episode has 40 steps.

commrl train commnet gantry:Gantry
"""

import torch
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

AXES, STEP, FORCE, DRAG = 3, 0.5, 0.6, 0.1
START, ERROR, REACH = 5.0, 0.1, 1.5  # metres
DRIFT, PERSISTENCE = 0.25, 0.9  # the deck's usual m/s, and how much of it a step keeps


class Gantry(EnvBase):
    max_steps = 40

    def __init__(self, num_envs, device="cpu"):
        super().__init__(batch_size=[num_envs], device=device)
        self.team = team = (num_envs, AXES)

        def grouped(**specs):
            return Composite(winches=Composite(specs, shape=team), shape=[num_envs])

        self.observation_spec = grouped(observation=Unbounded((*team, 2)))
        self.action_spec = grouped(action=Bounded(-FORCE, FORCE, (*team, 1)))
        self.reward_spec = Unbounded((num_envs, 1))
        flag = Binary(1, (num_envs, 1), dtype=torch.bool)
        self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=[num_envs])
        self.gap, self.speed, self.drift = torch.zeros(3, *team, device=device)
        self.time = torch.zeros(num_envs, 1, device=device)

    def _reset(self, tensordict=None):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        rows = slice(None) if chosen is None else chosen.view(-1)
        self.gap[rows] = START * (2 * torch.rand_like(self.gap[rows]) - 1)
        self.drift[rows] = DRIFT * torch.randn_like(self.drift[rows])
        self.speed[rows], self.time[rows] = 0, 0
        return self.observe()

    def _step(self, tensordict):
        force = tensordict["winches", "action"].squeeze(-1).clamp(-FORCE, FORCE)
        self.speed = (1 - DRAG) * self.speed + STEP * force
        swell = DRIFT * (1 - PERSISTENCE**2) ** 0.5 * torch.randn_like(self.drift)
        self.drift = PERSISTENCE * self.drift + swell
        self.gap = self.gap + STEP * (self.drift - self.speed)
        self.time += 1
        reward = 1 / (1 + (self.gap.norm(dim=-1, keepdim=True) / REACH) ** 2)
        late = self.time >= self.max_steps
        ends = {"done": late, "truncated": late.clone(), "terminated": torch.zeros_like(late)}
        return self.observe().update({"reward": reward, **ends})

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def observe(self):
        reading = self.gap.roll(-1, -1) + ERROR * torch.randn_like(self.gap)
        winches = TensorDict({"observation": torch.stack([self.speed, reading], -1)}, self.team)
        return TensorDict({"winches": winches}, self.batch_size, device=self.device)
