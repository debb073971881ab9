"""One seed, split into streams that cannot disturb each other."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torchrl.checkpoint import GlobalRNGState

from commrl import envs
from commrl.pipelines.config import Config

TRAINING_ENV, TRAINING_POLICY = range(2)
# Each of these seeds a task, and the number after it seeds the policy.
EVALUATION, REHEARSAL, CALIBRATION = range(2, 8, 2)


def derive(seed: int, stream: int, index: int = 0) -> int:
    return int(np.random.SeedSequence([seed, stream, index]).generate_state(1)[0])


def seed_globally(seed: int) -> None:
    """Parts draw from the global generators, and a user's may use any of the three."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def make_env(config: Config, num_envs: int) -> envs.TaskEnv:
    """The run's task. All copies share one seed, for what a task draws once per run."""
    seed = derive(config.seed, TRAINING_ENV)
    forms = {"compact": True, "positions": config.channel.range is not None}
    return envs.make(config.task, num_envs, seed, config.device, **forms, **asdict(config.env))


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Put the global generators back afterwards."""
    saved = GlobalRNGState().state_dict()
    try:
        yield
    finally:
        GlobalRNGState().load_state_dict(saved)


class Generators(GlobalRNGState):
    """The global generators, loadable on a machine with fewer GPUs than the one that saved them."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if usable := state.pop("torch_cuda", [])[: torch.cuda.device_count()]:
            state["torch_cuda"] = usable
        super().load_state_dict(state)
