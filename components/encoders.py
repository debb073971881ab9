"""From observations to memory."""

from typing import ClassVar

import torch
from torch import Tensor

from commrl.components.layers import AgentLinear, ObservationLinear, tanh, uniform
from commrl.components.part import Part
from commrl.core import keys
from commrl.core.compact import Observation
from commrl.core.keys import Key

# What the observation adds to a cell's gates. As a key of its own, it is computed for all time
# steps at once, outside the recurrent loop.
DRIVE = (keys.AGENTS, "drive")


class ObservationEncoder(Part):
    """One layer on the observation; `identities=N` appends a one-hot agent id to it."""

    def __init__(
        self,
        obs_size: int,
        width: int,
        agents: int | None = None,
        *,
        gain: float = 1.0,
        identities: int = 0,
        relu: bool = True,
        writes: Key = keys.EMBEDDING,
    ) -> None:
        super().__init__([keys.OBSERVATION], [writes])
        self.layer = ObservationLinear(obs_size, width, agents, gain=gain)
        self.relu = relu
        self.identity = uniform(gain * obs_size**-0.5, identities, width) if identities else None

    def compute(self, observation: Observation) -> Tensor:
        y = self.layer(observation)
        if self.identity is not None:
            y = y + self.identity
        return y.relu() if self.relu else y


class Projection(Part):
    """A linear map from one key to another."""

    def __init__(
        self, reads: Key, writes: Key, inputs: int, outputs: int, agents: int | None = None
    ) -> None:
        super().__init__([reads], [writes])
        self.layer = AgentLinear(inputs, outputs, agents)

    def compute(self, x: Tensor) -> Tensor:
        return self.layer(x)


class Memory(Part):
    """A recurrent cell on `drive` [*B, N, gates × width] and, if `hears`, an inbox that wide.

    Placed before the receiver it hears the last step's inbox, and after it this step's.
    """

    gates: ClassVar[int]
    state: ClassVar[tuple[Key, ...]]

    def __init__(self, width: int, hears: int = 0, agents: int | None = None) -> None:
        heard: dict[Key, int] = {keys.INBOX: hears} if hears else {}
        carries = dict.fromkeys(self.state, width) | heard
        super().__init__([DRIVE, *carries], self.state, carries)
        self.width = width
        self.recur = AgentLinear(width, self.gates * width, agents, bias=False)
        self.hear = AgentLinear(hears, self.gates * width, agents, bias=False) if hears else None

    def _driven(self, drive: Tensor, inbox: Tensor | None) -> Tensor:
        return drive if self.hear is None else drive + self.hear(inbox)


class GRUMemory(Memory):
    """`torch.nn.GRUCell`, with its biases in the drive."""

    gates, state = 3, (keys.HIDDEN,)

    def compute(self, drive: Tensor, hidden: Tensor, inbox: Tensor | None = None) -> Tensor:
        sizes = [2 * self.width, self.width]
        gates, candidate = self._driven(drive, inbox).split(sizes, -1)
        recalled_gates, recalled = self.recur(hidden).split(sizes, -1)
        reset, keep = (gates + recalled_gates).sigmoid_().chunk(2, -1)
        return torch.lerp(tanh(candidate.addcmul(reset, recalled)), hidden, keep)


class LSTMMemory(Memory):
    """`torch.nn.LSTMCell`, with its biases in the drive."""

    gates, state = 4, (keys.HIDDEN, keys.CELL)

    def compute(
        self, drive: Tensor, hidden: Tensor, cell: Tensor, inbox: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        admit, keep, candidate, show = (self._driven(drive, inbox) + self.recur(hidden)).chunk(
            4, -1
        )
        cell = (keep.sigmoid() * cell).addcmul_(admit.sigmoid(), tanh(candidate))
        return show.sigmoid() * tanh(cell), cell


class Copy(Part):
    """Use one key as another: by default, the hidden state as the message."""

    def __init__(self, reads: Key = keys.HIDDEN, writes: Key = keys.MESSAGE) -> None:
        super().__init__([reads], [writes])

    def compute(self, x: Tensor) -> Tensor:
        return x
