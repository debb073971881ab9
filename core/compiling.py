"""Tensor functions compiled ahead of time, and kept on disk for later runs.

`torch.compile` would trace again in every process, for about 5 s, and cost 60 µs more a call.
"""

import ast
import functools
import hashlib
import inspect
import logging
import platform
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor

logger = logging.getLogger(__name__)
Function = Callable[..., Sequence[Tensor]]
_loaded: dict[Path, Function | None] = {}


class Compiled:
    """`function(*tensors, fixed=fixed)`, compiled at its first call if the machine can.

    The first `batched` tensors may change in their first size, which is at least 2. All must be
    contiguous. `modules` holds all the code that it runs: a change there compiles it anew.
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
            if (path := self._path(tensors)) not in _loaded:
                _loaded[path] = self._load(path, tensors)
            self._chosen = _loaded[path] or self._eager
        return self._chosen(*tensors)

    def _path(self, tensors: Sequence[Tensor]) -> Path:
        function, device = self._eager.func, tensors[0].device
        shapes = [(x.dtype, x.shape[i < self._batched :]) for i, x in enumerate(tensors)]
        if device.type == "cuda":
            chip: Any = torch.cuda.get_device_capability(device), device.index
        else:
            chip = sorted(torch.cpu.get_capabilities().items())
        facts = (self._eager.keywords, shapes, chip, platform.platform(), torch.__version__)
        digest = hashlib.sha256(repr((facts, list(map(_source, self._modules)))).encode())
        return user_cache_path("commrl") / f"{function.__name__}-{digest.hexdigest()[:24]}.pt2"

    def _load(self, path: Path, tensors: Sequence[Tensor]) -> Function | None:
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(path.with_suffix(".lock")):
                    if not path.exists():
                        self._build(path, tensors)
            # The public loader first spends 2 s on trial compilations to name the processor.
            loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)
        except (RuntimeError, OSError) as error:
            _say_once(f"Running uncompiled, which is slower: {str(error).strip().splitlines()[0]}")
            return None
        return lambda *given: loader.boxed_run(list(given))

    def _build(self, path: Path, tensors: Sequence[Tensor]) -> None:
        from torch._inductor.cpp_builder import get_cpp_compiler

        get_cpp_compiler()  # it raises at once, where compiling would only after tracing
        _say_once(f"Compiling, once for this task and machine, into {path.parent}")
        eager, batch = self._eager, torch.export.Dim("batch", min=2)

        class Module(torch.nn.Module):
            def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
                return tuple(eager(*tensors))

        varying = tuple({0: batch} if i < self._batched else None for i in range(len(tensors)))
        # A call is too brief to share among threads.
        options = {"cpp.threads": 1, "compile_threads": 1, "assert_indirect_indexing": False}
        partial = path.with_suffix(".partial.pt2")
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
            copies = tuple(tensor.clone() for tensor in tensors)
            program = torch.export.export(Module(), copies, dynamic_shapes=(varying,))
            torch._inductor.aoti_compile_and_package(
                program, package_path=str(partial), inductor_configs=options
            )
        partial.replace(path)


@functools.cache
def _source(module: ModuleType) -> str:
    return ast.dump(ast.parse(inspect.getsource(module)))


@functools.cache
def _say_once(text: str) -> None:
    logger.warning(text)
