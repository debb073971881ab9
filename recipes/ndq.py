"""NDQ: a short, noisy message for each receiver, kept as small as its use allows.

Wang, Wang, Zheng and Zhang, "Learning nearly decomposable value functions via communication
minimization", ICLR 2020.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from commrl.components import Chain, Head, Loss, ObservationEncoder, Part, PruneGate, to_agents
from commrl.core import keys
from commrl.core.settings import Settings, setting
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build

FEATURES, MEANS = ("agents", "message_features"), ("agents", "message_means")
SIZE, GUESS = ("agents", "message_size"), ("agents", "action_guess")


@dataclass(frozen=True, kw_only=True)
class Own(Settings):
    width: int = setting(8, "values in a message", 1, 256)
    gain: float = setting(32.0, "means are scaled up by this, and the inbox down", 0.01, 1000)
    weight: float = setting(0.01, "weight of expressiveness and succinctness together", 0, 100)
    beta: float = setting(1e-4, "weight of succinctness beside expressiveness", 0, 100)
    prune: float = setting(0.0, "share of messages, the smallest, not sent", 0, 1, late=True)


DEFAULTS: list[dict[str, Any]] = [
    {"message.remember": True},
    # The noise on the messages slows learning.
    {"when": {"task": "beacon", "learner": "qmix vdn iql"}, "frames": 120_000},
    {"when": {"task": "beacon", "learner": "mappo ippo"}, "frames": 300_000, "optim.lr": 0.01},
]
PAPER = {
    "learner": "qmix",
    "message.to_head": False,
    "own": {"width": 3, "gain": 1, "weight": 1, "beta": 1e-3},
}


class NoisyMessages(Part):
    """m_ij = μ_ij + N(0, 1), in evaluation too. Its size is |μ_ij|."""

    def __init__(self, width: int, gain: float) -> None:
        super().__init__([MEANS], [keys.MESSAGE, SIZE])
        self.width, self.gain = width, gain

    def compute(self, means: Tensor) -> tuple[Tensor, Tensor]:
        means = self.gain * means.unflatten(-1, (-1, self.width))
        return means + torch.randn_like(means), (means.square().sum(-1, True) + 1e-12).sqrt()


class SenderSlots(Part):
    """All the messages, one's own too, side by side in the senders' order."""

    def __init__(self, gain: float) -> None:
        super().__init__([keys.received(keys.MESSAGE)], [keys.INBOX])
        self.gain = gain

    def compute(self, received: Tensor) -> Tensor:
        return to_agents(received.flatten(-2) / self.gain, received.shape[-2])


class Information(Loss):
    """Messages should predict their receiver's best action, and otherwise stay near N(0, 1)."""

    def __init__(self, weight: float, beta: float, continuous: bool) -> None:
        super().__init__([GUESS, keys.lagged(keys.GREEDY), SIZE])
        self.weight, self.beta, self.continuous = weight, beta, continuous

    def compute(self, guess: Tensor, best: Tensor, size: Tensor) -> dict[str, Tensor]:
        error = (guess - best).square() if self.continuous else -best * guess.log_softmax(-1)
        return {
            "loss_expressiveness": self.weight * error.sum(-1),
            "loss_succinctness": self.weight * self.beta * size.square().sum(-2) / 2,
        }


def parts(config: Config, env: TaskEnv) -> Parts:
    own, agents, inbox = config.own, env.n_agents, env.n_agents * config.own.width
    features = ObservationEncoder(
        env.obs_size, 64, gain=config.model.input_gain, identities=agents, writes=FEATURES
    )
    means = Head({FEATURES: 64}, MEANS, inbox, hidden=64)
    guess = Head({FEATURES: 64, keys.INBOX: inbox}, GUESS, env.n_actions, hidden=12 * agents)
    return Parts(
        encoder=build.encoder(config, env),
        speaker=Chain(features, means, NoisyMessages(own.width, own.gain)),
        gate=PruneGate(SIZE, own.prune),
        receiver=SenderSlots(own.gain),
        head=Chain(build.memory(config, env, inbox), build.head(config, env, inbox)),
        losses=Chain(guess, Information(own.weight, own.beta, env.task.continuous)),
    )
