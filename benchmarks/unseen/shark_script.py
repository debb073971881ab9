"""A scripted team for `shark.py`. Each boat broadcasts its place and its range to the tag.

A boat tracks the shark with a particle filter. Alone, it gets a fix from its own ranges over time.

commrl train shark_script.py shark:Shark
"""

import torch

from commrl.components import OpenGate, Part
from commrl.core import keys
from commrl.pipelines.policy import Parts

GUESSES = ("agents", "guesses")  # each particle's x, y and heading
PARTICLES = 1024
SHORE, STEP, STRIDE, TURN, ERROR = 200, 5, 7.5, 0.3, 10
JITTER = 3  # metres; it keeps the copies of a particle apart
SWERVE = 0.5  # metres to the side for each metre of doubt


class Report(Part):
    def __init__(self):
        super().__init__([keys.OBSERVATION], [keys.MESSAGE])

    def compute(self, observation):
        return observation[..., [0, 1, 4]]


class Track(Part):
    """Keep the guesses that fit the ranges, and move them on to the next step."""

    def __init__(self):
        reads = [keys.OBSERVATION, keys.received(keys.MESSAGE), keys.DELIVERED, GUESSES]
        super().__init__(reads, [GUESSES], {GUESSES: 3 * PARTICLES})

    def compute(self, observation, received, delivered, guesses):
        fresh = (guesses == 0).all(-1, keepdim=True)
        guesses = guesses.where(~fresh, SHORE * (2 * torch.rand_like(guesses) - 1))
        x, y, heading = guesses.chunk(3, -1)

        own = torch.eye(delivered.shape[-1], dtype=torch.bool, device=delivered.device)
        reports = observation[..., None, [0, 1, 4]].where(own[..., None], received)
        east, north, reading = reports.split(1, -1)
        miss = (x[..., None, :] - east).hypot(y[..., None, :] - north) - reading
        misfit = ((delivered | own)[..., None] * (miss / ERROR).square()).sum(-2)

        ticks = (torch.arange(PARTICLES, device=x.device) + 0.5) / PARTICLES
        shares = (-misfit / 2).softmax(-1).cumsum(-1)
        kept = torch.searchsorted(shares, ticks.expand_as(shares).contiguous())
        x, y, heading = (values.gather(-1, kept) for values in (x, y, heading))

        # Guesses that fit badly scatter further, so that a lost track is found again.
        jitter = JITTER * misfit.amin(-1, keepdim=True).sqrt().clamp(1, 10)
        heading = heading + TURN * torch.randn_like(heading)
        x = x + STRIDE * heading.cos() + jitter * torch.randn_like(x)
        y = y + STRIDE * heading.sin() + jitter * torch.randn_like(y)
        return torch.cat([x.clamp(-SHORE, SHORE), y.clamp(-SHORE, SHORE), heading], -1)


class Steer(Part):
    """Head for the mean guess. Swerve while unsure, since a straight run cannot tell the sides."""

    def __init__(self):
        super().__init__([keys.OBSERVATION, GUESSES], [keys.ACTION])

    def compute(self, observation, guesses):
        place, velocity = observation[..., :2], observation[..., 2:4]
        places = guesses.unflatten(-1, (3, PARTICLES))[..., :2, :]
        way, doubt = places.mean(-1) - place, places.std(-1).norm(dim=-1, keepdim=True)
        angle = torch.atan2(way[..., 1:], way[..., :1])
        way = way + SWERVE * doubt * torch.cat([-angle.sin(), angle.cos()], -1)
        thrust = (way / STEP - velocity / 2) / 1.5
        return thrust / thrust.abs().amax(-1, keepdim=True).clamp(min=1)


def parts(config, env):
    return Parts(speaker=Report(), gate=OpenGate(), receiver=Track(), head=Steer())
