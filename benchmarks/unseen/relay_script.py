"""A scripted team for `relay.py`. The end drones broadcast where the camp and the party are.

The drones space themselves evenly between the two. With no news, the middle drone waits at the
centre of the valley, and each end drone halfway between the centre and the end that it sees.

commrl train relay_script.py relay:Relay
"""

import torch

from commrl.components import OpenGate, Part
from commrl.core import keys
from commrl.pipelines.policy import Parts

ENDS = ("agents", "ends")  # the camp's place and the party's; zeros while unknown
STEP, PUSH = 5, 7.5  # the seconds in a step, and the m/s that full thrust adds in one


class Report(Part):
    def __init__(self):
        super().__init__([keys.OBSERVATION], [keys.MESSAGE])

    def compute(self, observation):
        return observation[..., 4:8]


class Listen(Part):
    """Remember each end, once it is seen or heard of."""

    def __init__(self):
        reads = [keys.OBSERVATION, keys.received(keys.MESSAGE), keys.DELIVERED, ENDS]
        super().__init__(reads, [ENDS], {ENDS: 4})

    def compute(self, observation, received, delivered, ends):
        seen, told = observation[..., 4:8], (delivered[..., None] * received).sum(-2)
        return seen.where(seen != 0, told.where(told != 0, ends))


class Fly(Part):
    """Fly to this drone's place in the line."""

    def __init__(self):
        super().__init__([keys.OBSERVATION, ENDS], [keys.ACTION])

    def compute(self, observation, ends):
        place, velocity = observation[..., :2], observation[..., 2:4]
        camp, party = ends.chunk(2, -1)
        share = torch.linspace(0, 1, ends.shape[-2] + 2, device=ends.device)[1:-1, None]
        known = (ends != 0).all(-1, keepdim=True)
        blind = camp * (1 - 2 * share).clamp(min=0) + party * (2 * share - 1).clamp(min=0)
        way = camp.lerp(party, share).where(known, blind) - place
        return ((way / STEP - velocity / 2) / PUSH).clamp(-1, 1)


def parts(config, env):
    return Parts(speaker=Report(), gate=OpenGate(), receiver=Listen(), head=Fly())
