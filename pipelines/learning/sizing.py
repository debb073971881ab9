"""The shape of a collection, from the task's horizon and size."""

import math

from commrl.envs.tasks.base import CompactTask, Task
from commrl.pipelines.config import Config

LONG_EPISODE, AUTOMATIC_WINDOW = 400, 64  # steps
# An automatic collection holds about this many frames, unless its team or observations are large.
FRAMES, AGENT_STEPS, VALUES = 10_240, 2**16, 2**25
FEWEST_COLLECTIONS = 48  # a short run gets smaller ones, so that it still has enough updates
FEWEST_ENVS, MOST_ENVS, ROUNDED_TO = 32, 2048, 16


def window_for(config: Config, task: Task) -> int | None:
    """The steps in a collection, or None for whole episodes."""
    if config.train.window != "auto":
        return config.train.window
    return AUTOMATIC_WINDOW if _episode_steps(config, task) > LONG_EPISODE else None


def envs_for(config: Config, task: Task) -> int:
    """The environments in a collection. Many share the cost of a step only if they are batched."""
    if config.train.envs != "auto":
        return config.train.envs
    if not task.batched:
        return FEWEST_ENVS
    width = 2 * task.entries if isinstance(task, CompactTask) else task.obs_size
    frames = min(FRAMES, AGENT_STEPS / task.n_agents, VALUES / (task.n_agents * width))
    frames = min(frames, config.schedule_frames / FEWEST_COLLECTIONS)
    envs = frames / (window_for(config, task) or _episode_steps(config, task))
    return min(max(ROUNDED_TO * math.ceil(envs / ROUNDED_TO), FEWEST_ENVS), MOST_ENVS)


def _episode_steps(config: Config, task: Task) -> int:
    return task.steps_kept(config.train.max_steps) - 1
