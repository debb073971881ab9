"""Several teams on one agent axis: each part runs once for each team, with that team's weights."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase as Module
from torch import Tensor, nn

from commrl.components import Chain, Loss, Part
from commrl.components.part import as_tuple
from commrl.core import keys
from commrl.pipelines.policy import graph


class TeamCopies(nn.ModuleList):
    """One module for each team. An updater clips each team's gradient apart."""


def for_each_team(module: nn.Module, teams: int) -> nn.Module:
    copies = [copy.deepcopy(module) for _ in range(teams - 1)]
    return TeamCopies([module, *copies]) if copies else module


def team_copies(module: nn.Module) -> list[nn.Module]:
    """The modules in what `for_each_team` gave."""
    return list(module) if isinstance(module, TeamCopies) else [module]


def merged(team: Tensor, results: Sequence[Tensor]) -> Tensor:
    """Each agent's row from its team's result. `team` is `[*B, N]`; a result, `[*B, N, ...]`."""
    team = team.view(*team.shape, *[1] * (results[0].ndim - team.ndim))
    chosen = results[0]
    for number, result in enumerate(results[1:], 1):
        chosen = result.where(team == number, chosen)
    return chosen


class ByTeam(Part):
    """Copies of one part. If the teams are `apart`, each copy takes the others' agents for dead."""

    def __init__(self, copies: Sequence[Module], apart: bool) -> None:
        first = copies[0]
        carries = getattr(first, "carries", None)
        super().__init__([keys.TEAM, keys.ALIVE, *first.in_keys], first.out_keys, carries)
        self.copies: Any = TeamCopies(copies)
        self.apart = apart and not getattr(first, "counts_all_teams", False)
        self.replayed, self.lasting = graph.is_replayed(first), getattr(first, "lasting", False)

    def compute(self, *inputs: Any) -> tuple[Tensor, ...]:
        (team, alive, *given), results = inputs, []
        for number, part in enumerate(self.copies):
            seen = self._seen_by(number, team, given)
            own = part.compute(*seen) if graph.is_plain(part) else graph.call(part, alive, *seen)
            results.append(as_tuple(own))
        return tuple(merged(team, each) for each in zip(*results, strict=True))

    def _seen_by(self, number: int, team: Tensor, inputs: Sequence[Any]) -> list[Any]:
        return [
            value & (team == number).unsqueeze(-1) if self.apart and key == keys.ALIVE else value
            for key, value in zip(self.in_keys[2:], inputs, strict=True)
        ]


class AdaptingByTeam(ByTeam):
    """`ByTeam` for a part that has `adapt`. Each copy adapts to its own team."""

    adapts_to_steps = True

    def adapt(self, team: Tensor, alive: Tensor, *inputs: Any) -> None:
        for number, part in enumerate(self.copies):
            seen, living = self._seen_by(number, team, inputs), alive.squeeze(-1) & (team == number)
            if getattr(part, "adapts_to_steps", False):
                part.adapt(*seen)
            elif living.any():
                part.adapt(*(value[living] for value in seen))


class LossByTeam(Loss):
    """A copy of a loss for each team, which sees other teams as dead and without reward."""

    MASKED = (keys.ALIVE, keys.ACTING, keys.after(keys.REWARD))

    def __init__(self, copies: Sequence[Loss]) -> None:
        super().__init__([keys.TEAM, *copies[0].reads])
        self.copies: Any = TeamCopies(copies)

    def compute(self, *inputs: Any, **unused: Any) -> dict[str, Tensor]:
        (team, *given), each = inputs, []
        for number, loss in enumerate(self.copies):
            own, pairs = (team == number).unsqueeze(-1), zip(loss.reads, given, strict=True)
            each.append(loss.compute(*(x * own if key in self.MASKED else x for key, x in pairs)))
        figures = {name: [one[name] for one in each] for name in each[0]}
        return {
            name: merged(team, values) if values[0].ndim else torch.stack(values).mean()
            for name, values in figures.items()
        }


def by_team(modules: Sequence[Module], teams: int, apart: bool) -> list[Module]:
    """A policy's modules for `teams` teams. All start with the same weights."""
    done: dict[Module, Module] = {}  # a module that serves several rounds stays one module

    def split(*copies: Any) -> Module:
        first = copies[0]
        if first in done:
            return done[first]
        if graph.is_chain(first):
            inner = [split(*same) for same in zip(*map(graph.members, copies), strict=True)]
            named = isinstance(first.module, nn.ModuleDict)
            done[first] = (
                Chain(dict(zip(first.module, inner, strict=True))) if named else Chain(*inner)
            )
        elif isinstance(first, Loss):
            done[first] = LossByTeam(copies)
        elif first.state_dict() or (apart and keys.ALIVE in first.in_keys):
            done[first] = (AdaptingByTeam if hasattr(first, "adapt") else ByTeam)(copies, apart)
        return done.get(first, first)

    others = [copy.deepcopy(modules) for _ in range(teams - 1)]
    return [split(*same) for same in zip(modules, *others, strict=True)]


def one_team(modules: Sequence[Module], team: int) -> list[Module]:
    """The parts that act for one team, in order."""
    leaves = graph.leaves(modules)
    return [part.copies[team] if isinstance(part, ByTeam) else part for part in leaves]
