from dataclasses import replace

from commrl.components import Part
from commrl.core import keys
from commrl.recipes import immac

LAST = ("agents", "last_importance")


class RiseGate(Part):
    """Send when importance is more than `factor` times what it was a step ago."""

    def __init__(self, factor):
        super().__init__(reads=[keys.IMPORTANCE, LAST], writes=[keys.SENT, LAST], carries={LAST: 1})
        self.factor = factor

    def compute(self, importance, last):
        return importance > self.factor * last, importance


def parts(config, env):
    return replace(immac.parts(config, env), gate=RiseGate(factor=2.0))
