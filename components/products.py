"""The matrix product under every shared layer.

torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which
torch also ships, is then about twice as fast on large products.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
# Below this many multiplications, oneDNN's cost per call outweighs its gain.
_LARGE = 6_000_000


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [..., inputs] @ weight [inputs, outputs] + bias."""
    large = x.numel() * weight.shape[1] >= _LARGE
    if large and _ONEDNN and x.is_cpu and x.dtype == torch.float32:
        return _OneDNNAffine.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])
    return functional.linear(x, weight.T, bias)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


class _OneDNNAffine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            _product(grad, weight.T) if for_x else None,
            _product(x.T, grad) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
