"""Plain layers under the parts. `agents=N` gives each agent weights of its own."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from commrl.core import compact
from commrl.core.devices import on_host, require_room

# Up to this size, a dense product beats looking rows up.
DENSE_UP_TO = 64


def tanh(x: Tensor) -> Tensor:
    """`torch.tanh`, computed as 2σ(2x) - 1 because the sigmoid's CPU kernel is faster.

    On one AVX-512 core with torch 2.13 and 32 to 128 teams, the forward pass takes a half to a
    fifth of the time, which saves 12-23% of a GRU's step in acting. With the backward pass
    included, a GRU's step takes about the same time either way.
    """
    half = (x + x).sigmoid_()
    return (half + half).sub_(1)


def uniform(bound: float, *shape: int) -> nn.Parameter:
    # 20 bytes each: the weight, its gradient, the optimiser's two moments and a target's copy.
    require_room("a layer's weights", math.prod(shape), 20, torch.device("cpu"))
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class AgentLinear(nn.Module):
    """A linear layer, `[*B, N, inputs]` -> `[*B, N, outputs]`, shared or separate for each agent.

    Args:
        inputs: The input's width.
        outputs: The output's width.
        agents: With None, `weight` is `[inputs, outputs]`; with `N`, it is `[N, inputs, outputs]`.
        gain: Parameters start uniform in ±gain / √inputs.
        bias: Whether to add a bias.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        agents: int | None = None,
        *,
        gain: float = 1.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.inputs, self.agents = inputs, agents
        each = () if agents is None else (agents,)
        bound = gain * inputs**-0.5
        self.weight = uniform(bound, *each, inputs, outputs)
        self.bias = uniform(bound, *each, outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.agents is not None:
            return self._biased(torch.einsum("...ni,nio->...no", x, self.weight))
        if x.stride(-2) == 0:
            # All agents hold the same row, as with a broadcast inbox: one product serves them.
            one = functional.linear(x[..., :1, :].contiguous(), self.weight.T, self.bias)
            return one.expand(*x.shape[:-1], -1)
        return functional.linear(x, self.weight.T, self.bias)

    def _biased(self, y: Tensor) -> Tensor:
        bias = self.bias
        return y if bias is None else y + bias


class ObservationLinear(AgentLinear):
    """An `AgentLinear` for observations, which may be dense, `[*B, N, inputs]`, or compact.

    A compact observation lists only its non-zero entries. Both forms give the same result.
    """

    def forward(self, x: compact.Observation) -> Tensor:
        if isinstance(x, Tensor) or self.inputs <= DENSE_UP_TO:
            return super().forward(compact.dense(x, self.inputs))
        index, value = x[compact.INDEX], x[compact.VALUE]
        if self.agents is not None:
            agent = torch.arange(self.agents, dtype=index.dtype, device=index.device)
            index = index + self.inputs * agent[:, None]
        table, entries = self.weight.flatten(0, -2), (index.flatten(0, -2), value.flatten(0, -2))
        learns = on_host(index.device) and torch.is_grad_enabled() and table.requires_grad
        rows = (_LookUp.apply if learns else _look_up)(table, *entries)
        if self.agents is None and self.bias is not None:  # in place, as it may be very large
            return rows.add_(self.bias).unflatten(0, index.shape[:-1])
        return self._biased(rows.unflatten(0, index.shape[:-1]))


def _look_up(table: Tensor, index: Tensor, value: Tensor, offsets: Tensor | None = None) -> Tensor:
    # A CPU's fastest kernel is only for tables without a gradient.
    return functional.embedding_bag(
        index,
        table.detach() if on_host(index.device) else table,
        offsets,
        per_sample_weights=value,
        mode="sum",
    )


class _LookUp(torch.autograd.Function):
    """A sparse product whose backward pass is also a look-up, which beats `embedding_bag`'s."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor, value: Tensor) -> Tensor:
        ctx.given = len(table), index, value
        return _look_up(table, index, value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        size, index, value = ctx.given
        used = value.flatten().nonzero().squeeze(1)
        entries, order = index.take(used).sort(stable=True)
        starts, used = torch.searchsorted(entries, torch.arange(size)), used[order]
        return (
            _look_up(grad.contiguous(), used // index.shape[1], value.take(used), starts),
            None,
            None,
        )


class ImageFeatures(nn.Module):
    """Two convolutions with ReLUs on the pixels `[H, W, C]` that start an observation.

    Maps `[*B, N, obs_size]` to `[*B, N, outputs]`. The values after the pixels pass through.
    Each layer's kernel is stored as a matrix `[C × k × k, channels]`, so that it is optimised,
    resized and exported like any other `AgentLinear`.
    """

    LAYERS = ((4, 2, 16), (3, 2, 16))  # kernel, stride and channels

    def __init__(self, image: tuple[int, int, int], obs_size: int, agents: int | None) -> None:
        super().__init__()
        self.image, self.layers = image, nn.ModuleList()
        height, width, channels = image
        for kernel, stride, outputs in self.LAYERS:
            self.layers.append(AgentLinear(channels * kernel**2, outputs, agents, gain=2))
            height, width = ((side - kernel) // stride + 1 for side in (height, width))
            channels = outputs
        self.outputs = height * width * channels + obs_size - math.prod(image)

    def forward(self, observation: Tensor) -> Tensor:
        pixels = math.prod(self.image)
        layers: list[Any] = list(self.layers)
        groups = layers[0].agents or 1  # with separate weights, each agent's channels are a group
        x = observation[..., :pixels].reshape(-1, groups, *self.image)
        x = x.movedim(1, 3).flatten(3).movedim(3, 1)  # [images, groups × C, H, W], channels last
        for layer, (kernel, stride, outputs) in zip(layers, self.LAYERS, strict=True):
            weight = layer.weight.mT.reshape(groups * outputs, -1, kernel, kernel)
            x = functional.conv2d(x, weight, layer.bias.flatten(), stride, groups=groups).relu()
        features = x.unflatten(1, (groups, -1)).movedim(2, 4).reshape(*observation.shape[:-1], -1)
        return torch.cat([features, observation[..., pixels:]], -1)


def mlp(first: AgentLinear, *widths: int) -> nn.Sequential:
    """An MLP: the layer `first`, then a ReLU and an `AgentLinear` for each of `widths`.

    The last layer has no activation. Agents share the added layers if they share `first`.
    """
    layers: list[nn.Module] = [first]
    inputs = first.weight.shape[-1]
    for width in widths:
        layers += [nn.ReLU(), AgentLinear(inputs, width, first.agents)]
        inputs = width
    return nn.Sequential(*layers)
