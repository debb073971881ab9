"""TarMAC's weights mixed with IMMAC's, behind IMMAC's gate."""

from commrl.recipes import immac

DEFAULTS = [*immac.DEFAULTS, {"receiver.kind": "mixed", "message.width": 32}]  # MixedAttention
PAPER = immac.PAPER
parts = immac.parts
