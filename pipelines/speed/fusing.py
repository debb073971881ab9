"""A module as two compiled functions: its forward pass, and its gradients.

The backward pass is given the forward pass's matrix products, or their sums, and computes the rest
again. That is cheaper than storing it all, and leaves few trips through memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from commrl.core.compiling import Axes, Function, compiled
from commrl.core.devices import same_draws
from commrl.core.errors import say_once
from commrl.core.internals import tree_leaves

WIDE = 32  # narrower layers, such as heads, gain nothing from bfloat16
# The varying sizes while tracing. They are primes, so as not to be taken for a width.
_TRACED = {"steps": 211, "rows": 419}


class _Products(TorchFunctionMode):
    """Makes wide layers multiply in `dtype`, and passes the `needed` results through `keep`.

    Products, and sums that hold them, are numbered as they are made. One is needed unless it is
    only added to others. A first pass, with no `keep`, finds that out.
    """

    def __init__(
        self, dtype: torch.dtype, needed: set[int], keep: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        self._dtype, self._needed, self._keep = dtype, needed, keep
        self._numbered: dict[int, tuple[int, Tensor]] = {}  # by id; kept so that no id is reused
        self._count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        given = (self._numbered.get(id(x)) for x in tree_leaves((args, kwargs)))
        numbers = [found[0] for found in given if found]
        if self._keep is None and name not in ("add", "expand", "__get__"):
            self._needed.update(numbers)
        if func is functional.linear:
            return self._linear(*args, **kwargs)
        result = func(*args, **kwargs)
        if name == "expand" and numbers:
            self._numbered[id(result)] = numbers[0], result
        elif name == "einsum" or (name == "add" and numbers):
            wide = result.ndim and result.shape[-1] >= WIDE
            return self._noted(result, self._dtype if wide else result.dtype)
        return result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(weight) == 1:  # as an element-wise sum, this layer fuses with its neighbours
            product = (input * weight[0]).sum(-1, keepdim=True)
            return product if bias is None else product + bias
        dtype = self._dtype if min(weight.shape) >= WIDE else input.dtype
        product = functional.linear(input.to(dtype).contiguous(), weight.to(dtype))
        return self._noted(product.to(input.dtype), dtype, bias)

    def _noted(self, value: Tensor, stored: torch.dtype, bias: Tensor | None = None) -> Tensor:
        self._count += 1
        if self._keep and self._count in self._needed:
            value = self._keep(value.to(stored)).to(value.dtype)
        value = value if bias is None else value + bias
        self._numbered[id(value)] = self._count, value
        return value


class Fused:
    """`module(*inputs)` returns tensors. `axes` are those of its inputs: steps, rows or None.

    Its weights and buffers are read at each call, and every other attribute once.
    """

    def __init__(self, module: nn.Module, axes: Axes, dtype: torch.dtype = torch.float32) -> None:
        self._module, self._dtype = module, dtype
        named = dict(module.named_parameters()) | dict(module.named_buffers())
        self._names, self.weights = list(named), list(named.values())
        self._inputs, self._axes = len(axes), [*axes, *[None] * len(named)]
        self._kernels: dict[Any, Function] = {}
        self._needed: set[int] = set()

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The module's outputs, followed by the products that `backward` takes as `known`."""
        tensors = (*inputs, *self.weights)
        if None not in self._kernels:
            with (
                torch.no_grad(),
                same_draws(tensors[0].device),
                _Products(self._dtype, self._needed),
            ):
                self._call(tensors)
            self._kernels[None] = _kernel(
                "forward", self._forward, *self._examples(inputs), tensors
            )
        return self._kernels[None](*tensors)

    def backward(
        self,
        inputs: Sequence[Tensor],
        known: Sequence[Tensor],
        grads: Sequence[Tensor],
        wanted: tuple[int, ...],
    ) -> Sequence[Tensor]:
        """From the outputs' `grads` to those of the `wanted` among the inputs and weights."""
        tensors = (*inputs, *self.weights, *known, *grads)
        if wanted not in self._kernels:
            self._kernels[wanted] = _kernel(
                "backward", *self._backward(inputs, len(grads), wanted), tensors
            )
        return self._kernels[wanted](*tensors)

    def _call(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        weights = dict(zip(self._names, tensors[self._inputs :], strict=True))
        return torch.func.functional_call(self._module, weights, tuple(tensors[: self._inputs]))

    def _forward(self, *tensors: Tensor) -> Sequence[Tensor]:
        known: list[Tensor] = []

        def keep(x: Tensor) -> Tensor:
            known.append(x)
            return x.clone()  # which the module may then write into

        with torch.no_grad(), _Products(self._dtype, self._needed, keep):
            outputs = self._call(tensors)
        return [x.contiguous() for x in (*outputs, *known)]

    def _backward(
        self, inputs: Sequence[Tensor], outputs: int, wanted: tuple[int, ...]
    ) -> tuple[Function, list[Tensor], Axes]:
        def backward(*tensors: Tensor) -> Sequence[Tensor]:
            given = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(tensors[:count])]
            known = iter(tensors[count:-outputs])
            with torch.enable_grad():
                with _Products(
                    self._dtype, self._needed, lambda x: _UseSaved.apply(x, next(known))
                ):
                    results = self._call(given)
                pairs = zip(results, tensors[-outputs:], strict=True)
                roots, grads = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
                found = torch.autograd.grad(
                    roots, [given[i] for i in wanted], grads, materialize_grads=True
                )
            return [grad.contiguous() for grad in found]

        examples, axes = self._examples(inputs)
        count, results = len(examples), self._forward(*examples)
        later = [x.clone() for x in (*results[outputs:], *results[:outputs])]
        names = {size: name for name, size in _TRACED.items()}
        return backward, examples + later, axes + [names.get(len(x)) for x in later]

    def _examples(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[str | None]]:
        with torch.inference_mode(False):
            examples = [
                x.new_zeros((_TRACED[axis], *x.shape[1:]) if axis else x.shape)
                for x, axis in zip([*inputs, *self.weights], self._axes, strict=True)
            ]
        return examples, self._axes


def _kernel(
    name: str, function: Function, examples: list[Tensor], axes: Axes, real: Sequence[Tensor]
) -> Function:
    """Compile `function`. Its cache key is its traced operations, so it is never stale."""

    def traced(mode: Any) -> Any:
        return make_fx(lambda tensors: function(*tensors), tracing_mode=mode)(examples)

    def for_any_size() -> Function:
        graph = traced("symbolic")
        return lambda *tensors: graph(list(tensors))

    with torch.inference_mode(False), same_draws(real[0].device):
        graph = traced("real")
    identity = graph.code, [constant.tolist() for constant in graph.buffers()]
    fast = compiled(name, identity, for_any_size, examples, axes)
    if fast and not _agree(fast, function, real):
        say_once("Running uncompiled, which is slower: the compiler's result was wrong")
        return function
    return fast or function


def _agree(fast: Function, plain: Function, tensors: Sequence[Tensor]) -> bool:
    """Compare loosely: rounding may flip an argmax, and a miscompilation is rarely subtle."""
    results = []
    for function in (fast, plain):
        with same_draws(tensors[0].device):
            results.append([x.float() for x in function(*tensors)])
    for ours, right in zip(*results, strict=True):
        if not ours.isfinite().equal(right.isfinite()):
            return False
        sizeable = right.abs() < 1e8  # leaves out the scores of illegal actions
        if sizeable.any():
            far = (ours - right).abs() > 0.05 * right[sizeable].abs().max() + 1e-6
            if (sizeable & far).sum() > 1 + sizeable.sum() / 10:
                return False
    return True


class _UseSaved(torch.autograd.Function):
    """The value of `known` with the gradient of `computed`, which the compiler then leaves out."""

    @staticmethod
    def forward(ctx: Any, computed: Tensor, known: Tensor) -> Tensor:
        return known.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
