"""Causal influence: how many bits of a receiver's action are decided by what it hears just now."""

import math
from typing import Any

import torch
from torch import Tensor

from commrl.core import choices, keys
from commrl.core.keys import Key
from commrl.pipelines.messages.tapping import Tapped
from commrl.pipelines.policy.policy import State
from commrl.pipelines.run import seeding

SUBSTITUTES = 16  # other episodes' messages tried in each state
MOST_TIMES = 24  # steps of a batch that are tried; a longer episode's are sampled
ENOUGH_STATES = 2048  # after which no further batch is tried


class Influence:
    """Reruns steps with other episodes' messages, and as a control with the messages unchanged."""

    def __init__(self, tapped: Tapped, parts: int | None, steps: int, seed: int) -> None:
        self._tapped, self._parts, self._chance = tapped, parts, MOST_TIMES / steps
        self._generator = torch.Generator().manual_seed(seed)
        policy = tapped.policy
        self._wanted = [
            k for k in (keys.LOGITS, keys.ACTION_MEAN, keys.ACTION_SCALE) if policy.writes(k)
        ]
        self._totals = torch.zeros(3, len(tapped.judged), dtype=torch.double)
        self._states, self._tries = 0, True

    def next_batch(self) -> None:
        self._tries = self._states < ENOUGH_STATES

    def __call__(self, now: Any, state: State) -> None:
        tapped = self._tapped
        running = tapped.running.nonzero()[:, 0]
        draw, seed = (
            torch.rand((), generator=self._generator),
            torch.randint(2**31, (), generator=self._generator),
        )
        if not (self._tries and tapped.heard and len(running) > 1 and draw < self._chance):
            return
        self._states += len(running)
        with seeding.borrowed_generators():
            seeding.seed_globally(int(seed))
            said = tapped.policy.values(sorted(tapped.heard), now, state)
            shape = (SUBSTITUTES, len(tapped.running))
            donors = running[torch.randint(len(running), shape, device=running.device)]
            bits = [self._information(now, state, said, x) for x in (donors, None)]
        counts = (now[keys.ALIVE][..., 0] & tapped.judged)[running]
        for row, value in enumerate([*(x[running] * counts for x in bits), counts]):
            self._totals[row] += value.sum(0).cpu()

    def _information(
        self, now: Any, state: State, said: dict[Key, Tensor], donors: Tensor | None
    ) -> Tensor:
        """`[B, N]`: the mutual information between a substitute and the action that follows it."""
        tapped, reruns = self._tapped, []
        try:
            for index in range(SUBSTITUTES):
                rows = slice(None) if donors is None else donors[index]
                tapped.change = lambda slot, value, rows=rows: said[slot][rows]
                reruns.append(tapped.policy.values(self._wanted or [keys.ACTION], now, state))
        finally:
            tapped.change = None
        stacked = {key: torch.stack([x[key] for x in reruns], 2) for key in reruns[0]}
        return jackknifed_information(self._likelihoods(stacked))

    def _likelihoods(self, given: dict[Key, Tensor]) -> Tensor:
        """`[B, N, K, K]`: the log-probability, under substitute j, of an action drawn under i."""
        if keys.LOGITS in given:
            scores = choices.split(given[keys.LOGITS], self._parts or 1).log_softmax(-1)
            drawn = (scores - torch.empty_like(scores).exponential_().log()).argmax(
                -1, keepdim=True
            )
            chosen = torch.zeros_like(scores).scatter_(-1, drawn, 1)
            return chosen.flatten(3) @ scores.flatten(3).clamp(min=-1e4).mT
        if keys.ACTION_SCALE in given:
            mean, scale = given[keys.ACTION_MEAN], given[keys.ACTION_SCALE]
            others = torch.distributions.Normal(mean.unsqueeze(2), scale.unsqueeze(2))
            return others.log_prob(torch.normal(mean, scale).unsqueeze(3)).sum(-1)
        action = next(iter(given.values()))
        action = action.reshape(*action.shape[:3], -1)
        return (action.unsqueeze(3) == action.unsqueeze(2)).all(-1).float().log()

    def result(self) -> dict[str, Any]:
        found, control, count = self._totals
        each = ((found - control) / count).tolist()
        return {
            "influence": float((found - control).sum() / count.sum().clamp(min=1)),
            "influence_control": float(control.sum() / count.sum().clamp(min=1)),
            "influence_on": [None if math.isnan(value) else value for value in each],
        }


def jackknifed_information(likelihoods: Tensor) -> Tensor:
    """Mutual information in bits from `[..., K, K]`, jackknifed as a small K biases it low."""
    count = likelihoods.shape[-1]
    own = likelihoods.diagonal(0, -2, -1).unsqueeze(-1)
    ratio = (likelihoods - own).double().clamp(max=20).exp()
    total = ratio.sum(-1, keepdim=True)
    plain = -(total / count).log2().mean((-2, -1))
    others = ~torch.eye(count, dtype=torch.bool, device=ratio.device)
    without = -((total - ratio) / (count - 1)).log2().where(others, 0).sum((-2, -1)) / others.sum()
    return count * plain - (count - 1) * without
