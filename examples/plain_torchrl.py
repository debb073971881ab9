"""commrl's channel and aggregator inside a plain TorchRL loop, with TorchRL's collector and loss.

Four agents each see one number, and are paid for naming the sign of the team's sum.
python examples/plain_torchrl.py
"""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules import MLP, EGreedyModule, QValueModule
from torchrl.objectives import DQNLoss

from commrl.components import BroadcastChannel, MeanInbox, OpenGate
from commrl.core import keys

AGENTS, ENVS = 4, 256


class Sums(EnvBase):
    def __init__(self):
        super().__init__(batch_size=[ENVS])

        def group(**leaves):
            return Composite(agents=Composite(leaves, shape=(ENVS, AGENTS)), shape=(ENVS,))

        alive = Categorical(2, (ENVS, AGENTS, 1), dtype=torch.bool)
        self.observation_spec = group(observation=Unbounded((ENVS, AGENTS, 1)), alive=alive)
        self.action_spec = group(action=Categorical(2, (ENVS, AGENTS)))
        self.reward_spec = group(reward=Unbounded((ENVS, AGENTS, 1)))

    def _reset(self, tensordict=None):
        seen = torch.randn(ENVS, AGENTS, 1)
        agents = TensorDict(observation=seen, alive=seen.isfinite(), batch_size=[ENVS, AGENTS])
        return TensorDict(agents=agents, batch_size=[ENVS])

    def _step(self, tensordict):
        right = tensordict[keys.ACTION] == (tensordict[keys.OBSERVATION].sum(1) > 0)
        done = torch.ones(ENVS, 1, dtype=torch.bool)
        return self._reset().update({keys.REWARD: right[..., None].float(), "done": done})

    def _set_seed(self, seed):
        torch.manual_seed(seed)


def train(updates=150):
    env = Sums()
    env.set_seed(0)
    policy = TensorDictSequential(
        TensorDictModule(MLP(1, 4, num_cells=[16]), [keys.OBSERVATION], [keys.MESSAGE]),
        # commrl's parts: message -> sent -> received -> inbox.
        OpenGate(),
        BroadcastChannel(),
        MeanInbox(),
        TensorDictModule(
            MLP(5, 2, num_cells=[32]), [keys.OBSERVATION, keys.INBOX], [keys.ACTION_VALUE]
        ),
        QValueModule(
            "categorical", keys.ACTION_VALUE, out_keys=[keys.ACTION, keys.ACTION_VALUE, keys.VALUE]
        ),
    )
    exploring = TensorDictSequential(
        policy, EGreedyModule(env.full_action_spec, 0.3, 0.3, action_key=keys.ACTION)
    )
    loss = DQNLoss(policy, action_space="categorical", delay_value=False)
    done = {name: (keys.AGENTS, name) for name in ("done", "terminated")}
    loss.set_keys(
        action=keys.ACTION,
        action_value=keys.ACTION_VALUE,
        value=keys.VALUE,
        reward=keys.REWARD,
        **done,
    )
    optimizer = torch.optim.Adam(loss.parameters(), 0.01)

    for batch in Collector(env, exploring, frames_per_batch=ENVS, total_frames=ENVS * updates):
        for key in done.values():
            batch[keys.after(key)] = torch.ones_like(batch[keys.ALIVE])
        loss(batch.reshape(-1))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return env.rollout(1, policy)[keys.after(keys.REWARD)].mean().item()


if __name__ == "__main__":
    print(f"right {train():.0%} of the time; without messages the best is 67%")
