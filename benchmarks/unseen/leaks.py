"""Two crawlers must each seal a leak that only the other can locate. The reward is sparse.

Each crawler is in its own pipe, which has 12 joints, 5 m apart. One joint in each pipe leaks. A
crawler waits, moves a joint back or forward, or uses one of its 4 patches on the joint where it is.
It sees its own place in metres and the patches that it has left. It cannot sense its own leak, but
it sees where the other pipe leaks, and how many litres a minute. If both leaks are sealed within 30
steps, the team gets 50 and the episode ends. Nothing else is paid.

commrl train commnet leaks:Leaks
"""

import torch
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

WAIT, BACK, FORWARD, PATCH = range(4)
JOINTS, SPACING, PATCHES, FLOW, PRIZE = 12, 5.0, 4, 8.0, 50.0


class Leaks(EnvBase):
    max_steps = 30

    def __init__(self, num_envs, device="cpu"):
        super().__init__(batch_size=[num_envs], device=device)
        self.team = team = (num_envs, 2)
        flag = Binary(1, (num_envs, 1), dtype=torch.bool)
        self.observation_spec = Composite(
            crawlers=Composite(observation=Unbounded((*team, 4)), shape=team),
            success=flag,
            shape=[num_envs],
        )
        self.action_spec = Composite(
            crawlers=Composite(action=Categorical(4, team), shape=team), shape=[num_envs]
        )
        self.reward_spec = Unbounded((num_envs, 1))
        self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=[num_envs])
        self.joint, self.leak, self.patches, self.flow = torch.zeros(4, *team, device=device)
        self.time = torch.zeros(num_envs, 1, device=device)

    def _reset(self, tensordict=None):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        rows = slice(None) if chosen is None else chosen.view(-1)
        self.joint[rows] = torch.randint_like(self.joint[rows], JOINTS)
        self.leak[rows] = torch.randint_like(self.leak[rows], JOINTS)
        self.patches[rows], self.flow[rows], self.time[rows] = PATCHES, FLOW, 0
        return self.observe()

    def _step(self, tensordict):
        action = tensordict["crawlers", "action"]
        move = (action == FORWARD).float() - (action == BACK).float()
        self.joint = (self.joint + move).clamp(0, JOINTS - 1)
        patching = (action == PATCH) & (self.patches > 0)
        self.patches = self.patches - patching.float()
        self.flow = self.flow.masked_fill(patching & (self.joint == self.leak), 0)
        self.time += 1
        seen = self.observe()
        sealed, late = seen["success"].clone(), self.time >= self.max_steps
        ends = {"done": sealed | late, "terminated": sealed, "truncated": late & ~sealed}
        return seen.update({"reward": PRIZE * sealed, **ends})

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def observe(self):
        own = [SPACING * self.joint, self.patches]
        seen = torch.stack([*own, SPACING * self.leak.flip(-1), self.flow.flip(-1)], -1)
        crawlers = TensorDict({"observation": seen}, self.team)
        success = (self.flow == 0).all(-1, keepdim=True)
        found = {"crawlers": crawlers, "success": success}
        return TensorDict(found, self.batch_size, device=self.device)
