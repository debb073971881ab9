"""What a task's rules provide. `B` is environments and `N` agents."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from commrl.core.compact import scatter
from commrl.core.errors import InputError

MAX_HORIZON = 10_000
MAX_AGENTS = 1024
EVAL_BATCH = 256

# Tensors with B first. The caller adds and counts `step`; `terminated` and `success` start False.
# A task that ends episodes before the horizon, with no final outcome, sets `truncated`.
World = dict[str, Tensor]

FLOOR, WALL, GOAL, DOOR = range(4)


@dataclass(frozen=True)
class Bodies:
    """Units in open ground: the agents, and then their enemies."""

    places: Tensor  # [U, 2], row and column
    radius: Tensor  # [U]
    strength: Tensor  # [U], from 1 down to 0 when dead
    target: Tensor  # [U], whom it attacks or heals, or -1


@dataclass(frozen=True)
class Scene:
    """What to draw of one environment."""

    tiles: Tensor  # [rows, columns] of FLOOR, WALL, GOAL and DOOR
    places: Tensor  # [N, 2], each agent's row and column
    goal: str = ""  # what a GOAL tile is
    picture: Any = None  # an outside task's own RGB image, in place of the rest
    bodies: Bodies | None = None

    @classmethod
    def of_picture(cls, picture: Any) -> "Scene":
        return cls(torch.empty(0, 0), torch.empty(0, 2), picture=picture.copy())


@dataclass(frozen=True)
class Medium:
    """A channel that is part of a task. Only the agents that are `linked` send and hear."""

    bits: int  # the most that one may send in a step
    delay: int  # steps


class Task(ABC):
    """Rules as pure functions of a `World`: they never write into one, and `step` draws nothing."""

    n_agents: int
    n_actions: int
    obs_size: int
    horizon: int
    state_high: float = 1.0
    bounded_state = True  # if not, `state_high` is only its scale
    continuous = False  # an action is `n_actions` values in [-1, 1]
    bounded_actions = True  # if not, some of those values may be any size
    action_parts: int | None = None  # it is this many choices, which share `n_actions` equally
    image: tuple[int, int, int] | None = None  # an observation starts with these pixels, [H, W, C]
    repeatable = True  # its seed decides all that an episode draws
    drops = False  # the world has `dropped`, for an episode that the simulator lost
    reused_in_evaluation = False  # so costly to start that evaluation borrows it, or its `spare`
    simulated = False  # it keeps state outside the world, which only a replay can restore
    eval_batch: int | None = EVAL_BATCH  # episodes evaluated at once; None: as in training
    usual_steps: int | None = None  # an episode's length, if the horizon only stands in for one
    skips_idle = False  # a step costs enough to repay giving it the running environments alone
    deaths = False  # a slot may be empty
    births = False  # a life may begin after the first step
    medium: Medium | None = None
    stats: tuple[str, ...] = ()  # world entries that evaluation reports

    def __init__(self, options: Any, device: torch.device) -> None:
        self.options, self.device = options, device
        self.horizon = options.horizon
        self.setup()
        self.teams = torch.tensor(self.team_of_each_agent(), device=device)

    @abstractmethod
    def setup(self) -> None:
        """Set the sizes and build the look-up tables."""

    @abstractmethod
    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        """Begin `count` episodes; `previous` is how the last ones ended."""

    @abstractmethod
    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        """Apply action [B, N]; return the entries that changed, and reward [B, N]."""

    @abstractmethod
    def observe(self, world: World) -> Tensor:
        """[B, N, obs_size]."""

    @abstractmethod
    def state(self, world: World) -> Tensor:
        """[B, S] in [0, state_high], for training only."""

    def draw(self, count: int, generator: Generator) -> World:
        """One step's randomness. It ignores the world, so all policies meet the same episodes."""
        return {}

    def lives(self, world: World) -> tuple[Tensor, Tensor, Tensor]:
        """Who is alive, whose life has just begun and whose has just ended; each [B, N].

        A task that overrides this also declares `deaths` and `births`.
        """
        alive = torch.ones(len(world["step"]), self.n_agents, dtype=torch.bool, device=self.device)
        return alive, alive & (world["step"] == 0)[:, None], alive & world["terminated"][:, None]

    def legal(self, world: World) -> Tensor:
        """[B, N, n_actions], True where an action may be taken."""
        shape = (len(world["step"]), self.n_agents, self.n_actions)
        return torch.ones(shape, dtype=torch.bool, device=self.device)

    def linked(self, world: World) -> Tensor:
        """[B, N]: who is at the task's `medium`."""
        raise NotImplementedError

    def select_envs(self, chosen: Tensor | None) -> None:  # noqa: B027
        """Say which environments the next call is for. Pure rules may as well compute them all."""

    def positions(self, world: World) -> Tensor:
        """[B, N, 2]: where each agent is."""
        raise InputError("agents have no positions in this task, so no range applies")

    def heuristic(self) -> Callable[[Tensor], Tensor]:
        """A scripted policy that comes with the task: from observations to actions."""
        raise InputError("this task comes with no heuristic; only some VMAS scenarios do")

    def scene(self, world: World, action: Tensor | None) -> Scene:
        """The first environment, after the `action` that led to it."""
        raise InputError("this task has no picture")

    def steps_kept(self, max_steps: int | None = None) -> int:
        """The steps to make room for in an episode, with its final observation."""
        return min(self.usual_steps or self.horizon, max_steps or self.horizon) + 1

    def figures(self) -> World:
        """Any numbers that the episodes have reported since they began: each [B], NaN if not."""
        return {}

    def facts(self, world: World) -> World:
        """What messages might be about just now, by name: each [B], or NaN if it has no value."""
        return {name: world[name] for name in self.stats}

    def check_rewards(self, reward: Tensor, valid: Tensor) -> None:  # noqa: B027
        """Check a collection's rewards [B, T, N, 1], on the steps that are `valid` [B, T]."""

    def summary_lines(self) -> list[str]:
        """What had to be inferred about an outside task, as lines to show."""
        return []

    def spaces(self) -> list[dict[str, Any]] | None:
        """For an export: how each agent's own observations and actions map to the padded ones."""
        return None

    def runtime_info(self) -> dict[str, Any]:
        """What the machine decides that may change results, once the task has been reset."""
        return {}

    def idle_instance(self) -> "Task":
        """The task itself or, while it holds running episodes, a twin that it keeps and closes."""
        return self

    def reserve_for_training(self) -> None:  # noqa: B027
        """From now on, its episodes run on between collections."""

    def for_evaluation(self) -> "Task":
        """The task for one evaluation to borrow. If it is not this one, the caller closes it."""
        return self

    def close(self) -> None:  # noqa: B027
        """Release what an outside simulator holds."""

    def team_of_each_agent(self) -> list[int]:
        return [0] * self.n_agents

    def set_progress(self, progress: float) -> None:  # noqa: B027
        """Follow a curriculum; most tasks have none."""


class CompactTask(Task):
    """A task whose observation is wide and mostly zero."""

    entries: int  # K, the most entries that are not zero

    @abstractmethod
    def observe_compact(self, world: World) -> tuple[Tensor, Tensor]:
        """Index (int32) and value, each [B, N, K]."""

    def observe(self, world: World) -> Tensor:
        return scatter(*self.observe_compact(world), self.obs_size)
