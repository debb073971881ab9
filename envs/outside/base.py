"""The base class of the adapters for outside tasks."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Generator, Tensor

from commrl.core import choices
from commrl.core.errors import InputError, TaskError
from commrl.envs.outside import teams
from commrl.envs.outside.description import Description
from commrl.envs.outside.figures import MASK, SCORED, SUM
from commrl.envs.outside.finding import Source
from commrl.envs.outside.game import blank
from commrl.envs.outside.observations import MAX_OBSERVATION
from commrl.envs.outside.options import AdapterOptions
from commrl.envs.outside.reported import InfoTracker
from commrl.envs.outside.summary import summarise
from commrl.envs.outside.trying import Trial
from commrl.envs.tasks.base import MAX_AGENTS, MAX_HORIZON, Task, World

MAX_ACTIONS = 4096
ENDLESS = "since random play found no end; --env.horizon changes it"
# Rewards that cancel on this many steps of one collection show that the agents are rivals.
CANCELLING_STEPS = 8


def require_limits(found: Description) -> Description:
    """Raise `InputError` if the task has too many agents, actions or observed values."""
    sizes = {
        "agents": (len(found.names), MAX_AGENTS),
        "actions": (found.actions.size, MAX_ACTIONS),
        "values in an observation": (found.obs_size, MAX_OBSERVATION),
    }
    for name, (size, most) in sizes.items():
        if size > most:
            raise InputError(f"the task has {size:,}, over the limit of {most:,} {name}")
    return found


def restrict(legal: Tensor, mask: Tensor, found: Description, slot: int) -> None:
    """Apply one agent's action `mask` to `legal` `[*B, size]`, in place.

    The mask has the options of each of its choices end to end, True where legal. A choice with no
    legal option is left unrestricted.
    """
    counts = found.actions.spaces[slot].counts
    if mask.shape[-1] != sum(counts):
        name = found.names[slot]
        raise TaskError(f"the {MASK} of {name} has {mask.shape[-1]} entries, not {sum(counts)}")
    for index, part in enumerate(mask.bool().split(counts, -1)):
        place = legal[..., index * found.actions.width :][..., : part.shape[-1]]
        place &= part | ~part.any(-1, keepdim=True)


class OutsideTask(Task):
    """A simulator that keeps its own state. The world holds only its latest outputs.

    Each episode is seeded from the env's generator, so a run resumes exactly if the seed decides
    all that the simulator draws.
    """

    bounded_state = False
    deaths = births = simulated = True
    horizon_origin = "its own limit"

    def __init__(self, source: Source, options: AdapterOptions, device: torch.device) -> None:
        self.source, self._info_tracker = source, InfoTracker()
        self.chosen: Tensor | None = None
        self._idle_copy: OutsideTask | None = None
        super().__init__(options, device)

    @abstractmethod
    def describe(self) -> tuple[Description, Trial]:
        """Find the simulator's sizes and spaces, and what random play shows about it."""

    @abstractmethod
    def reset_simulator(self, count: int, generator: Generator) -> dict[str, Any]:
        """Reset the `chosen` environments.

        Returns entries of `game.blank` as tensors `[count, ...]`. Those left out keep blank values.
        """

    @abstractmethod
    def step_simulator(self, world: World, action: Tensor) -> dict[str, Any]:
        """Step the `chosen` environments, and return such entries along with the infos' `numbers`.

        Continuous actions are in the simulator's own units.
        """

    def clone(self) -> Self:
        """A copy of this task that shares no simulator with it."""
        clone = copy.copy(self)
        clone._info_tracker, clone._idle_copy = InfoTracker(), None
        return clone

    def reserve_for_training(self) -> None:
        if self.reused_in_evaluation and self._idle_copy is None:
            self._idle_copy = self.clone()

    def idle_instance(self) -> Task:
        return self._idle_copy or self

    def close(self) -> None:
        if self._idle_copy:
            self._idle_copy.close()

    def setup(self) -> None:
        found, self._trial = self.describe()
        self.description, actions, trial = require_limits(found), found.actions, self._trial
        self.n_agents, self.n_actions = len(found.names), actions.size
        self.obs_size = found.obs_size
        self.continuous, self.action_parts = actions.continuous, actions.parts
        self.image, self.stats, self.drops = found.image, found.stats, found.drops
        if self.image:
            _ = self.options.image_side  # reading the setting records that it had an effect
        limit, self.repeatable = self.options.horizon or trial.limit, trial.repeatable
        if limit and limit > MAX_HORIZON:
            raise InputError(
                f"{limit:,} steps is over the limit of {MAX_HORIZON:,}; set --env.horizon"
            )
        self.horizon, self.usual_steps = limit or MAX_HORIZON, None if limit else trial.longest
        self._bounds = torch.from_numpy(actions.bounds()).to(self.device)
        limits = [limit for space in actions.spaces for limit in space.low + space.high]
        self.bounded_actions = all(map(math.isfinite, limits))
        self._blank = {k: torch.from_numpy(v).to(self.device) for k, v in blank(found).items()}
        if (given := self.options.teams) is None:
            self._teams, self._teams_reason = teams.inferred_teams(
                found, trial.rewards, self.source.format_1
            )
        else:
            self._teams, self._teams_reason = teams.given_teams(given, found.names), "as given"
        self._may_be_rivals = given is None and not (any(self._teams) or self.source.format_1)

    def team_of_each_agent(self) -> list[int]:
        return self._teams

    def check_rewards(self, reward: Tensor, valid: Tensor) -> None:
        """Raise if one team's rewards cancel. Random play may never have reached such rewards."""
        if self._may_be_rivals:
            rewards = reward[valid].flatten(1).cpu().double().numpy()
            if cancel := teams.are_constant_sum(rewards, CANCELLING_STEPS):
                raise teams.ask_for_teams(self.description.names)
            self._may_be_rivals = cancel is None

    def summary_lines(self) -> list[str]:
        horizon = (
            f"none; episodes end by themselves, in random play within {self.usual_steps} steps"
        )
        if not self.usual_steps:
            origin = ENDLESS if self._trial.endless else self.horizon_origin
            whose = "as given" if self.options.horizon else origin
            horizon = f"{self.horizon:,} steps, {whose}"
        facts = self.description, self._teams, self._teams_reason, horizon, self.repeatable
        return summarise(self.source.name, *facts)

    def facts(self, world: World) -> World:
        return {
            name: x for name, x in self._info_tracker.figures().items() if not name.endswith(SUM)
        }

    def figures(self) -> World:
        return self._info_tracker.figures() | {SCORED: self._scored.float()}

    def spaces(self) -> list[dict[str, Any]]:
        return list(map(self.description.spaces_of, range(self.n_agents)))

    def select_envs(self, chosen: Tensor | None) -> None:
        self.chosen = None if chosen is None or chosen.all() else chosen.flatten()

    def rows(self, count: int) -> Iterable[int]:
        return range(count) if self.chosen is None else self.chosen.nonzero().flatten().tolist()

    def legal_when_idle(self, action: Tensor, legal: Tensor) -> Tensor:
        """Give legal actions to the idle environments, which a batched simulator steps too."""
        if self.chosen is None or self.continuous:
            return action
        first = choices.best(legal.float(), self.action_parts)
        return action.where(self.chosen.view(-1, *[1] * (action.ndim - 1)), first)

    def seeds(self, count: int, generator: Generator) -> list[int]:
        return torch.randint(2**31, (count,), generator=generator, device=self.device).tolist()

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        # The first call only provides shapes for the specs. A real reset might launch a game.
        world = self._checked(
            {} if previous is None else self.reset_simulator(count, generator), count
        )
        del world["reward"]
        world.pop("numbers", None)
        self._info_tracker.restart(self.chosen)
        nobody = torch.zeros_like(world["alive"])
        return world | {"born": ~nobody, "left": nobody} | self._with_success(world["verdict"])

    def _with_success(self, verdict: Tensor) -> World:
        """An episode succeeded if any agent's latest flag in `verdict` `[B, N]` is set."""
        self._scored = ~verdict.isnan().all(1) | ("success" in self.description.origins)
        return {"verdict": verdict, "success": (verdict > 0).any(1)}

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        if self.continuous:
            low, high = self._bounds
            scaled = low + (action.clamp(-1, 1) + 1) / 2 * (high - low)
            # Unbounded values are not scaled. An agent with discrete actions takes the argmax, so
            # its illegal actions are set to -inf.
            action = scaled.where((high - low).isfinite(), action).clamp(low, high)
            action = action.where(world["legal"], -torch.inf)
        new = self._checked(self.step_simulator(world, action), len(action))
        self._info_tracker.add(new.pop("numbers", {}), self.chosen)
        if self.usual_steps:
            running = ~(new["terminated"] | new["truncated"]) & (world["step"] + 1 == MAX_HORIZON)
            if (running if self.chosen is None else running & self.chosen).any():
                raise TaskError(
                    f"an episode of {self.source.name} has not ended after {MAX_HORIZON:,} steps; "
                    "set --env.horizon to cut episodes short"
                )
        was, now = world["alive"], new["alive"]
        left = was & (~now | new["terminated"][:, None]) & ~new["stopped"]
        reward, latest = new.pop("reward"), new["verdict"]
        success = self._with_success(world["verdict"].where(latest.isnan(), latest))
        return new | {"born": now & ~was, "left": left} | success, reward

    def _checked(self, outputs: dict[str, Any], count: int) -> dict[str, Any]:
        world = {name: x.expand(count, *x.shape) for name, x in self._blank.items()} | outputs
        for name in ("observation", "reward", "state"):
            # A sum is far quicker than testing each value. On a GPU, the loss is checked.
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
