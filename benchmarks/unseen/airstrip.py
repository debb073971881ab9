"""Four aircraft must all land on one strip, with no tower, before any is dry. The reward is sparse.

A step is a minute. An aircraft circles or tries to land, and burns 12 kg of fuel. It sees its own
fuel, whether it is down, and the minutes until the strip is clear, but no other aircraft. A landing
takes the strip for 7 minutes. If several try at once, all go around, which takes it for 3. Trying a
busy strip does nothing. Each starts with up to 40 minutes of fuel, and there is always an order
that works. If all land, the team gets 200. That ends the episode, as does an empty tank in the air.

commrl train commnet airstrip:Airstrip
"""

import torch
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

CIRCLE, LAND = range(2)
AIRCRAFT, BURN, PRIZE = 4, 12.0, 200.0
LANDING, GO_AROUND, RESERVE, TANK = 7, 3, 2, 40  # in minutes


class Airstrip(EnvBase):
    max_steps = TANK

    def __init__(self, num_envs, device="cpu"):
        super().__init__(batch_size=[num_envs], device=device)
        self.team = team = (num_envs, AIRCRAFT)
        flag = Binary(1, (num_envs, 1), dtype=torch.bool)
        self.observation_spec = Composite(
            aircraft=Composite(observation=Unbounded((*team, 3)), shape=team),
            success=flag,
            shape=[num_envs],
        )
        self.action_spec = Composite(
            aircraft=Composite(action=Categorical(2, team), shape=team), shape=[num_envs]
        )
        self.reward_spec = Unbounded((num_envs, 1))
        self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=[num_envs])
        self.fuel = torch.zeros(team, device=device)
        self.down = torch.zeros(team, dtype=torch.bool, device=device)
        self.busy = torch.zeros(num_envs, 1, device=device)

    def _reset(self, tensordict=None):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        rows = slice(None) if chosen is None else chosen.view(-1)
        minutes = TANK * torch.rand_like(self.fuel[rows])
        # Each gets enough to wait for those with less, so that every episode can be won.
        turn = minutes.argsort(-1).argsort(-1)
        self.fuel[rows] = BURN * minutes.maximum(LANDING * turn + RESERVE)
        self.down[rows], self.busy[rows] = False, 0
        return self.observe()

    def _step(self, tensordict):
        trying = (tensordict["aircraft", "action"] == LAND) & ~self.down & (self.busy == 0)
        tries = trying.sum(-1, keepdim=True)
        self.down = self.down | (trying & (tries == 1))
        self.busy = (self.busy + LANDING * (tries == 1) + GO_AROUND * (tries > 1) - 1).clamp(min=0)
        self.fuel = (self.fuel - BURN * ~self.down).clamp(min=0)
        seen = self.observe()
        over = seen["success"] | (self.fuel == 0).any(-1, keepdim=True)
        ends = {"done": over, "terminated": over.clone(), "truncated": torch.zeros_like(over)}
        return seen.update({"reward": PRIZE * seen["success"], **ends})

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def observe(self):
        seen = torch.stack([self.fuel, self.down.float(), self.busy.expand(self.team)], -1)
        aircraft = TensorDict({"observation": seen}, self.team)
        found = {"aircraft": aircraft, "success": self.down.all(-1, keepdim=True)}
        return TensorDict(found, self.batch_size, device=self.device)
