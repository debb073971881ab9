"""What happens to a packet's values on the way: noise and delay."""

import torch
from torch import Tensor

from commrl.components.channel import ON_AIR
from commrl.components.packets import PACKET
from commrl.components.part import Chain, Part
from commrl.core import keys
from commrl.core.keys import Key

CHANNEL_NOISE = (keys.AGENTS, "channel_noise")
LAG = (keys.AGENTS, "packet_lag")  # [*B, N, 1], the exchanges that this packet will take
# [*B, N, 3]: the shares of the stated loss, delay and noise that this episode has.
SEVERITY = (keys.AGENTS, "severity")
LOSS, DELAY, NOISE = (slice(index, index + 1) for index in range(3))


class Severity(Part):
    """Scale each training episode's loss, delay and noise by its own draws from `1 - vary` to 1.

    In evaluation all three are 1.
    """

    replayed = True

    def __init__(self, vary: float) -> None:
        super().__init__([SEVERITY], [SEVERITY], {SEVERITY: 3})
        self.vary = vary

    def compute(self, last: Tensor) -> Tensor:
        if not self.training:
            return torch.ones_like(last)
        # An agent that is born mid-episode has a zeroed row, so it takes the others' draw.
        known = last.amax(-2, keepdim=True)
        drawn = (1 - self.vary * torch.rand_like(known)).clamp(min=1e-6)
        return known.where(known > 0, drawn).expand_as(last).contiguous()


class NoiseDraw(Part):
    """Draw the noise for each packet. It is stored, so that learning sees the same."""

    replayed = True

    def __init__(self, deviation: float, width: int, varies: bool) -> None:
        super().__init__([keys.ALIVE, SEVERITY] if varies else [keys.ALIVE], [CHANNEL_NOISE])
        self.deviation, self.width = deviation, width

    def compute(self, alive: Tensor, severity: Tensor | None = None) -> Tensor:
        deviation = self.deviation if severity is None else self.deviation * severity[..., NOISE]
        return deviation * torch.randn(*alive.shape[:-1], self.width, device=alive.device)


class NoiseSum(Part):
    """Add the drawn noise to the packet, keeping the packet's gradient."""

    def __init__(self) -> None:
        super().__init__([PACKET, CHANNEL_NOISE], [PACKET])

    def compute(self, packet: Tensor, noise: Tensor) -> Tensor:
        return packet + noise


class Noise(Chain):
    """Add Gaussian noise to each value of a packet. All its receivers get the same."""

    def __init__(self, deviation: float, width: int, varies: bool = False) -> None:
        super().__init__(NoiseDraw(deviation, width, varies), NoiseSum())


class Delay(Part):
    """Delay `key`, `[*B, N, width]`, by some `exchanges`. Zeros come out until then."""

    def __init__(self, key: Key, width: int, exchanges: int) -> None:
        queue = (keys.AGENTS, f"{keys.path(key)[-1]}_queue")
        super().__init__([key, queue], [key, queue], {queue: width * exchanges})

    def compute(self, value: Tensor, queue: Tensor) -> tuple[Tensor, Tensor]:
        width = value.shape[-1]
        return queue[..., :width], torch.cat([queue[..., width:], value], -1)


class LagDraw(Part):
    """Draw each packet's lag: `fixed` steps, the episode's share of `delay`, and `jitter`."""

    replayed = True

    def __init__(self, fixed: int, delay: int, jitter: int, rounds: int, varies: bool) -> None:
        super().__init__([keys.ALIVE, SEVERITY] if varies else [keys.ALIVE], [LAG])
        self.fixed, self.delay, self.jitter, self.rounds = fixed, delay, jitter, rounds

    def compute(self, alive: Tensor, severity: Tensor | None = None) -> Tensor:
        extra = (torch.rand(alive.shape, device=alive.device) * (self.jitter + 1)).floor()
        if severity is None:
            return self.rounds * (self.fixed + self.delay + extra)
        delay = (severity[..., DELAY] * (self.delay + 1)).ceil() - 1
        return self.rounds * (self.fixed + delay + extra)


class Lag(Part):
    """Hold each packet back for its own `LAG`. If two are due together, the newer arrives."""

    def __init__(self, width: int, most: int) -> None:
        queue = (keys.AGENTS, "packets_in_flight")
        reads, size = [PACKET, ON_AIR, LAG, queue], (width + 1) * most
        super().__init__(reads, [PACKET, ON_AIR, queue], {queue: size})
        self.most = most

    def compute(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        packet, on_air, lag, queue = inputs
        new = torch.cat([packet, on_air], -1).unsqueeze(-2)
        queue = torch.cat([queue.unflatten(-1, (self.most, -1)), torch.zeros_like(new)], -2)
        due = (torch.arange(self.most + 1, device=lag.device) == lag).unsqueeze(-1)
        # An unsent packet is queued too if its place is empty, so that a closed straight-through
        # gate still receives a gradient.
        queue = new.where(due & (new[..., -1:] >= queue[..., -1:]), queue)
        return queue[..., 0, :-1], queue[..., 0, -1:], queue[..., 1:, :].flatten(-2)
