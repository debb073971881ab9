"""From observations to memory."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from commrl.components.layers import AgentLinear, ImageFeatures, ObservationLinear, tanh, uniform
from commrl.components.part import Chain, Part
from commrl.components.standardiser import LIMIT, Standardiser
from commrl.core import compact, keys
from commrl.core.compact import Observation
from commrl.core.keys import Key

# What the observation adds to a cell's gates. As a key of its own, it is computed for all time
# steps at once, outside the recurrent loop.
INPUT_PROJECTION = (keys.AGENTS, "input_projection")
INBOX_PROJECTION = (keys.AGENTS, "inbox_projection")  # what the inbox adds to the gates


class ObservationEncoder(Part):
    """One layer on the observation, after two convolutions if that starts with an image.

    Reads `OBSERVATION`, dense `[*B, N, obs_size]` or compact. Writes `[*B, N, width]`.

    Args:
        obs_size: The number of values in an observation.
        width: The output's width.
        agents: `N` gives each agent its own weights; with None they share them.
        gain: Scales the layer's first weights.
        identities: `N` adds a learned vector for each agent, as a one-hot id in the input would.
        relu: Whether a ReLU follows the layer.
        writes: The output's key.
        image: The `(H, W, C)` of the pixels that start the observation, if any do.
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
        self.convolutions = ImageFeatures(image, obs_size, agents) if image else None
        obs_size = self.convolutions.outputs if self.convolutions else obs_size
        self.layer = ObservationLinear(obs_size, width, agents, gain=gain)
        self.relu, self.per_agent = relu, agents is None and not identities
        self.identity = uniform(gain * obs_size**-0.5, identities, width) if identities else None

    def compute(self, observation: Observation) -> Tensor:
        y = self._project(observation)
        if self.identity is not None:
            y = y + self.identity
        return y.relu() if self.relu else y

    def _project(self, observation: Observation) -> Tensor:
        return self.layer(
            observation if self.convolutions is None else self.convolutions(observation)
        )


class StandardisingEncoder(ObservationEncoder):
    """An `ObservationEncoder` that first standardises each value by its statistics in training.

    So the observation's units do not matter. An image's pixels are left as they are. It takes the
    same arguments.
    """

    def __init__(self, obs_size: int, *arguments: Any, **options: Any) -> None:
        super().__init__(obs_size, *arguments, **options)
        self.size = obs_size
        self.pixels = math.prod(self.convolutions.image) if self.convolutions else 0
        self.standardiser = Standardiser(obs_size - self.pixels)

    def adapt(self, observation: Observation) -> None:
        self.standardiser.adapt(compact.dense(observation, self.size)[..., self.pixels :])

    def _project(self, observation: Observation) -> Tensor:
        if not isinstance(observation, Tensor):
            return self._project_compact(observation)
        if not self.pixels:
            return self.layer(self.standardiser(observation))
        pixels, rest = observation[..., : self.pixels], observation[..., self.pixels :]
        return super()._project(torch.cat([pixels, self.standardiser(rest)], -1))

    def _project_compact(self, observation: Any) -> Tensor:
        """Centring would fill in the zeros, so the means are taken off after the layer."""
        mean, scale = self.standardiser.mean, self.standardiser.scale
        value = observation[compact.VALUE] * scale[observation[compact.INDEX]]
        scaled = observation.copy().set(compact.VALUE, value.clamp(-LIMIT, LIMIT))
        return self.layer(scaled) - (mean * scale) @ self.layer.weight


class Projection(Part):
    """A linear map from the key `reads`, `[*B, N, inputs]`, to `writes`, `[*B, N, outputs]`.

    `agents=N` gives each agent its own weights; with None they share them.
    """

    def __init__(
        self, reads: Key, writes: Key, inputs: int, outputs: int, agents: int | None = None
    ) -> None:
        super().__init__([reads], [writes])
        self.layer, self.per_agent = AgentLinear(inputs, outputs, agents), agents is None

    def compute(self, x: Tensor) -> Tensor:
        return self.layer(x)


class InboxProjection(Part):
    """Project `INBOX`, `[*B, N, inbox]`, to a term of a cell's gates, `[*B, N, outputs]`.

    Placed before the receiver it reads the last step's inbox, and after it this step's.
    """

    def __init__(self, inbox: int, outputs: int, agents: int | None = None) -> None:
        super().__init__([keys.INBOX], [INBOX_PROJECTION], {keys.INBOX: inbox})
        self.layer = AgentLinear(inbox, outputs, agents, bias=False)
        self.per_agent = agents is None

    def compute(self, inbox: Tensor) -> Tensor:
        return self.layer(inbox)


class Cell(Part):
    """The base of the recurrent cells. Their input has been projected by an earlier part.

    Args:
        width: The width of the state.
        agents: `N` gives each agent its own weights; with None they share them.
        hears: Also read `INBOX_PROJECTION`, and add it to the projected input.
    """

    gates: ClassVar[int]
    state: ClassVar[tuple[Key, ...]]

    def __init__(self, width: int, agents: int | None = None, hears: bool = False) -> None:
        reads = [INPUT_PROJECTION, *self.state, *([INBOX_PROJECTION] if hears else [])]
        super().__init__(reads, self.state, dict.fromkeys(self.state, width))
        self.width, self.per_agent = width, agents is None
        self.recur = AgentLinear(width, self.gates * width, agents, bias=False)


class GRUCell(Cell):
    """`torch.nn.GRUCell` with an agent axis, and without the bias `b_hn` behind the reset gate.

    Reads `INPUT_PROJECTION`, `[*B, N, 3 × width]`, which includes the biases, and if it `hears`
    adds `INBOX_PROJECTION` to that. Carries and writes `HIDDEN`, `[*B, N, width]`.
    """

    gates, state = 3, (keys.HIDDEN,)

    def compute(self, projected: Tensor, hidden: Tensor, *from_inbox: Tensor) -> Tensor:
        sizes = [2 * self.width, self.width]
        input_rz, input_n = sum(from_inbox, projected).split_with_sizes(sizes, -1)
        hidden_rz, hidden_n = self.recur(hidden).split_with_sizes(sizes, -1)
        reset, update = (input_rz + hidden_rz).sigmoid_().chunk(2, -1)
        return torch.lerp(tanh(input_n.addcmul(reset, hidden_n)), hidden, update)


class LSTMCell(Cell):
    """`torch.nn.LSTMCell` with an agent axis.

    Reads `INPUT_PROJECTION`, `[*B, N, 4 × width]`, which includes the biases, and if it `hears`
    adds `INBOX_PROJECTION` to that. Carries and writes `HIDDEN` and `CELL`, `[*B, N, width]`.
    """

    gates, state = 4, (keys.HIDDEN, keys.CELL)

    def compute(
        self, projected: Tensor, hidden: Tensor, cell: Tensor, *from_inbox: Tensor
    ) -> tuple[Tensor, Tensor]:
        gates = sum(from_inbox, projected + self.recur(hidden))
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
        cell = (forget_gate.sigmoid() * cell).addcmul_(input_gate.sigmoid(), tanh(candidate))
        return output_gate.sigmoid() * tanh(cell), cell


class Memory(Chain):
    """An agent's recurrent memory: a cell on the projected observation, and perhaps the inbox.

    Reads `INPUT_PROJECTION`, which `build.encoder` writes. Writes `HIDDEN`, `[*B, N, width]`.

    Args:
        cell: `GRUCell` or `LSTMCell`.
        width: The width of the state.
        hears: If above 0, it also reads an `INBOX` of this width. That is the last step's inbox
            if the memory runs before the receiver, and this step's if after.
        agents: `N` gives each agent its own weights; with None they share them.
    """

    def __init__(
        self, cell: type[Cell], width: int, hears: int = 0, agents: int | None = None
    ) -> None:
        if hears:
            projection = InboxProjection(hears, cell.gates * width, agents)
            super().__init__(projection, cell(width, agents, hears=True))
        else:
            super().__init__(cell(width, agents))


class Copy(Part):
    """Write the key `reads` as `writes`, gradient included: by default `HIDDEN` as `MESSAGE`."""

    def __init__(self, reads: Key = keys.HIDDEN, writes: Key = keys.MESSAGE) -> None:
        super().__init__([reads], [writes])

    def compute(self, x: Tensor) -> Tensor:
        return x


class Reflection(Part):
    """Between rounds, fold the inbox into what the agent speaks from: `x ← tanh(W [x, inbox])`.

    Reads `key`, `[*B, N, width]`, and `INBOX`, `[*B, N, inbox]`. Writes `key`. `agents=N` gives
    each agent its own weights; with None they share them.
    """

    def __init__(
        self, width: int, inbox: int, agents: int | None = None, key: Key = keys.HIDDEN
    ) -> None:
        super().__init__([key, keys.INBOX], [key])
        self.layer = AgentLinear(width + inbox, width, agents)
        self.per_agent = agents is None

    def compute(self, x: Tensor, inbox: Tensor) -> Tensor:
        return tanh(self.layer(torch.cat([x, inbox], -1)))
