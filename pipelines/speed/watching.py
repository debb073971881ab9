"""What a stretch of code does that a compiled step or a CUDA graph could not repeat."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from commrl.core.internals import TorchDispatchMode, has_hooks, tree_leaves, written_by

_TO_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training"}


class Watch(TorchDispatchMode):
    """Notes the operations run under `watching`, and what they do to tensors made before."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Any] = []  # each with its arguments that are not tensors
        self.reads: list[str] = []  # operations that show a value to Python, or shape by it
        self.outside: list[Tensor] = []  # every use of a tensor that no watched operation made
        self.before: list[tuple[Tensor, Tensor]] = []  # those changed, with what they held
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tree_leaves((args, kwargs))
        tensors = [x for x in given if isinstance(x, Tensor)]
        self.operations.append((func, *(x for x in given if not isinstance(x, Tensor))))
        self.outside += [x for x in tensors if memory_of(x) not in self._made]
        if _reads(func, args):
            self.reads.append(func.overloadpacket.__name__)
        changed = written_by(func, args, kwargs)
        self.before += [(x, x.clone()) for x in changed if memory_of(x) not in self._made]
        result = func(*args, **kwargs)
        made = {memory_of(x) for x in tree_leaves(result) if isinstance(x, Tensor)}
        self._made |= made - set(map(memory_of, tensors))
        return result

    @torch.inference_mode()
    def undo(self) -> None:
        for tensor, held in reversed(self.before):
            tensor.copy_(held)


class _Conversions(TorchFunctionMode):
    """Catches `tolist` and `numpy`, which read a tensor without dispatching an operation."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TO_PYTHON:
            self._watch.reads.append(func.__name__)
        return func(*args, **(kwargs or {}))


@contextmanager
def watching() -> Iterator[Watch]:
    with Watch() as watch, _Conversions(watch):
        yield watch


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _reads(func: Any, args: Any) -> bool:
    if func.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
        func.tags
    )


def attributes(thing: Any) -> list[Any]:
    """What tracing takes as constant: the Python values in `thing`, and its tensors' ids."""
    facts: list[Any] = []
    for module in thing.modules() if isinstance(thing, nn.Module) else [thing]:
        if isinstance(module, nn.Module):
            facts += [has_hooks(module), *map(id, module.parameters(False))]
            facts += map(id, module.buffers(False))
        facts += (_fact(x) for name, x in vars(module).items() if name not in _OF_EVERY_MODULE)
    return facts


def _fact(value: Any) -> Any:
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, list | Mapping):
        return len(value)
    return id(value) if isinstance(value, Tensor) else None
