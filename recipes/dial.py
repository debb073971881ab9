"""DIAL: bits that are learned through the receiver's gradient, with noise to push them apart.

Foerster, Assael, de Freitas and Whiteson, "Learning to communicate with deep multi-agent
reinforcement learning", NIPS 2016.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from commrl.components import Chain, MeanInbox, OpenGate, Part, Projection
from commrl.core import keys
from commrl.core.settings import Settings, setting
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build

LOGIT = ("agents", "message_logit")


@dataclass(frozen=True, kw_only=True)
class Own(Settings):
    bits: int = setting(8, "bits in a message", 1, 1024)
    noise: float = setting(2.0, "deviation of the noise on a bit's logit, in training", 0, 100)
    gain: float = setting(10.0, "scale of the logits, against that noise", 0, 100)


DEFAULTS = [
    {"message": {"remember": True, "to_head": False}},
    # The noise on the messages slows learning.
    {"when": {"task": "beacon", "learner": "qmix vdn iql"}, "frames": 120_000},
    {"when": {"task": "switch"}, "own.bits": 1, "channel.codebook": None},
]
# Each update is on 32 fresh episodes, with no replay.
PAPER = {
    "learner": "iql",
    "model": {"width": 128, "embedding": 128, "head": 128},
    "train": {"envs": 32, "gamma": 1},
    "q": {"buffer": 32, "updates": 1, "target_every": 100, "epsilon_start": 0.05},
    "own.gain": 1,
}


class Regularise(Part):
    """The paper's DRU: σ(u + noise) in training; else σ(u), which the channel rounds."""

    def __init__(self, noise: float, gain: float) -> None:
        super().__init__([LOGIT], [keys.MESSAGE])
        self.noise, self.gain = noise, gain

    def compute(self, logit: Tensor) -> Tensor:
        noise = self.noise * torch.randn_like(logit) if self.training else 0
        return (self.gain * logit + noise).sigmoid()


class SignedMean(MeanInbox):
    """The others' mean, with bits as ±1. The paper centres them by batch normalisation."""

    def compute(self, received: Tensor, delivered: Tensor) -> Tensor:
        return super().compute(2 * received - delivered.unsqueeze(-1).float(), delivered)


def parts(config: Config, env: TaskEnv) -> Parts:
    own, agents = config.own, build.weight_sets(config, env)
    logit = Projection(keys.HIDDEN, LOGIT, config.model.width, own.bits, agents)
    return Parts(
        encoder=build.encoder(config, env),
        # It reads the memory before this step's update, so a bit arrives a step after it is known.
        speaker=Chain(logit, Regularise(own.noise, own.gain)),
        gate=OpenGate(),
        bits=1,
        receiver=SignedMean(),
        head=Chain(build.memory(config, env, own.bits), build.head(config, env, own.bits)),
    )
