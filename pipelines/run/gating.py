"""Making a gate meet its target as it is evaluated, on episodes that are not scored.

Training explores and may cut episodes short, so its threshold does not carry over. Nor does one
quantile do: who speaks changes where agents go, and so what the gate sees. So each guess is
tried, and the next is kept between those that proved too low and too high.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from commrl.components.gates import Allowance, Rated, RateGate
from commrl.core import keys
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.learning.playing import Lasting
from commrl.pipelines.learning.returns import members
from commrl.pipelines.policy import Policy
from commrl.pipelines.policy.policy import acting_mask
from commrl.pipelines.policy.teams import one_team
from commrl.pipelines.run import seeding
from commrl.pipelines.run.evaluation import play_apart

TOLERANCE = 0.035  # as a share of the target, for the miss and its standard error together
BATCHES = 32  # at most; each has an eighth of `eval.episodes`
FEWEST_EPISODES = 64
PLAIN_PASSES = 3  # for a gate whose target cannot be measured, such as a user's own


class _Search:
    """For one team's gate."""

    def __init__(self, gate: Rated) -> None:
        self.gate, self._stride = gate, 0.0
        self._ends: dict[bool, tuple[float, float]] = {}  # a cutoff and its miss, on either side

    def move(self, cutoff: float, miss: float) -> None:
        """`cutoff` was clearly off by `miss`, and `adapt` has since made its own guess."""
        self._ends[miss > 0] = cutoff, miss
        if len(self._ends) == 1:
            self._stride = max(abs(self.gate.cutoff - cutoff), 2 * self._stride)
            self.gate.set_cutoff(cutoff + math.copysign(self._stride, miss))
        else:
            (low, over), (high, under) = self._ends[True], self._ends[False]
            # Interpolate linearly, but stay in the bracket's middle half so that it shrinks
            # quickly even where the send rate jumps.
            self.gate.set_cutoff(low + (high - low) * min(max(over / (over - under), 0.25), 0.75))


@torch.no_grad()
def fit_gates(policy: Policy, config: Config, env: TaskEnv) -> None:
    parts = [node.module for node in policy.adaptive(policy.modules_of("gate"))]
    if not parts or config.gate.rate in (0, 1) or config.gate.bits == 0:
        return
    teams = [one_team(policy.in_order, team) for team in range(policy.teams)]
    searches = [_Search(m) for team in teams for m in dict.fromkeys(team) if isinstance(m, Rated)]
    # Under a budget, what is sent is not what the gate asked to send.
    measured = len(searches) == len(teams) and config.channel.budget is None
    count, guesses = max(FEWEST_EPISODES, config.eval.episodes // 8), 0
    tried: dict[int, tuple[float, list[tuple[Tensor, Tensor]]]] = {}
    inputs: dict[Any, list[list[Tensor]]] = defaultdict(list)
    counts: list[Tensor] = []
    for index in range(BATCHES if measured else PLAIN_PASSES):
        stream = (config.seed, seeding.GATES, index)
        episodes = play_apart(policy, config, env, count, stream, Lasting())
        misses, clear = list[float](), [True]
        if measured:
            counts.append(_counts(episodes, len(teams)))
            misses, errors = _misses(torch.cat(counts), searches[0].gate.rate, teams[0])
            worst = max(abs(miss) + error for miss, error in zip(misses, errors, strict=True))
            if worst <= TOLERANCE:
                return
            tried[guesses] = worst, _buffers(parts)
            clear = [
                abs(x) > max(2 * y, TOLERANCE / 2) for x, y in zip(misses, errors, strict=True)
            ]
        with seeding.borrowed_generators():
            seeding.seed_globally(seeding.derive(*stream))
            for part, seen in policy.adapting(episodes, policy.modules_of("gate")).items():
                inputs[part].append(seen)
            if any(clear):
                _adapt(inputs, list(zip(searches, misses, clear, strict=False)))
                inputs, counts, guesses = defaultdict(list), [], guesses + 1
    for buffer, value in min(tried.values(), key=lambda guess: guess[0])[1] if tried else ():
        buffer.copy_(value)


def _adapt(inputs: dict[Any, list[list[Tensor]]], tried: list[tuple[_Search, float, bool]]) -> None:
    cutoffs = [search.gate.cutoff for search, _, _ in tried]
    # The noise that breaks ties is part of what a threshold means, so it stays as it is.
    gates = (search.gate for search, _, _ in tried)
    dithers = [(x.dither, x.dither.clone()) for x in gates if isinstance(x, RateGate) and x.dither]
    for part, batches in inputs.items():
        part.adapt(*map(torch.cat, zip(*batches, strict=True)))
    for dither, before in dithers:
        dither.copy_(before)
    for cutoff, (search, miss, clear) in zip(cutoffs, tried, strict=True):
        search.move(cutoff, miss) if clear else search.gate.set_cutoff(cutoff)


def _counts(episodes: TensorDictBase, teams: int) -> Tensor:
    """[B, teams, 4]: its honest agents' packets and chances, all agents' chances, and steps."""
    acted = acting_mask(episodes)
    honest = acted & ~episodes.get(keys.LIAR, torch.zeros_like(acted))
    each = torch.cat([episodes[keys.SEND_RATE] * honest, honest], -1).sum(1)
    whole = torch.stack([acted.sum((1, 2, 3)), episodes[keys.VALID].sum((1, 2))], -1)
    by_team = members(episodes, teams).squeeze(-1).float() @ each
    return torch.cat([by_team, whole[:, None].expand(-1, teams, -1)], -1).cpu().double()


def _misses(counts: Tensor, rate: float | None, parts: list[Any]) -> tuple[list, list]:
    """Each team's send rate over its target, less 1; and the standard error of that."""
    sent, chances, living, steps = counts.unbind(-1)
    if rate is None:
        messages = next(part.messages for part in parts if isinstance(part, Allowance))
        rate = min(1.0, messages * steps.sum().item() / living.sum().item())
    allowed = (rate * chances.sum(0)).clamp(min=1e-9)
    share = sent.sum(0) / allowed
    # With no packet yet there is no spread to measure, so one packet stands in for it.
    error = (sent - share * rate * chances).square().sum(0).clamp(min=1).sqrt() / allowed
    # A sample that happens to lack the rare, talkative episodes also understates its error.
    return (share - 1).tolist(), (error / share.clamp(0.25, 1)).tolist()


def _buffers(parts: list[Any]) -> list[tuple[Tensor, Tensor]]:
    return [(buffer, buffer.clone()) for part in parts for buffer in part.buffers()]
