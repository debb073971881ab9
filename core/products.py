"""Faster matrix products on a CPU, for any module that calls `linear`.

torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which
torch also ships, is then twice as fast. But it costs 10 µs more a call and builds a kernel for each
shape, so it gets only large products, with their rows rounded to one of a few counts.
"""

import functools
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# From this many multiplications, oneDNN saves more time than its call costs.
LARGE = 1_500_000
# From this many, it also saves more than a backward pass written in Python costs.
_VERY_LARGE = 8 * LARGE

# A wide network has more shapes than the 1,024 kernels that oneDNN would keep.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
_MATMUL: Any = getattr(torch.backends.mkldnn, "matmul")  # noqa: B009


def widest(module: nn.Module) -> int:
    """The size of the module's largest weight, which is its largest product's cost for one row."""
    return max((weights.numel() for weights in module.parameters()), default=0)


def for_size(size: int, device: torch.device) -> AbstractContextManager[Any]:
    """A context that sends very large `linear` calls to oneDNN, where that is faster.

    `size` is about the number of multiplications in the largest product that will run inside.
    """
    pays = size >= _VERY_LARGE and device.type == "cpu" and _has_onednn()
    return _LargeProducts() if pays else nullcontext()


class _LargeProducts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and len(args) == 3:
            x, weight, bias = args
            if x.numel() * len(weight) >= _VERY_LARGE and x.ndim > 1 and x.dtype == torch.float32:
                return _SplitProduct.apply(x.flatten(0, -2), weight.T, bias).unflatten(
                    0, x.shape[:-1]
                )
        return func(*args, **(kwargs or {}))


def rounding_step(count: int) -> int:
    """The multiple to round `count` to, so that at most eight sizes occur for each doubling."""
    return 1 << max(2, count.bit_length() - 4)


def has_bfloat16() -> bool:
    """Whether the processor has bfloat16 instructions, and `ONEDNN_MAX_CPU_ISA` allows them."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    allowed = any(word in limit for word in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    return allowed and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


class OneDNN:
    """A context in which float32 products go to oneDNN, if `wanted` and if it is faster.

    torch picks oneDNN when bfloat16 is allowed for float32 products. oneDNN lowers the precision
    only on processors with AMX, so those stay on MKL, and results are always float32.
    """

    def __init__(self, wanted: bool = True) -> None:
        self._wanted = wanted and _has_onednn()

    def __enter__(self) -> None:
        if self._wanted:
            self._before = _set_precision("bf16")

    def __exit__(self, *error: Any) -> None:
        if self._wanted:
            _set_precision(self._before)


def _set_precision(precision: str) -> str:
    before, _MATMUL.fp32_precision = _MATMUL.fp32_precision, precision
    return before


@functools.cache
def _has_onednn() -> bool:
    if not has_bfloat16() or torch.cpu.get_capabilities().get("amx_bf16"):
        return False
    # Check that no precision is lost. The probe is large because small products never lose any.
    probe, before = torch.full((4096, 64), 1 + 2**-12), _set_precision("bf16")
    keeps_float32 = torch.equal(probe @ torch.eye(64), probe)
    _set_precision(before)
    return keeps_float32


def _split_product(x: Tensor, weight: Tensor) -> Tensor:
    result, most = x.new_empty(len(x), weight.shape[1]), _rounded_rows(x)
    with OneDNN():
        torch.mm(x[:most], weight, out=result[:most])
    torch.mm(x[most:], weight, out=result[most:])
    return result


def _rounded_rows(x: Tensor) -> int:
    return len(x) - len(x) % rounding_step(len(x))


class _SplitProduct(torch.autograd.Function):
    """A linear layer that sends a rounded number of rows to oneDNN, and the remainder to MKL."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        product = _split_product(x, weight)
        return product if bias is None else product.add_(bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad, most, of_weight = grad.contiguous(), _rounded_rows(x), None
        if for_weight:
            with OneDNN():
                of_weight = x[:most].T @ grad[:most]
            of_weight.addmm_(x[most:].T, grad[most:])
        return (
            _split_product(grad, weight.T) if for_x else None,
            of_weight,
            grad.sum(0) if for_bias else None,
        )
