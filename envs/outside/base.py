"""What the adapters share."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from commrl.core.errors import InputError
from commrl.core.settings import OpenSettings, setting
from commrl.envs.tasks.base import MAX_HORIZON, Task, World

MAX_ACTIONS = 4096
MAX_OBSERVATION = 65_536


@dataclass(frozen=True, kw_only=True)
class OutsideOptions(OpenSettings):
    """Any other option is passed to the environment's own constructor."""

    horizon: int | None = setting(
        None, "steps before an episode is truncated; none: its own limit, or 100", 1, MAX_HORIZON
    )


def passed_on(options: OutsideOptions) -> dict[str, Any]:
    return {name: value for name, value in asdict(options).items() if name != "horizon"}


class OutsideTask(Task):
    """A simulator that keeps its own state. The world holds only what it last showed.

    Observations are flattened and padded with zeros, and an agent with fewer actions has the rest
    masked. Each episode is seeded from the env's generator, so a run resumes exactly.
    """

    bounded_state = False

    def __init__(self, source: Any, options: OutsideOptions, device: torch.device) -> None:
        self.source = source
        self.chosen: Tensor | None = None
        super().__init__(options, device)

    def set_sizes(self, observations: Iterable[int], actions: Iterable[int], limit: Any) -> None:
        self.action_counts = list(map(int, actions))
        self.n_agents, self.n_actions = len(self.action_counts), max(self.action_counts)
        self.obs_size, self.horizon = max(observations), self.options.horizon or limit or 100
        sizes = {
            "actions": (self.n_actions, MAX_ACTIONS),
            "values in an observation": (self.obs_size, MAX_OBSERVATION),
            "steps; set --env.horizon": (self.horizon, MAX_HORIZON),
        }
        for name, (size, most) in sizes.items():
            if size > most:
                raise InputError(f"the task has {size:,}, over the limit of {most:,} {name}")
        counts = torch.tensor(self.action_counts, device=self.device)
        self.offered = torch.arange(self.n_actions, device=self.device) < counts[:, None]

    def only(self, chosen: Tensor | None) -> None:
        self.chosen = None if chosen is None or chosen.all() else chosen.flatten()

    def rows(self, count: int) -> Iterable[int]:
        return range(count) if self.chosen is None else self.chosen.nonzero().flatten().tolist()

    def seeds(self, count: int, generator: Generator) -> list[int]:
        return torch.randint(2**31, (count,), generator=generator, device=self.device).tolist()

    def observe(self, world: World) -> Tensor:
        return world["observation"].clone()

    def state(self, world: World) -> Tensor:
        return world["observation"].flatten(1).clone()
