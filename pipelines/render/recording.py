"""One episode, with what each agent said and heard at each step."""

from dataclasses import dataclass

import numpy as np
import torch

from commrl.components.aggregators import WEIGHTS
from commrl.core import keys
from commrl.envs import TaskEnv
from commrl.envs.tasks.base import Scene
from commrl.pipelines.config import Config
from commrl.pipelines.messages.transcript import attention
from commrl.pipelines.policy import Policy
from commrl.pipelines.run.evaluation import fresh_episodes


@dataclass(frozen=True)
class Moment:
    """A step. Vectors run over agents, and matrices are receiver by sender, in the last round."""

    scene: Scene
    alive: np.ndarray
    liar: np.ndarray
    speaks: np.ndarray  # in any round
    attention: np.ndarray  # a receiver's share of weight on each sender, its own included
    distrust: np.ndarray
    bits: float  # so far
    earned: float  # so far


@torch.no_grad()
def record(policy: Policy, config: Config, seed: int) -> list[Moment]:
    """The evaluation episode of `seed`, from its first observation to its last."""
    scenes: list[Scene] = []

    def watch(env: TaskEnv, action: torch.Tensor | None) -> None:
        scenes.append(env.task.scene(env.world, action))

    (episode,) = fresh_episodes(policy, config, 1, seed, watch=watch)
    episode.update(policy.unroll(episode, [keys.DELIVERED, WEIGHTS]))
    seen = episode[0].cpu()
    alive = seen[keys.ALIVE]
    acted, nothing = alive & seen[keys.VALID].unsqueeze(-1), torch.zeros_like(alive)
    trust = seen.get(keys.TRUST, torch.ones(()))
    reward = seen[keys.after(keys.REWARD)].mean((1, 2))
    columns = (
        alive[..., 0],
        seen.get(keys.LIAR, nothing)[..., 0],
        (seen.get(keys.SEND_RATE, nothing) * acted)[..., 0] > 0,
        attention(policy, seen),
        (1 - trust) * (alive & alive.mT),
        (seen.get(keys.BITS, nothing) * acted).sum((1, 2)).cumsum(0),
        reward.cumsum(0) - reward,
    )
    return [Moment(*row) for row in zip(scenes, *(c.numpy() for c in columns), strict=True)]
