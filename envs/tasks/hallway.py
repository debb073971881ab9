"""Hallway: agents in corridors of their own must step into a shared goal at the same moment."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from commrl.core.errors import InputError
from commrl.core.settings import Settings, setting
from commrl.envs.tasks.base import FLOOR, GOAL, MAX_AGENTS, MAX_HORIZON, WALL, Scene, Task, World

DOWN, UP = 1, 2  # action 0 stays
SPARE_STEPS = 10
MAX_LENGTH = 1000
CLASH_COST = 1.5  # in prizes: what each group pays if several arrive in one step


@dataclass(frozen=True, kw_only=True)
class HallwayOptions(Settings):
    lengths: Any = setting(None, "of the corridors, as [4, 6, 10]; or a list of such, for groups")
    prize: float = setting(1.0, "the reward when a group arrives together", 0, 1e6)
    delay: int = setting(0, "most steps before a life begins; removes the common clock", 0, 1000)
    horizon: int | None = setting(None, "steps; none: longest + delay + 10", 1, MAX_HORIZON)


PRESETS = {
    "hallway": HallwayOptions(lengths=[4, 6, 10]),
    "hallway/group": HallwayOptions(lengths=[[3, 5], [4, 6, 10]]),
}


class Hallway(Task):
    """When any agent of a group reaches cell 0, the group wins if all did, and otherwise fails."""

    def setup(self) -> None:
        groups, device = _read_groups(self.options.lengths), self.device
        lengths = [length for group in groups for length in group]
        self.n_agents, self.n_actions, self.obs_size = len(lengths), 3, min(len(groups), 2)
        self.state_high = max(lengths)
        self.horizon = self.horizon or max(lengths) + self.options.delay + SPARE_STEPS
        self.deaths = self.births = self.options.delay > 0
        self._lengths = torch.tensor(lengths, device=device)
        self._sizes = torch.tensor([len(group) for group in groups], device=device)
        group_of = [index for index, group in enumerate(groups) for _ in group]
        self._group_of = torch.tensor(group_of, device=device)

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        uniform = torch.rand(2, count, self.n_agents, generator=generator, device=self.device)
        birth = (uniform[1] * (self.options.delay + 1)).long()
        none = torch.zeros(count, len(self._sizes), dtype=torch.bool, device=self.device)
        return {
            "cell": (uniform[0] * self._lengths).long() + 1,
            "birth": birth - birth.amin(1, keepdim=True),  # the first life begins at step 0
            "judged": none,
            "won": none,
            "failed": none,
        }

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        move = (action == UP).long() - (action == DOWN).long()
        cell = world["cell"] + move * (self._active(world) & self._born(world))
        cell = cell.clamp(min=0).minimum(self._lengths)
        arrived = cell.new_zeros(world["judged"].shape).index_add_(
            1, self._group_of, 1 - cell.sign()
        )
        judged = (arrived > 0) & ~world["judged"]
        together = judged & (arrived == self._sizes)
        count = together.sum(1, keepdim=True)
        # Groups that clash neither win nor fail. As in the original, they move on and earn nothing.
        won, failed = world["won"] | together & (count == 1), world["failed"] | judged & ~together
        reward = self.options.prize * count * (1 - CLASH_COST * (count > 1))
        changes = {"cell": cell, "judged": world["judged"] | judged, "won": won, "failed": failed}
        over = won.all(1) | failed.all(1) | (world["step"] >= self.horizon - 1)
        changes |= {"terminated": over, "success": won.all(1)}
        return changes, reward.repeat(1, self.n_agents)

    def lives(self, world: World) -> tuple[Tensor, Tensor, Tensor]:
        alive = self._born(world)
        return alive, world["birth"] == world["step"][:, None], alive & world["terminated"][:, None]

    def observe(self, world: World) -> Tensor:
        seen = [world["cell"], self._active(world)][: self.obs_size]
        return (torch.stack(seen, -1) * self._born(world).unsqueeze(-1)).float()

    def state(self, world: World) -> Tensor:
        return self.observe(world).flatten(1)

    def positions(self, world: World) -> Tensor:
        row = torch.arange(self.n_agents, device=self.device).expand_as(world["cell"])
        return torch.stack([row, world["cell"]], -1).float()

    def facts(self, world: World) -> World:
        return {"farthest cell": world["cell"].amax(1)}

    def scene(self, world: World, action: Tensor | None) -> Scene:
        beyond = torch.arange(int(self.state_high) + 1) > self._lengths.cpu()[:, None]
        tiles = torch.where(beyond, WALL, FLOOR)
        tiles[:, 0] = GOAL
        return Scene(tiles, self.positions(world)[0], "goal")

    def _born(self, world: World) -> Tensor:
        return world["birth"] <= world["step"][:, None]

    def _active(self, world: World) -> Tensor:
        return ~(world["won"] | world["failed"])[:, self._group_of]


def _read_groups(given: Any) -> list[list[int]]:
    def is_list(value: Any) -> bool:
        return isinstance(value, list | tuple) and len(value) > 0

    groups = given if is_list(given) and all(map(is_list, given)) else [given]
    lengths = [length for group in groups for length in (group if is_list(group) else [None])]
    if not all(type(length) is int and 1 <= length <= MAX_LENGTH for length in lengths):
        raise InputError(
            f"env.lengths must read like [4, 6, 10] or [[3, 5], [4, 6]], with each from 1 to "
            f"{MAX_LENGTH}; got {given!r}"
        )
    if len(lengths) > MAX_AGENTS:
        raise InputError(f"env.lengths has {len(lengths):,} agents, over the limit of {MAX_AGENTS}")
    return groups
