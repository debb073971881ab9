"""CommNet with its aggregator written as a user would, to time beside the built-in one."""

from dataclasses import replace

from commrl.components import Part
from commrl.core import keys
from commrl.recipes import commnet

DEFAULTS = commnet.DEFAULTS


class Mean(Part):
    def __init__(self):
        super().__init__([keys.received(keys.MESSAGE), keys.DELIVERED], [keys.INBOX])

    def compute(self, messages, delivered):
        heard = delivered.unsqueeze(-1).float()
        others = (heard.sum(-2) - heard.squeeze(-3)).clamp(min=1)
        return (messages.sum(-2) - messages.squeeze(-3)) / others


def parts(config, env):
    return replace(commnet.parts(config, env), receiver=Mean())
