"""A scripted team for `tugs.py`. Each tug broadcasts its instrument's reading.

commrl train tugs_script.py tugs:Tugs
"""

import torch
from tugs import HEADINGS, THRUST

from commrl.components import OpenGate, Part
from commrl.core import keys
from commrl.pipelines.policy import Parts

READINGS = ("agents", "readings")
# The push wanted for the way, the speed and the wind.
GAINS = torch.tensor([[0.02], [-0.6], [-1.0]])


class Report(Part):
    def __init__(self):
        super().__init__([keys.OBSERVATION], [keys.MESSAGE])

    def compute(self, observation):
        return observation


class Listen(Part):
    """Each tug's view of the three instruments. One that it has not heard reads 0."""

    def __init__(self):
        super().__init__([keys.OBSERVATION, keys.received(keys.MESSAGE)], [READINGS])

    def compute(self, observation, received):
        own = torch.eye(len(HEADINGS), dtype=torch.bool, device=received.device).unsqueeze(-1)
        return observation.unsqueeze(-2).where(own, received)


class Push(Part):
    """Every tug works out the least throttles that give the wanted push, and takes its own."""

    def __init__(self):
        super().__init__([READINGS], [keys.ACTION])

    def compute(self, readings):
        wanted = (GAINS.to(readings) * readings).sum(-2)
        shares = wanted @ HEADINGS.to(readings).T / (1.5 * THRUST)
        throttles = shares - shares.amin(-1, keepdim=True)
        throttles = throttles / throttles.amax(-1, keepdim=True).clamp(min=1)
        return 2 * throttles.diagonal(dim1=-2, dim2=-1).unsqueeze(-1) - 1


def parts(config, env):
    return Parts(speaker=Report(), gate=OpenGate(), receiver=Listen(), head=Push())
