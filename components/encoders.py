"""From observations to memory."""

from typing import ClassVar

import torch
from torch import Tensor

from commrl.components.layers import AgentLinear, ImageFeatures, ObservationLinear, tanh, uniform
from commrl.components.part import Chain, Part
from commrl.core import keys
from commrl.core.compact import Observation
from commrl.core.keys import Key

# What the observation adds to a cell's gates. As a key of its own, it is computed for all time
# steps at once, outside the recurrent loop.
DRIVE = (keys.AGENTS, "drive")
HEARD = (keys.AGENTS, "heard_drive")  # and what the inbox adds


class ObservationEncoder(Part):
    """One layer on the observation, after convolutions if it starts with an `image`.

    `identities=N` appends a one-hot agent id to it.
    """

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
        image: tuple[int, int, int] | None = None,
    ) -> None:
        super().__init__([keys.OBSERVATION], [writes])
        self.eyes = ImageFeatures(image, obs_size, agents) if image else None
        obs_size = self.eyes.outputs if self.eyes else obs_size
        self.layer = ObservationLinear(obs_size, width, agents, gain=gain)
        self.relu, self.per_agent = relu, agents is None and not identities
        self.identity = uniform(gain * obs_size**-0.5, identities, width) if identities else None

    def compute(self, observation: Observation) -> Tensor:
        y = self.layer(observation if self.eyes is None else self.eyes(observation))
        if self.identity is not None:
            y = y + self.identity
        return y.relu() if self.relu else y


class Projection(Part):
    """A linear map from one key to another."""

    def __init__(
        self, reads: Key, writes: Key, inputs: int, outputs: int, agents: int | None = None
    ) -> None:
        super().__init__([reads], [writes])
        self.layer, self.per_agent = AgentLinear(inputs, outputs, agents), agents is None

    def compute(self, x: Tensor) -> Tensor:
        return self.layer(x)


class Hearing(Part):
    """What the inbox adds to the drive.

    Placed before the receiver it hears the last step's inbox, and after it this step's.
    """

    def __init__(self, inbox: int, drive: int, agents: int | None = None) -> None:
        super().__init__([keys.INBOX], [HEARD], {keys.INBOX: inbox})
        self.layer = AgentLinear(inbox, drive, agents, bias=False)
        self.per_agent = agents is None

    def compute(self, inbox: Tensor) -> Tensor:
        return self.layer(inbox)


class Cell(Part):
    """A recurrent cell on a drive [*B, N, gates × width], which holds its input and biases."""

    gates: ClassVar[int]
    state: ClassVar[tuple[Key, ...]]

    def __init__(self, width: int, agents: int | None = None, hears: bool = False) -> None:
        reads = [DRIVE, *self.state, *[HEARD] * hears]
        super().__init__(reads, self.state, dict.fromkeys(self.state, width))
        self.width, self.per_agent = width, agents is None
        self.recur = AgentLinear(width, self.gates * width, agents, bias=False)


class GRUCell(Cell):
    """The equations of `torch.nn.GRUCell`, without the bias `b_hn` behind the reset gate."""

    gates, state = 3, (keys.HIDDEN,)

    def compute(self, drive: Tensor, hidden: Tensor, *heard: Tensor) -> Tensor:
        sizes = [2 * self.width, self.width]
        gates, candidate = sum(heard, drive).split_with_sizes(sizes, -1)
        recalled_gates, recalled = self.recur(hidden).split_with_sizes(sizes, -1)
        reset, keep = (gates + recalled_gates).sigmoid_().chunk(2, -1)
        return torch.lerp(tanh(candidate.addcmul(reset, recalled)), hidden, keep)


class LSTMCell(Cell):
    """The equations of `torch.nn.LSTMCell`."""

    gates, state = 4, (keys.HIDDEN, keys.CELL)

    def compute(
        self, drive: Tensor, hidden: Tensor, cell: Tensor, *heard: Tensor
    ) -> tuple[Tensor, Tensor]:
        admit, keep, candidate, show = sum(heard, drive + self.recur(hidden)).chunk(4, -1)
        cell = (keep.sigmoid() * cell).addcmul_(admit.sigmoid(), tanh(candidate))
        return show.sigmoid() * tanh(cell), cell


class Memory(Chain):
    """A cell that reads the drive and, if `hears`, an inbox of that width; writes `hidden`."""

    def __init__(
        self, cell: type[Cell], width: int, hears: int = 0, agents: int | None = None
    ) -> None:
        if hears:
            hearing = Hearing(hears, cell.gates * width, agents)
            super().__init__(hearing, cell(width, agents, hears=True))
        else:
            super().__init__(cell(width, agents))


class Copy(Part):
    """Use one key as another: by default, the hidden state as the message."""

    def __init__(self, reads: Key = keys.HIDDEN, writes: Key = keys.MESSAGE) -> None:
        super().__init__([reads], [writes])

    def compute(self, x: Tensor) -> Tensor:
        return x


class Reflection(Part):
    """Between rounds, fold the inbox into what the agent speaks from: x ← tanh(W [x, inbox])."""

    def __init__(
        self, width: int, inbox: int, agents: int | None = None, key: Key = keys.HIDDEN
    ) -> None:
        super().__init__([key, keys.INBOX], [key])
        self.layer = AgentLinear(width + inbox, width, agents)
        self.per_agent = agents is None

    def compute(self, x: Tensor, inbox: Tensor) -> Tensor:
        return tanh(self.layer(torch.cat([x, inbox], -1)))
