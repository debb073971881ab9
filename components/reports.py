"""GIN's generator: from memory, the last consensus and noise to a report in (0, 1)^D."""

import math

import torch
from torch import Tensor

from commrl.components.layers import AgentLinear
from commrl.components.part import Chain, Part
from commrl.core import keys

NOISE = (keys.AGENTS, "report_noise")
LOGIT = (keys.AGENTS, "report_logit")
DRAWN = (keys.AGENTS, "drawn_report_logit")


class ReportNoise(Part):
    """ν: fair coins, as ±½."""

    replayed = True

    def __init__(self, width: int) -> None:
        super().__init__([keys.ALIVE], [NOISE])
        self.width = width

    def compute(self, alive: Tensor) -> Tensor:
        return torch.rand(*alive.shape[:-1], self.width, device=alive.device).round_().sub_(0.5)


class ReportLogit(Part):
    """`H h + W (2d + ν - ½)`, with d = p - ½; if not `centred`, `H h + W (p + ν)`."""

    def __init__(self, hidden: int, width: int, agents: int | None, centred: bool) -> None:
        super().__init__([keys.HIDDEN, keys.CONSENSUS, NOISE], [LOGIT], {keys.CONSENSUS: width})
        self.from_memory = AgentLinear(hidden, width, agents)
        # Small at first, so that the noise does not drown what the memory has to say.
        self.from_context = AgentLinear(width, width, agents, gain=0.1, bias=False)
        self.centred = centred

    def compute(self, hidden: Tensor, consensus: Tensor, noise: Tensor) -> Tensor:
        context = noise.add(consensus, alpha=2) if self.centred else noise + consensus + 1
        return self.from_memory(hidden) + self.from_context(context)


class Squash(Part):
    """m = σ(logit)."""

    def __init__(self) -> None:
        super().__init__([LOGIT], [keys.MESSAGE])

    def compute(self, logit: Tensor) -> Tensor:
        return logit.sigmoid()


class GaussianDraw(Part):
    """Sample the report's logit, which makes the report an action."""

    replayed = True

    def __init__(self, spread: float) -> None:
        super().__init__([LOGIT], [DRAWN])
        self.spread = spread

    def compute(self, logit: Tensor) -> Tensor:
        return logit.detach().add(torch.randn_like(logit), alpha=self.spread)


class GaussianLikelihood(Part):
    """The draw's log-density, through which synchrony can train what a report says."""

    def __init__(self, spread: float) -> None:
        super().__init__([LOGIT, DRAWN], [keys.LOG_PROB])
        self.spread = spread

    def compute(self, logit: Tensor, drawn: Tensor) -> Tensor:
        normaliser = math.log(self.spread * math.sqrt(2 * math.pi))
        return (-0.5 * ((drawn - logit) / self.spread).square() - normaliser).sum(-1, True)


class ReportGenerator(Chain):
    """Write `message` `[*B, N, width]`, in (0, 1), from `hidden` and the last `consensus`.

    Args:
        hidden: The size of `hidden`, which is `[*B, N, hidden]`.
        width: The number of values in a report.
        agents: The number of agents if each has its own weights, or None if they share them.
        centred: Whether it reads the consensus and its noise minus ½.
        spread: At 0, reports learn from their receivers' gradients. Above 0, a report's logit is
            sampled with this deviation, and learns from its sender's own return, payment included.
    """

    def __init__(
        self,
        hidden: int,
        width: int,
        agents: int | None = None,
        *,
        centred: bool = True,
        spread: float = 0.0,
    ) -> None:
        parts: list[Part] = [ReportNoise(width), ReportLogit(hidden, width, agents, centred)]
        if spread:
            squash = Squash().remap({LOGIT: DRAWN})
            super().__init__(*parts, GaussianDraw(spread), GaussianLikelihood(spread), squash)
        else:
            super().__init__(*parts, Squash())
