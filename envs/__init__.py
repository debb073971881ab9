"""Batched multi-agent tasks behind one TorchRL key layout."""

from commrl.envs.catalog import TASKS, default_options, make
from commrl.envs.task_env import TaskEnv

__all__ = ["TASKS", "TaskEnv", "default_options", "make"]
