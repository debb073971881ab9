"""The interface of a task. `B` is the number of environments, and `N` of agent slots."""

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

World = dict[str, Tensor]
"""The state of a batch of environments, as named tensors `[B, ...]`.

`TaskEnv` adds three entries, each `[B]`. It counts `step` itself. `terminated` and `success` start
False, and the task's `step` sets them. A task may also keep `truncated`, to cut an episode short
before the horizon.
"""

FLOOR, WALL, GOAL, DOOR = range(4)


@dataclass(frozen=True)
class Bodies:
    """The `U` units of a battle, for drawing: the agents, and then their enemies."""

    places: Tensor
    """`[U, 2]`: each unit's row and column."""
    radius: Tensor
    """`[U]`: each unit's radius, in cells."""
    strength: Tensor
    """`[U]`: the share of its health and shield that is left, and 0 when dead."""
    target: Tensor
    """`[U]`: the index of the unit that it attacks or heals, or -1."""


@dataclass(frozen=True)
class Scene:
    """What to draw of one environment."""

    tiles: Tensor
    """`[rows, columns]` of `FLOOR`, `WALL`, `GOAL` and `DOOR`."""
    places: Tensor
    """`[N, 2]`: each agent's row and column."""
    goal: str = ""
    """The label of a `GOAL` tile, such as "prey"."""
    picture: Any = None
    """An outside task's own RGB image, which is drawn in place of the rest."""
    bodies: Bodies | None = None
    """The units of a battle."""

    @classmethod
    def of_picture(cls, picture: Any) -> Scene:
        """A scene that is only an RGB array, `[H, W, 3]`."""
        return cls(torch.empty(0, 0), torch.empty(0, 2), picture=picture.copy())


@dataclass(frozen=True)
class Medium:
    """A channel that is part of a task. Only the agents that are `linked` send and receive."""

    bits: int
    """The most bits that an agent may send in a step."""
    delay: int
    """The steps that a message takes to arrive."""


class Task(ABC):
    """The rules of a batched task, as pure functions of a `World`.

    A subclass sets `n_agents`, `n_actions` and `obs_size` in `setup`, and implements `start`,
    `step`, `observe` and `state`. No method may modify the world that it is given or return a view
    of it as an output, and `step` takes all its randomness from `draw`. `TaskEnv` makes a task a
    TorchRL environment.

    Args:
        options: The task's settings, which must have a `horizon`.
        device: Where its tensors are.
    """

    n_agents: int
    """The number of agent slots, `N`."""
    n_actions: int
    """The number of discrete actions over all parts, or of values in a continuous action."""
    obs_size: int
    """The number of values in one agent's observation."""
    horizon: int
    """The most steps in an episode."""
    state_high: float = 1.0
    """The state's upper bound, or only its scale if `bounded_state` is False."""
    bounded_state = True
    """Whether every value of the state is in `[0, state_high]`."""
    continuous = False
    """Whether an action is `n_actions` values in [-1, 1]."""
    bounded_actions = True
    """False if some values of a continuous action may lie outside [-1, 1]."""
    action_parts: int | None = None
    """The number of choices in a multi-discrete action, which share `n_actions` equally."""
    image: tuple[int, int, int] | None = None
    """The height, width and channels of the image that an observation starts with, if any."""
    repeatable = True
    """Whether the seed decides all of an episode's randomness."""
    drops = False
    """Whether the simulator can lose an episode, which the world then marks as `dropped`."""
    reused_in_evaluation = False
    """Whether the task is so costly to start that evaluation uses its `idle_instance`."""
    batched = True
    """Whether one step serves many environments at once, so that more of them cost little."""
    simulated = False
    """Whether a simulator keeps state outside the world, which only a replay can restore."""
    eval_batch: int | None = EVAL_BATCH
    """The most episodes to evaluate at once, or None for as many as training runs."""
    usual_steps: int | None = None
    """For a task with no time limit, the length of its longest trial episode."""
    skips_idle = False
    """Whether `start` and `step` are costly enough to be given only the rows that need them."""
    deaths = False
    """Whether a slot can be empty."""
    births = False
    """Whether a life can begin after an episode's first step."""
    medium: Medium | None = None
    """The channel that the task itself defines, if any."""
    stats: tuple[str, ...] = ()
    """The names of the world's entries, each `[B]`, that runs report as metrics."""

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
        """Return the world of `count` new episodes, with random numbers from `generator`.

        `previous` is the world that they replace, or None as the environment is being made.
        """

    @abstractmethod
    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        """Apply one step's actions.

        Args:
            world: The world before the step.
            action: `[B, N]`; `[B, N, action_parts]` if multi-discrete; `[B, N, n_actions]` if
                continuous.
            noise: What `draw` returned for this step.

        Returns:
            The entries of the world that changed, and each agent's reward, `[B, N]`.
        """

    @abstractmethod
    def observe(self, world: World) -> Tensor:
        """Return each agent's observation, `[B, N, obs_size]`."""

    @abstractmethod
    def state(self, world: World) -> Tensor:
        """Return the global state, `[B, S]`, which only training reads."""

    def draw(self, count: int, generator: Generator) -> World:
        """Draw one step's random numbers, as tensors `[count, ...]`.

        They cannot depend on the world, so all policies meet the same episodes.
        """
        return {}

    def lives(self, world: World) -> tuple[Tensor, Tensor, Tensor]:
        """Return who is alive, whose life has just begun, and whose has just ended.

        Each is a bool tensor `[B, N]`. By default all agents live for the whole episode. A task
        that overrides this also sets `deaths` and `births`.
        """
        alive = torch.ones(len(world["step"]), self.n_agents, dtype=torch.bool, device=self.device)
        return alive, alive & (world["step"] == 0)[:, None], alive & world["terminated"][:, None]

    def legal(self, world: World) -> Tensor:
        """Return the action mask, `[B, N, n_actions]`, True where an action may be taken."""
        shape = (len(world["step"]), self.n_agents, self.n_actions)
        return torch.ones(shape, dtype=torch.bool, device=self.device)

    def linked(self, world: World) -> Tensor:
        """Return `[B, N]`, True for the agents that can use the task's `medium` now."""
        raise NotImplementedError

    def select_envs(self, chosen: Tensor | None) -> None:  # noqa: B027
        """Note which environments the next `start` or `step` is for: True in `chosen`, or all.

        Only a simulator needs this. `TaskEnv` discards the other rows of a pure task's results.
        """

    def positions(self, world: World) -> Tensor:
        """Return each agent's position, `[B, N, 2]`, for a channel with a range."""
        raise InputError("agents have no positions in this task, so no range applies")

    def heuristic(self) -> Callable[[Tensor], Tensor]:
        """Return the task's scripted policy: `[*B, N, obs_size]` -> `[*B, N, n_actions]`."""
        raise InputError("this task comes with no heuristic; only some VMAS scenarios do")

    def scene(self, world: World, action: Tensor | None) -> Scene:
        """Describe the first environment for drawing. `action` led to it, and is None at first."""
        raise InputError("this task has no picture")

    def steps_kept(self, max_steps: int | None = None) -> int:
        """The rows to allocate for one episode: its steps, and one for its final observation."""
        return min(self.usual_steps or self.horizon, max_steps or self.horizon) + 1

    def figures(self) -> World:
        """Return the numbers in the running episodes' infos, each `[B]`, NaN where unreported."""
        return {}

    def facts(self, world: World) -> World:
        """Return named quantities that messages might be about, for `commrl analyse`.

        Each is `[B]`, and NaN where it has no value yet. By default they are the `stats`.
        """
        return {name: world[name] for name in self.stats}

    def check_rewards(self, reward: Tensor, valid: Tensor) -> None:  # noqa: B027
        """Raise if a collection's rewards `[B, T, N, 1]`, where `valid` `[B, T]`, are unusable."""

    def summary_lines(self) -> list[str]:
        """Describe what was inferred about an outside task, in lines that a run prints."""
        return []

    def spaces(self) -> list[dict[str, Any]] | None:
        """For an export, how each agent's own observations and actions map to the padded ones."""
        return None

    def runtime_info(self) -> dict[str, Any]:
        """Return what depends on the machine and may change results, such as being compiled."""
        return {}

    def idle_instance(self) -> Task:
        """Return the task itself, or a copy that it owns if it is reserved for training."""
        return self

    def reserve_for_training(self) -> None:  # noqa: B027
        """Declare that episodes continue between collections, so evaluation must not reset them."""

    def for_evaluation(self) -> Task:
        """Return the task for one evaluation. If that is a new copy, the caller closes it."""
        return self

    def close(self) -> None:  # noqa: B027
        """Release what an outside simulator holds."""

    def team_of_each_agent(self) -> list[int]:
        """Return each agent's team, counted from 0. By default all share one."""
        return [0] * self.n_agents

    def set_progress(self, progress: float) -> None:  # noqa: B027
        """Move a curriculum to `progress`, the share of the run's schedule that has passed."""


class CompactTask(Task):
    """A task whose observation is wide and mostly zero, so that it has a compact form."""

    entries: int
    """`K`, the most values of an observation that can be non-zero."""

    @abstractmethod
    def observe_compact(self, world: World) -> tuple[Tensor, Tensor]:
        """Return the observation's indices (int32) and values, each `[B, N, K]`."""

    def observe(self, world: World) -> Tensor:
        """Expand the compact observation to `[B, N, obs_size]`."""
        return scatter(*self.observe_compact(world), self.obs_size)
