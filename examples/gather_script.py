"""A scripted team for `gather.py`. It talks over the run's channel, like any method.

commrl train gather_script.py gather:Gather --channel.bytes 2
"""

import torch

from commrl.components import Copy, Part
from commrl.core import keys
from commrl.pipelines.policy import Parts

KNOWN, TARGET = ("agents", "knows_target"), ("agents", "target")
CIRCLE = 0.7  # the radius that robots search along


class Sense(Part):
    """Remember the target, and speak once it is known."""

    def __init__(self):
        state = {KNOWN: 1, TARGET: 2}
        super().__init__([keys.OBSERVATION, *state], [keys.SENT, *state], state)

    def compute(self, observation, known, target):
        sensed = observation[..., 4:5] > 0.5
        known = (known > 0) | sensed
        return known, known.float(), observation[..., 5:7].where(sensed, target)


class Listen(Part):
    """Learn the target from the messages that arrive, unless it is already known."""

    def __init__(self):
        super().__init__(
            [keys.received(keys.MESSAGE), keys.DELIVERED, KNOWN, TARGET], [KNOWN, TARGET]
        )

    def compute(self, received, delivered, known, target):
        count = delivered.sum(-1, keepdim=True)
        told = received.sum(-2) / count.clamp(min=1)
        return known.maximum((count > 0).float()), target.where(known > 0, told)


class Drive(Part):
    """Steer to the target if it is known, and otherwise search along a circle."""

    def __init__(self):
        super().__init__([keys.OBSERVATION, KNOWN, TARGET], [keys.ACTION])

    def compute(self, observation, known, target):
        place, velocity = observation[..., :2], observation[..., 2:4]
        angle = torch.atan2(place[..., 1:], place[..., :1]) + 0.6
        ahead = CIRCLE * torch.cat([angle.cos(), angle.sin()], -1)
        return (10 * (target.where(known > 0, ahead) - place) - 2 * velocity).clamp(-1, 1)


def parts(config, env):
    return Parts(encoder=Sense(), speaker=Copy(TARGET), receiver=Listen(), head=Drive())
