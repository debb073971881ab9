"""A part's random numbers, stored as it acts and given back to it in learning."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from commrl.components.part import as_tuple
from commrl.core.internals import TorchDispatchMode

_SAMPLERS = {
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "random"),
    *("uniform", "normal", "log_normal", "cauchy", "exponential", "geometric", "poisson"),
    *("bernoulli", "binomial", "multinomial", "_standard_gamma", "_sample_dirichlet"),
}


class Draws(TorchDispatchMode):
    """Record each random draw. While `stored`, `[steps, K]`, lasts, its values replace them."""

    def __init__(self, stored: Tensor | None = None) -> None:
        super().__init__()
        self.drawn: list[Tensor] = []
        self._stored = stored

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_")
        if name == "native_dropout" and args[2]:
            with self:
                kept = torch.empty_like(args[0]).bernoulli_(1 - args[1])
            return args[0] * kept / max(1 - args[1], 1e-12), kept.bool()
        if name not in _SAMPLERS and torch.Tag.nondeterministic_seeded in func.tags:
            with self:  # in inference mode, dropout is not yet split into a draw and a product
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if name in _SAMPLERS:
            stored = self._stored
            if (
                stored is not None
                and (size := result.numel() // stored.shape[0]) <= stored.shape[1]
            ):
                result.copy_(stored[:, :size].reshape(result.shape))
                self._stored = stored[:, size:]
            self.drawn.append(result.to(torch.float32, copy=True))
        return result


def recorded(function: Callable[..., Any], alive: Tensor, *inputs: Any) -> tuple[Any, ...]:
    """Call `function`, and return its outputs followed by its random draws, `[*B, K]`."""
    with Draws() as draws:
        outputs = as_tuple(function(*inputs))
    batch = alive.shape[:-2]
    each = [drawn.reshape(*batch, -1) for drawn in draws.drawn]
    return *outputs, torch.cat(each, -1) if each else torch.zeros(*batch, 0, device=alive.device)


def repeated(function: Callable[..., Any], stored: Tensor, *inputs: Any) -> Any:
    """Call `function` with the draws that `recorded` returned."""
    with Draws(stored.flatten(0, -2)):
        return function(*inputs)


def sizes_drawn(function: Callable[..., Any], inputs: Sequence[Any], steps: int) -> list[float]:
    """How many values each draw holds for one step; NaN if steps are not its first axis."""
    with Draws() as draws:
        function(*(x[[0] * steps] for x in inputs))
    return [x.numel() / steps if x.ndim and len(x) % steps == 0 else torch.nan for x in draws.drawn]
