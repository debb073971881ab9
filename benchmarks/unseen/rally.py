"""Two paddles keep up a rally with a puck that each sees only near its own end. The target moves.

The table is 8 m long and 4 m wide, and a step is 0.1 s. A paddle, 60 cm wide, stays or slides left
or right along its end at 3 m/s. It sees its own place. Within 2 m of its end it also sees the
puck's place and velocity. The puck bounces off the sides. Whether it meets a paddle or the wall
behind, it leaves an end at a random 8 to 12 m/s along the table, and up to 6 m/s across. The team
scores 15 each time that it meets a paddle. An episode has 60 steps.

commrl train commnet rally:Rally
"""

import torch
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

STAY, LEFT, RIGHT = range(3)
LENGTH, SIDE, SIGHT, PADDLE = 8.0, 2.0, 2.0, 0.6  # metres; SIDE is from the centre line
STEP, SLIDE, POINTS = 0.1, 3.0, 15.0


class Rally(EnvBase):
    max_steps = 60

    def __init__(self, num_envs, device="cpu"):
        super().__init__(batch_size=[num_envs], device=device)
        self.team = team = (num_envs, 2)

        def grouped(**specs):
            return Composite(paddles=Composite(specs, shape=team), shape=[num_envs])

        self.observation_spec = grouped(observation=Unbounded((*team, 6)))
        self.action_spec = grouped(action=Categorical(3, team))
        self.reward_spec = Unbounded((num_envs, 1))
        flag = Binary(1, (num_envs, 1), dtype=torch.bool)
        self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=[num_envs])
        self.paddle = torch.zeros(team, device=device)
        self.x, self.y, self.vx, self.vy, self.time = torch.zeros(5, num_envs, 1, device=device)

    def _reset(self, tensordict=None):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        rows = slice(None) if chosen is None else chosen.view(-1)
        self.x[rows] = LENGTH * torch.randint_like(self.x[rows], 2)
        self.y[rows] = torch.empty_like(self.y[rows]).uniform_(-SIDE, SIDE)
        self.paddle[rows], self.time[rows] = 0, 0
        self.shoot(rows)
        return self.observe()

    def _step(self, tensordict):
        action = tensordict["paddles", "action"]
        move = (action == RIGHT).float() - (action == LEFT).float()
        self.paddle = (self.paddle + SLIDE * STEP * move).clamp(-SIDE, SIDE)
        self.x, y = (self.x + STEP * self.vx).clamp(0, LENGTH), self.y + STEP * self.vy
        self.y, self.vy = 2 * y.clamp(-SIDE, SIDE) - y, self.vy.where(y.abs() <= SIDE, -self.vy)
        arrived = torch.cat([self.x == 0, self.x == LENGTH], -1)
        met = (arrived & ((self.paddle - self.y).abs() <= PADDLE / 2)).any(-1, keepdim=True)
        self.shoot(arrived.any(-1))
        self.time += 1
        late = self.time >= self.max_steps
        ends = {"done": late, "truncated": late.clone(), "terminated": torch.zeros_like(late)}
        return self.observe().update({"reward": POINTS * met, **ends})

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def shoot(self, rows):
        away = (LENGTH / 2 - self.x[rows]).sign()
        self.vx[rows] = away * torch.empty_like(away).uniform_(8, 12)
        self.vy[rows] = torch.empty_like(away).uniform_(-6, 6)

    def observe(self):
        """Each paddle measures along the table from its own end."""
        x, vx = torch.cat([self.x, LENGTH - self.x], -1), torch.cat([self.vx, -self.vx], -1)
        puck = [torch.ones_like(x), x, self.y, vx, self.vy]
        seen = torch.stack([self.paddle, *((x <= SIGHT) * value for value in puck)], -1)
        paddles = TensorDict({"observation": seen}, self.team)
        return TensorDict({"paddles": paddles}, self.batch_size, device=self.device)
