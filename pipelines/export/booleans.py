"""Selections between booleans, in a form that onnxruntime can run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SelectAsLogic(TorchFunctionMode):
    """Run `where` and `masked_fill` on booleans as logic. onnxruntime has no `Where` for them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(args) == 3 and func in (torch.where, Tensor.where, Tensor.masked_fill):
            order = {torch.where: (0, 1, 2), Tensor.where: (1, 0, 2)}.get(func, (1, 2, 0))
            chosen, first, second = (args[index] for index in order)
            if torch.result_type(first, second) == torch.bool:
                return (chosen & first) | (~chosen & second)
        return func(*args, **(kwargs or {}))
