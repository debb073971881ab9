"""A scripted team for `leaks.py`. Each crawler tells the other where its leak is.

A crawler that hears nothing patches four different joints, which is the best that it can do.

commrl train leaks_script.py leaks:Leaks
"""

import torch

from commrl.components import OpenGate, Part
from commrl.core import keys
from commrl.pipelines.policy import Parts

KNOWN, LEAK, TIME = ("agents", "knows_leak"), ("agents", "leak"), ("agents", "time")
BACK, FORWARD, PATCH = 1, 2, 3
SPACING = 5
PATIENCE = 8  # steps to listen before spending patches on guesses


class Report(Part):
    def __init__(self):
        super().__init__([keys.OBSERVATION], [keys.MESSAGE])

    def compute(self, observation):
        return observation[..., 2:3]


class Listen(Part):
    """Remember what the other crawler said."""

    def __init__(self):
        state = {KNOWN: 1, LEAK: 1}
        super().__init__([keys.received(keys.MESSAGE), keys.DELIVERED, *state], [*state], state)

    def compute(self, received, delivered, known, leak):
        other = delivered & ~torch.eye(2, dtype=torch.bool, device=delivered.device)
        heard, told = other.any(-1, keepdim=True), (other[..., None] * received).sum(-2)
        return known.maximum(heard.float()), told.where(heard, leak)


class Crawl(Part):
    """Patch the leak if it is known, and otherwise the four joints in the middle."""

    def __init__(self):
        super().__init__([keys.OBSERVATION, KNOWN, LEAK, TIME], [keys.ACTION, TIME], {TIME: 1})

    def compute(self, observation, known, leak, time):
        place, patches = observation[..., :1], observation[..., 1:2]
        way = leak.where(known > 0, SPACING * (3 + patches)) - place
        there = way.abs() < SPACING / 2
        ready = (known > 0) | (time >= PATIENCE)
        action = torch.where(there, PATCH * ready, torch.where(way > 0, FORWARD, BACK))
        return action.squeeze(-1), time + 1


def parts(config, env):
    return Parts(speaker=Report(), gate=OpenGate(), receiver=Listen(), head=Crawl())
