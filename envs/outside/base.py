"""What the adapters share: their options, their checks, and the meaning of an action."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
from torch import Generator, Tensor

from commrl.core.errors import InputError, TaskError
from commrl.core.settings import OpenSettings, setting
from commrl.envs.outside.description import Description
from commrl.envs.outside.finding import Source, blaming
from commrl.envs.outside.game import blank
from commrl.envs.tasks.base import MAX_AGENTS, MAX_HORIZON, Task, World

MAX_ACTIONS = 4096
MAX_OBSERVATION = 65_536
MAX_TEAMS = 8
UNLIMITED = 1000  # steps after which a task with no time limit is taken never to end
_COUNT = re.compile(r"N|(n|num)_(\w*agents|good|adversaries|obstacles|packages|targets|units)")


@dataclass(frozen=True, kw_only=True)
class OutsideOptions(OpenSettings):
    """Any other option is passed to the environment's own constructor."""

    horizon: int | None = setting(
        None, "steps before an episode is truncated; none: its own limit", 1, MAX_HORIZON
    )
    teams: Any = setting(None, "each agent's team, as in [0, 0, 1]; none: by their names")
    discrete: bool = setting(False, "use a VMAS scenario's discrete actions")
    image_side: int = setting(48, "larger images are shrunk to this many pixels", 10, 256)
    workers: int | None = setting(None, "processes that step it; none: if it is slow", 0, 1024)
    timeout: float = setting(300.0, "seconds that one reset or step may take", 0.01, 1e6)

    def source(self, name: str) -> Source:
        ours = {field.name for field in fields(OutsideOptions)}
        arguments = {key: value for key, value in asdict(self).items() if key not in ours}
        # The simulator would build them one by one before we could count them.
        for key, value in arguments.items():
            if _COUNT.fullmatch(key) and type(value) in (int, float) and value > MAX_AGENTS:
                raise InputError(f"env.{key} is {value:,.0f}, over the limit of {MAX_AGENTS:,}")
        return Source(name, arguments, self.image_side)


class OutsideTask(Task):
    """A simulator that keeps its own state. The world holds only what it last showed.

    Each episode is seeded from the env's generator, so a run resumes exactly if the seed decides
    all that the simulator draws.
    """

    bounded_state = False
    deaths = births = True

    def __init__(self, source: Source, options: OutsideOptions, device: torch.device) -> None:
        self.source = source
        self.chosen: Tensor | None = None
        super().__init__(options, device)

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def restarted(self, count: int, generator: Generator) -> World:
        """Reset the chosen environments, and return `game.blank`'s entries for all, or some."""

    @abstractmethod
    def stepped(self, world: World, action: Tensor) -> World:
        """The same after a step. Continuous actions are in the agents' own units."""

    def setup(self) -> None:
        with blaming(self.source.name, "being made"):
            self.description = found = self.describe()
        actions = found.actions
        self.n_agents, self.n_actions, self.obs_size = (
            len(found.names),
            actions.size,
            found.obs_size,
        )
        self.continuous, self.action_parts, self.image = (
            actions.continuous,
            actions.parts,
            found.image,
        )
        self.horizon, self.stats = self.options.horizon or found.limit or UNLIMITED, found.stats
        self.drops, self.limited = found.drops, bool(self.options.horizon or found.limit)
        sizes = {
            "agents": (self.n_agents, MAX_AGENTS),
            "actions": (self.n_actions, MAX_ACTIONS),
            "values in an observation": (self.obs_size, MAX_OBSERVATION),
            "steps; set --env.horizon": (self.horizon, MAX_HORIZON),
        }
        for name, (size, most) in sizes.items():
            if size > most:
                raise InputError(f"the task has {size:,}, over the limit of {most:,} {name}")
        self._bounds = torch.from_numpy(actions.bounds()).to(self.device)
        limits = [limit for space in actions.spaces for limit in space.low + space.high]
        self.bounded_actions = all(map(math.isfinite, limits))
        self._blank = {k: torch.from_numpy(v).to(self.device) for k, v in blank(found).items()}

    def team_of_each_agent(self) -> list[int]:
        if (given := self.options.teams) is None:
            return self.description.team_of_each_agent()
        whole = isinstance(given, list | tuple) and all(type(team) is int for team in given)
        numbers = set(given) if whole else set()
        if not (whole and len(given) == self.n_agents and numbers == set(range(len(numbers)))):
            raise InputError(
                f"env.teams must be a list that numbers the teams from 0, for the agents "
                f"{', '.join(self.description.names)}; got {given!r}"
            )
        if len(numbers) > MAX_TEAMS:
            raise InputError(f"env.teams has {len(numbers)} teams, over the limit of {MAX_TEAMS}")
        return list(given)

    def spaces(self) -> list[dict[str, Any]]:
        return list(map(self.description.spaces_of, range(self.n_agents)))

    def only(self, chosen: Tensor | None) -> None:
        self.chosen = None if chosen is None or chosen.all() else chosen.flatten()

    def rows(self, count: int) -> Iterable[int]:
        return range(count) if self.chosen is None else self.chosen.nonzero().flatten().tolist()

    def seeds(self, count: int, generator: Generator) -> list[int]:
        return torch.randint(2**31, (count,), generator=generator, device=self.device).tolist()

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        # Nothing is reset just to show the specs: that may launch a game.
        world = self._checked({} if previous is None else self.restarted(count, generator), count)
        del world["reward"]
        nobody = torch.zeros_like(world["alive"])
        return world | {"born": ~nobody, "left": nobody}

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        if self.continuous:
            low, high = self._bounds
            scaled = low + (action.clamp(-1, 1) + 1) / 2 * (high - low)
            # An unbounded value is passed as it is, and an agent who chooses takes a legal one.
            action = scaled.where((high - low).isfinite(), action.clamp(low, high))
            action = action.where(world["legal"], -torch.inf)
        new = self._checked(self.stepped(world, action), len(action))
        if not self.limited:
            running = ~(new["terminated"] | new["truncated"]) & (world["step"] + 1 == UNLIMITED)
            if (running if self.chosen is None else running & self.chosen).any():
                raise TaskError(
                    f"an episode of {self.source.name} has not ended after {UNLIMITED:,} steps; "
                    "set --env.horizon to cut episodes short, or to allow longer ones"
                )
        was, now = world["alive"], new["alive"]
        left = was & (~now | new["terminated"][:, None])
        reward = new.pop("reward")
        return new | {"born": now & ~was, "left": left}, reward

    def _checked(self, shown: World, count: int) -> World:
        world = {name: x.expand(count, *x.shape) for name, x in self._blank.items()} | shown
        for name in ("observation", "reward", "state"):
            # A sum is far quicker than a test of each value. On a GPU, the loss's check serves.
            if world[name].is_cpu and not world[name].sum().isfinite():
                faulty = ~world[name].isfinite()
                if self.chosen is not None:
                    faulty[~self.chosen] = False
                for place in faulty.nonzero()[:1]:
                    whose = "" if name == "state" else f" of {self.description.names[place[1]]}"
                    value = world[name][tuple(place)].item()
                    raise TaskError(f"{self.source.name}: the {name}{whose} holds {value}")
        return world

    def observe(self, world: World) -> Tensor:
        return world["observation"].clone()

    def state(self, world: World) -> Tensor:
        return world["state" if self.description.state_size else "observation"].flatten(1).clone()

    def legal(self, world: World) -> Tensor:
        return world["legal"].clone()

    def lives(self, world: World) -> tuple[Tensor, Tensor, Tensor]:
        return world["alive"].clone(), world["born"].clone(), world["left"].clone()
