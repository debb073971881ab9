"""A scripted team for `airstrip.py`. Each aircraft broadcasts its fuel, and the lowest lands.

An aircraft that hears nothing leaves a clear strip to the others for a while, and for longer the
more fuel it has.

commrl train airstrip_script.py airstrip:Airstrip
"""

import torch

from commrl.components import OpenGate, Part
from commrl.core import keys
from commrl.pipelines.policy import Parts

FIRST, SURE, WAITED = ("agents", "first"), ("agents", "sure"), ("agents", "waited")
BURN = 12
URGENT, PATIENCE = 7, 1  # minutes of fuel: to land at once, and more for each minute of waiting


class Report(Part):
    def __init__(self):
        super().__init__([keys.OBSERVATION], [keys.MESSAGE])

    def compute(self, observation):
        return observation[..., :2]


class Queue(Part):
    """Find whether no aircraft that it hears in the air has less fuel, and whether it hears all."""

    def __init__(self):
        reads = [keys.OBSERVATION, keys.received(keys.MESSAGE), keys.DELIVERED]
        super().__init__(reads, [FIRST, SURE])

    def compute(self, observation, received, delivered):
        own = torch.eye(delivered.shape[-1], dtype=torch.bool, device=delivered.device)
        fuel, down = received.unbind(-1)
        ahead = delivered & ~own & (down < 0.5) & (fuel < observation[..., :1])
        return ~ahead.any(-1, keepdim=True), (delivered | own).all(-1, keepdim=True)


class Approach(Part):
    def __init__(self):
        reads = [keys.OBSERVATION, FIRST, SURE, WAITED]
        super().__init__(reads, [keys.ACTION, WAITED], {WAITED: 1})

    def compute(self, observation, first, sure, waited):
        fuel, _, busy = observation.split(1, -1)
        due = fuel / BURN <= URGENT + PATIENCE * waited
        return (first & (sure | due)).long().squeeze(-1), (waited + 1) * (busy == 0)


def parts(config, env):
    return Parts(speaker=Report(), gate=OpenGate(), receiver=Queue(), head=Approach())
