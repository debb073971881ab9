"""A scripted team for `gantry.py`. Each winch broadcasts what its camera reads.

commrl train gantry_script.py gantry:Gantry
"""

import torch

from commrl.components import OpenGate, Part
from commrl.core import keys
from commrl.pipelines.policy import Parts

GAP = ("agents", "gap")
PULL, DAMPING = 3.0, 2.3  # shares of the full force, for each metre and each m/s


class Report(Part):
    def __init__(self):
        super().__init__([keys.OBSERVATION], [keys.MESSAGE])

    def compute(self, observation):
        return observation[..., 1:]


class Listen(Part):
    """Take the report of the winch before this one. It is 0 if nothing arrived."""

    def __init__(self):
        super().__init__([keys.received(keys.MESSAGE)], [GAP])

    def compute(self, received):
        before = torch.eye(received.shape[-2], device=received.device).roll(-1, 1)
        return (before.unsqueeze(-1) * received).sum(-2)


class Drive(Part):
    def __init__(self):
        super().__init__([keys.OBSERVATION, GAP], [keys.ACTION])

    def compute(self, observation, gap):
        return (PULL * gap - DAMPING * observation[..., :1]).clamp(-1, 1)


def parts(config, env):
    return Parts(speaker=Report(), gate=OpenGate(), receiver=Listen(), head=Drive())
