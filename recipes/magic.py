"""MAGIC: a learned gate for each link, and graph attention over what arrives.

Niu, Paleja and Gombolay, "Multi-agent graph-attention communication and teaming", AAMAS 2021.
Its scheduler is central, and reads both ends of a link for free. Here the sender decides from what
it knows, which in the second round includes what it heard in the first.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, leaky_relu

from commrl.components import Chain, Copy, Part, Projection, Reflection
from commrl.core import keys
from commrl.core.settings import Settings, setting
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build

NODE = ("agents", "graph_node")  # what an agent speaks from in this round


@dataclass(frozen=True, kw_only=True)
class Own(Settings):
    heads: int = setting(4, "heads of attention", 1, 64)
    width: int = setting(8, "values in each head", 1, 1024)
    opening: float = setting(2.0, "a link's first logit", -20, 20)


DEFAULTS = [
    {"message.rounds": 2},
    {"when": {"task": "beacon", "learner": "mappo ippo"}, "optim.lr": 0.01},
]
PAPER = {
    "learner": "reinforce",
    "message.remember": False,
    "own": {"width": 32, "opening": 0},
}


class Scheduler(Part):
    """A hard Gumbel-softmax draw for each receiver, in evaluation too."""

    def __init__(self, size: int, agents: int, opening: float) -> None:
        super().__init__([NODE], [keys.SENT])
        self.net = nn.Sequential(nn.Linear(size, 32), nn.ReLU(), nn.Linear(32, agents))
        self.opening = opening

    def compute(self, node: Tensor) -> Tensor:
        logit = self.net(node).unsqueeze(-1) + self.opening
        # The difference of two Gumbel draws is logistic.
        uniform = torch.rand_like(logit).clamp(1e-6, 1 - 1e-6)
        soft = (logit + (uniform / (1 - uniform)).log()).sigmoid()
        return (soft > 0.5).float() + (soft - soft.detach())


class GraphAttention(Part):
    """For each head, weights of softmax(leakyReLU(a · m_j + a' · m_i)) over what arrived."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__([keys.received(keys.MESSAGE), keys.DELIVERED, keys.MESSAGE], [keys.INBOX])
        self.theirs, self.own = (nn.Parameter(torch.randn(heads, width) / width**0.5) for _ in "ab")

    def compute(self, received: Tensor, delivered: Tensor, message: Tensor) -> Tensor:
        received, message = (x.unflatten(-1, self.own.shape) for x in (received, message))
        score = (received * self.theirs).sum(-1) + (message * self.own).sum(-1).unsqueeze(-2)
        delivered = delivered.unsqueeze(-1)
        weights = leaky_relu(score, 0.2).where(delivered, -1e9).softmax(-2)
        # A message that did not arrive is all zeros, so its weight changes no output. Making it
        # non-zero lets a closed gate receive a gradient.
        weights = weights.where(delivered, 1 / delivered.shape[-2])
        return elu((weights.unsqueeze(-1) * received).sum(-3)).flatten(-2)


def parts(config: Config, env: TaskEnv) -> Parts:
    own, hidden, size = config.own, config.model.width, config.own.heads * config.own.width
    memory = build.memory(config, env, size)
    return Parts(
        encoder=Chain(build.encoder(config, env), memory, Copy(keys.HIDDEN, NODE)),
        speaker=Projection(NODE, keys.MESSAGE, hidden, size),
        gate=Scheduler(hidden, env.n_agents, own.opening),
        receiver=GraphAttention(own.heads, own.width),
        between_rounds=Reflection(hidden, size, key=NODE),
        rounds=config.message.rounds,
        head=build.head(config, env, size),
    )
