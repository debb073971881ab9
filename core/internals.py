"""All of torch's private API that commrl uses, so that a new release has one file to check."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

add_each = torch._foreach_add_


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has hooks, or global forward hooks are registered."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
    )


def hooks_of(module: nn.Module, before: bool) -> list[Any]:
    """The module's forward pre-hooks if `before`, and otherwise its forward hooks."""
    return list((module._forward_pre_hooks if before else module._forward_hooks).values())


def written_by(operation: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that an operation changes in place."""
    declared = operation._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    changed = [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]
    return [value for value in tree_leaves(changed) if isinstance(value, Tensor)]


def require_compiler() -> None:
    """Raise if there is no C++ compiler. Compiling would find that out only after tracing."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    get_cpp_compiler()


def write_package(program: Any, path: Path, options: dict[str, Any]) -> None:
    """Compile an exported program with AOTInductor, into the file `path`."""
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(path), inductor_configs=options
    )


def open_package(path: Path, device: torch.device) -> Any:
    """Load a compiled package.

    torch's public loader would first spend 2 s on trial compilations to identify the processor.
    """
    # A multi-threaded runner waits on an event at each call, which a CUDA graph cannot capture.
    single_threaded = device.type == "cuda"
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", single_threaded, 1, -1)
