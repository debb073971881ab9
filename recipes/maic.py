"""MAIC: each agent models its teammates, and sends them incentives that shift their values.

Yuan et al., "Multi-agent incentive communication via decentralized teammate modeling", AAAI 2022.
Its code reads the receiver's memory to make a message. Here the model's sample and its weight are
sent, and the receiver makes the incentive from them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from commrl.components import Chain, Loss, Part, PruneGate, masked_mean, other_living
from commrl.core import keys
from commrl.core.settings import Settings, setting
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build

BELIEF, WEIGHT = ("agents", "teammate_belief"), ("agents", "incentive_weight")
MIN_VARIANCE, KEYS = 0.002, 32


@dataclass(frozen=True, kw_only=True)
class Own(Settings):
    width: int = setting(8, "values in a teammate's model", 1, 256)
    modelling: float = setting(1e-4, "weight of the teammate model's loss", 0, 100)
    sparsity: float = setting(1e-4, "weight of the entropy of a sender's weights", 0, 100)
    prune: float = setting(0.0, "share of messages, the lightest, not sent", 0, 1, late=True)
    delta: float = setting(0.25, "with no share, weights under δ / agents go", 0, 1e3, late=True)


PAPER = {"learner": "qmix", "own": {"modelling": 0.001, "sparsity": 0.01}}


def network(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, 64), nn.LayerNorm(64), nn.LeakyReLU(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


def gaussian(output: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    mean, log_variance = output.chunk(2, -1)
    return mean, log_variance.clamp(max=10).exp().clamp(min=MIN_VARIANCE)


def join_to_links(per_agent: Tensor, per_link: Tensor) -> Tensor:
    """Join `[*B, N, D]` to each of `[*B, N, N, E]`, giving `[*B, N, N, D + E]`."""
    return torch.cat([per_agent.unsqueeze(-2).expand(*per_link.shape[:-1], -1), per_link], -1)


class TeammateModel(Part):
    """z_ij: a sample of what i believes of j, or in evaluation its mean."""

    def __init__(self, hidden: int, agents: int, width: int) -> None:
        super().__init__([keys.HIDDEN], [keys.MESSAGE, BELIEF])
        self.net, self.agents = network(hidden, agents * 2 * width), agents

    def compute(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = gaussian(belief := self.net(hidden).unflatten(-1, (self.agents, -1)))
        return mean + variance.sqrt() * torch.randn_like(mean) if self.training else mean, belief


class Weights(Part):
    """α_ij: a softmax over i's receivers of (W h_i) · (W' z_ij) / √32."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__([keys.HIDDEN, keys.MESSAGE, keys.ALIVE], [WEIGHT])
        self.query, self.key = nn.Linear(hidden, KEYS), nn.Linear(width, KEYS)

    def compute(self, hidden: Tensor, model: Tensor, alive: Tensor) -> Tensor:
        match = (self.query(hidden).unsqueeze(-2) * self.key(model)).sum(-1, True) / KEYS**0.5
        links = other_living(alive)
        return match.where(links, -1e9).softmax(-2) * links


class Incentives(Part):
    """Σ_i α_ij · MLP(h_j, z_ij), with a value for each action."""

    include_own = False

    def __init__(self, hidden: int, width: int, actions: int) -> None:
        heard = [keys.received(keys.MESSAGE), keys.received(WEIGHT)]
        super().__init__([keys.HIDDEN, *heard], [keys.INBOX])
        self.own, self.heard = nn.Linear(hidden, 64), nn.Linear(width, 64, bias=False)
        self.out = nn.Linear(64, actions)

    def compute(self, hidden: Tensor, model: Tensor, weight: Tensor) -> Tensor:
        features = nn.functional.leaky_relu(self.own(hidden).unsqueeze(-2) + self.heard(model))
        return (weight * self.out(features)).sum(-2)


class Modelling(Loss):
    """The model should match one that also knows j's greedy action, and α should be sparse."""

    def __init__(self, hidden: int, actions: int, own: Own) -> None:
        super().__init__([keys.HIDDEN, BELIEF, keys.GREEDY, WEIGHT, keys.ACTING])
        self.informed = network(hidden + actions, 2 * own.width)
        self.modelling, self.sparsity = own.modelling, own.sparsity

    def compute(
        self, hidden: Tensor, belief: Tensor, greedy: Tensor, weight: Tensor, acting: Tensor
    ) -> dict[str, Tensor]:
        theirs = greedy.unsqueeze(-3).expand(*belief.shape[:-1], -1)
        informed = self.informed(join_to_links(hidden, theirs))
        (mean, variance), (other_mean, other_variance) = gaussian(belief), gaussian(informed)
        mismatch = (variance + (mean - other_mean).square()) / other_variance
        kl = ((other_variance / variance).log() + mismatch - 1) / 2
        entropy = -(weight * weight.clamp(min=1e-8).log2()).sum(-2)
        return {
            "loss_modelling": self.modelling * masked_mean(kl.sum(-1, True), other_living(acting)),
            "loss_sparsity": self.sparsity * entropy,
        }


def parts(config: Config, env: TaskEnv) -> Parts:
    own, hidden, agents = config.own, config.model.width, env.n_agents
    return Parts(
        encoder=Chain(build.encoder(config, env), build.memory(config, env)),
        speaker=Chain(TeammateModel(hidden, agents, own.width), Weights(hidden, own.width)),
        gate=PruneGate(WEIGHT, own.prune, threshold=own.delta / agents),
        receiver=Incentives(hidden, own.width, env.n_actions),
        head=build.head(config, env, adds=keys.INBOX),
        losses=Modelling(hidden, env.n_actions, own),
    )
