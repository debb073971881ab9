"""GIN with its paper's reward negated, which pays for surprise."""

from commrl.recipes import gin

DEFAULTS = [*gin.DEFAULTS, {"gin": {"rule": "log", "eta": -0.03}}]
PAPER = [gin.PAPER, {"gin.eta": -10}]
parts = gin.parts
