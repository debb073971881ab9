"""A scripted team for `microgrid.py`. Each farm broadcasts its wind and its demand.

commrl train microgrid_script.py microgrid:Microgrid
"""

import torch

from commrl.components import OpenGate, Part
from commrl.core import keys
from commrl.pipelines.policy import Parts

POOL = ("agents", "pool")
RAMP = 40
MARGIN = 4  # the kW that a farm adds when it hears nobody, since others may be short of wind


class Report(Part):
    def __init__(self):
        super().__init__([keys.OBSERVATION], [keys.MESSAGE])

    def compute(self, observation):
        return observation[..., :2]


class Pool(Part):
    """Add up the wind and the demand of this farm and of those that it hears."""

    def __init__(self):
        super().__init__([keys.OBSERVATION, keys.received(keys.MESSAGE), keys.DELIVERED], [POOL])

    def compute(self, observation, received, delivered):
        farms = delivered.shape[-1]
        heard = (delivered * (1 - torch.eye(farms, device=delivered.device))).unsqueeze(-1)
        wind, demand = (observation[..., :2] + (heard * received).sum(-2)).split(1, -1)
        others = heard.sum(-2)
        margin = MARGIN * (1 + others) * (1 - others / (farms - 1))
        return torch.cat([wind, demand + margin], -1)


class Dispatch(Part):
    """Supply the pool's demand, in proportion to this farm's share of the pool's wind."""

    def __init__(self):
        super().__init__([keys.OBSERVATION, POOL], [keys.ACTION])

    def compute(self, observation, pool):
        wind, _, set_point = observation.split(1, -1)
        wanted = wind * (pool[..., 1:] / pool[..., :1].clamp(min=1)).clamp(max=1)
        return ((wanted - set_point) / RAMP).clamp(-1, 1)


def parts(config, env):
    return Parts(speaker=Report(), gate=OpenGate(), receiver=Pool(), head=Dispatch())
