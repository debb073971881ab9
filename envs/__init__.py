"""Batched multi-agent tasks behind one TorchRL key layout."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from commrl.envs.catalog import TASKS, default_options, make
    from commrl.envs.task_env import TaskEnv

__all__ = ["TASKS", "TaskEnv", "default_options", "make"]


def __getattr__(name: str) -> Any:
    # Imports are lazy, so that an outside environment's worker process starts without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.catalog"), name)
