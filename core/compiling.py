"""Tensor functions compiled ahead of time, and kept on disk for later runs.

`torch.compile` would trace again in every process, for about 5 s, and cost 60 µs more a call.
"""

import ast
import functools
import hashlib
import inspect
import os
import platform
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor

from commrl.core import internals
from commrl.core.devices import same_draws
from commrl.core.errors import say_once

Function = Callable[..., Sequence[Tensor]]
Axes = Sequence[str | None]
"""For each tensor, a name for its first axis if that axis's size varies, and otherwise None."""
_loaded: dict[Path, Function | None] = {}

_OPTIONS = {
    "cpp.threads": 1,  # a call is too brief to share among threads
    "compile_threads": 1,
    "assert_indirect_indexing": False,
    "fallback_random": True,  # draws come from torch's generator, which a checkpoint saves
}


def has_compiler() -> bool:
    """Whether a C++ compiler is on the path."""
    return any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "cl"]))


def compiled(
    name: str, identity: Any, make: Callable[[], Function], tensors: Sequence[Tensor], axes: Axes
) -> Function | None:
    """Compile the function that `make` returns, or load it from the cache on disk.

    Args:
        name: The start of the cached file's name.
        identity: A value whose `repr` changes whenever the function does. It is part of the
            cache key.
        make: Builds the function. It is called only if the cache lacks it.
        tensors: Example inputs. Later inputs must be contiguous, with the same types and shapes.
        axes: Which inputs may vary in their first size. Such a size must be at least 2.

    Returns:
        The compiled function, or None if this machine cannot compile it.
    """
    device = tensors[0].device
    shapes = [
        (x.dtype, x.shape if axis is None else x.shape[1:])
        for x, axis in zip(tensors, axes, strict=True)
    ]
    if device.type == "cuda":
        processor: Any = torch.cuda.get_device_capability(device), device.index
    else:
        processor = sorted(torch.cpu.get_capabilities().items())
    cache_key = (
        identity,
        shapes,
        axes,
        _OPTIONS,
        processor,
        platform.platform(),
        torch.__version__,
    )
    digest = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:24]
    path = user_cache_path("commrl") / f"{name}-{digest}.pt2"
    if path not in _loaded:
        _loaded[path] = _load(path, device, lambda: _build(path, make, tensors, axes))
    return _loaded[path]


class Compiled:
    """`function(*tensors, fixed=fixed)`, compiled at its first call if the machine can.

    The first `batched` tensors may vary in their first size. `modules` must hold all the code that
    the function runs, since a change in their source is what invalidates the cached build.
    """

    def __init__(
        self, function: Function, fixed: Any, batched: int, modules: Sequence[ModuleType]
    ) -> None:
        self._eager = functools.partial(function, fixed=fixed)
        self._batched, self._modules = batched, modules
        self._chosen: Function | None = None

    @property
    def active(self) -> bool | None:
        """Whether it runs compiled; None until its first call."""
        return None if self._chosen is None else self._chosen is not self._eager

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        if self._chosen is None:
            eager = self._eager
            identity = eager.keywords, list(map(_source, self._modules))
            axes = ["batch" if i < self._batched else None for i in range(len(tensors))]
            fast = compiled(eager.func.__name__, identity, lambda: eager, tensors, axes)
            self._chosen = fast or eager
        return self._chosen(*tensors)


def _load(path: Path, device: torch.device, build: Callable[[], None]) -> Function | None:
    def open_if_intact() -> Any:
        """A file that was cut short or damaged counts as absent."""
        try:
            with zipfile.ZipFile(path) as package:
                return None if package.testzip() else internals.open_package(path, device)
        except FileNotFoundError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError:
            return None

    try:
        if (loader := open_if_intact()) is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if (loader := open_if_intact()) is None:  # another process may have built it
                    build()
                    loader = internals.open_package(path, device)
    except Exception as error:  # compiling is a speed-up, never a requirement
        cause = str(error).strip().partition("\n")[0]
        say_once(f"Running uncompiled, which is slower: {cause}")
        return None
    return lambda *given: loader.boxed_run(list(given))


def _build(path: Path, make: Callable[[], Function], tensors: Sequence[Tensor], axes: Axes) -> None:
    internals.require_compiler()
    say_once(f"Compiling, once for these settings and this machine, into {path.parent}")
    sizes = {axis: torch.export.Dim(axis, min=2) for axis in axes if axis}
    varying = tuple({0: sizes[axis]} if axis else None for axis in axes)
    partial = path.with_suffix(".partial.pt2")
    quiet = warnings.catch_warnings(action="ignore")
    # A run must draw the same numbers whether or not it had to compile.
    with quiet, torch.inference_mode(False), same_draws(tensors[0].device):
        function = make()

        class Module(torch.nn.Module):
            def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
                return tuple(function(*tensors))

        copies = tuple(tensor.detach().clone() for tensor in tensors)
        program = torch.export.export(Module(), copies, dynamic_shapes=(varying,))
        internals.write_package(program, partial, dict(_OPTIONS))
    partial.replace(path)


@functools.cache
def _source(module: ModuleType) -> str:
    return ast.dump(ast.parse(inspect.getsource(module)))
