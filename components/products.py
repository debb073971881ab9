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
# Below this many multiplications in a block, oneDNN's cost per call outweighs its gain.
_LARGE = 12_000_000
# oneDNN compiles a kernel for each shape, and batches ever change in size. So it gets whole blocks.
_BLOCK = 1024


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [..., inputs] @ weight [inputs, outputs] + bias."""
    large = _BLOCK * weight.numel() >= _LARGE and x.numel() >= _BLOCK * len(weight)
    if large and _ONEDNN and x.is_cpu and x.dtype == torch.float32:
        return _OneDNNAffine.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])
    return functional.linear(x, weight.T, bias)


def _product(left: Tensor, right: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    if rows < _BLOCK:
        return functional.linear(left, right.T, bias)
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def _by_blocks(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = x.new_empty(len(x), weight.shape[1])
    for block, out in zip(x.split(_BLOCK), result.split(_BLOCK), strict=True):
        out.copy_(_product(block, weight, bias, len(block)))
    return result


class _OneDNNAffine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _by_blocks(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.contiguous()
        blocks = zip(x.split(_BLOCK), grad.split(_BLOCK), strict=True)
        return (
            _by_blocks(grad, weight.T) if for_x else None,
            sum(_product(a.T, b, None, len(a)) for a, b in blocks) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
