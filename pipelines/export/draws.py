"""Random draws as inputs, so that an exported agent is a pure function."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Draws(TorchFunctionMode):
    """Serve `torch.rand`, `randn` and their `_like` forms from `uniform`, `[*B, N, K]`."""

    def __init__(self, uniform: Tensor, used: int = 0) -> None:
        super().__init__()
        self.uniform, self.used = uniform, used

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in (torch.rand, torch.randn, torch.rand_like, torch.randn_like):
            return func(*args, **(kwargs or {}))
        shape = args if isinstance(args[0], int) else getattr(args[0], "shape", args[0])
        first = self._take(shape)
        if func in (torch.rand, torch.rand_like):
            return first.clone()
        # Box and Muller's transform.
        return (-2 * (1 - first).log()).sqrt() * (2 * math.pi * self._take(shape)).cos()

    def _take(self, shape: Any) -> Tensor:
        own = shape[self.uniform.ndim - 1 :]
        self.used += (count := math.prod(own))
        taken = self.uniform[..., self.used - count : self.used]
        return taken.reshape(*taken.shape[:-1], *own).expand(shape)
