"""A scripted team for `rally.py`. Each paddle tells the other where its shot will arrive.

A paddle that hears nothing waits in the middle until it sees the puck coming.

commrl train rally_script.py rally:Rally
"""

import torch

from commrl.components import OpenGate, Part
from commrl.core import keys
from commrl.pipelines.policy import Parts

AIM = ("agents", "aim")
STAY, LEFT, RIGHT = range(3)
LENGTH, SIDE, STEP, STRIDE = 8, 2, 0.1, 0.3


def forecast(observation):
    """Whether the puck is seen coming, whether it is seen going, and where it will arrive."""
    x, y, vx, vy = observation[..., 2:].split(1, -1)
    steps = (x.where(vx < 0, LENGTH - x) / (STEP * vx.abs().clamp(min=1))).ceil()
    # Bounces off the sides fold a straight path back onto the table.
    arrival = ((y + steps * STEP * vy - SIDE) % (4 * SIDE) - 2 * SIDE).abs() - SIDE
    return vx < 0, vx > 0, arrival


class Report(Part):
    def __init__(self):
        super().__init__([keys.OBSERVATION], [keys.MESSAGE])

    def compute(self, observation):
        _, going, arrival = forecast(observation)
        return going * torch.cat([torch.ones_like(arrival), arrival], -1)


class Aim(Part):
    """Aim where the puck will arrive, and go back to the middle after each shot."""

    def __init__(self):
        reads = [keys.OBSERVATION, keys.received(keys.MESSAGE), keys.DELIVERED, AIM]
        super().__init__(reads, [AIM], {AIM: 1})

    def compute(self, observation, received, delivered, aim):
        other = delivered & ~torch.eye(2, dtype=torch.bool, device=delivered.device)
        warned, told = (other[..., None] * received).sum(-2).split(1, -1)
        coming, going, arrival = forecast(observation)
        return arrival.where(coming, told.where(warned > 0.5, aim * ~going))


class Slide(Part):
    def __init__(self):
        super().__init__([keys.OBSERVATION, AIM], [keys.ACTION])

    def compute(self, observation, aim):
        way = aim[..., 0] - observation[..., 0]
        return torch.where(way.abs() <= STRIDE / 2, STAY, torch.where(way > 0, RIGHT, LEFT))


def parts(config, env):
    return Parts(speaker=Report(), gate=OpenGate(), receiver=Aim(), head=Slide())
