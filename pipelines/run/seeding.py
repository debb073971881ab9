"""One seed, split into streams that cannot disturb each other."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torchrl.checkpoint import GlobalRNGState

from commrl import envs
from commrl.core.errors import InputError
from commrl.core.reading import unrecorded
from commrl.envs.catalog import build_task
from commrl.envs.faults import Fault
from commrl.envs.tasks.base import Task
from commrl.pipelines.config import Config
from commrl.pipelines.learning.sizing import envs_for

TRAINING_ENV, TRAINING_POLICY = range(2)
# Each of these streams seeds a task, and the next number seeds the policy that plays it.
EVALUATION, REHEARSAL, CALIBRATION, MODE, GATES, HEALTHY = range(2, 14, 2)


def derive(seed: int, stream: int, index: int = 0) -> int:
    return int(np.random.SeedSequence([seed, stream, index]).generate_state(1)[0])


def seed_globally(seed: int) -> None:
    """Parts draw from the global generators, and a user's may use any of the three."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def make_env(config: Config, num_envs: int | None = None) -> envs.TaskEnv:
    """The run's task, by default in training's batch.

    All copies share one seed, for what a task draws once per run.
    """
    seed = derive(config.seed, TRAINING_ENV)
    with unrecorded():
        positions = config.channel.range is not None or config.channel.fade is not None
    task = build_task(config.task, config.env, config.device)
    num_envs = envs_for(config, task) if num_envs is None else num_envs
    return envs.TaskEnv(
        task, num_envs, seed, compact=True, positions=positions, fault=_fault(config, task)
    )


def _fault(config: Config, task: Task) -> Fault | None:
    chosen = config.faults
    if not chosen.count:
        return None
    first = task.n_agents - chosen.count if chosen.first is None else chosen.first
    if first < 0 or first + chosen.count > task.n_agents:
        task.close()
        raise InputError(
            f"faults.count and faults.first must lie within the {task.n_agents} agents"
        )
    noise = chosen.noise if chosen.kind == "noisy" else 0.0
    return Fault(chosen.kind, slice(first, first + chosen.count), chosen.after, noise)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Restore the global random generators on leaving."""
    saved = GlobalRNGState().state_dict()
    try:
        yield
    finally:
        GlobalRNGState().load_state_dict(saved)


class Generators(GlobalRNGState):
    """The global generators, loadable on a machine that lacks the devices that saved them."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        for name in ("cuda", "xpu"):
            if usable := state.pop(f"torch_{name}", [])[: getattr(torch, name).device_count()]:
                state[f"torch_{name}"] = usable
        if not torch.backends.mps.is_available():
            state.pop("torch_mps", None)
        super().load_state_dict(state)
