"""Figures measured on collected episodes."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from commrl.components.packets import is_own
from commrl.core import keys
from commrl.envs.outside.figures import INFO, SCORED, SUM
from commrl.pipelines.learning.returns import members, team_means
from commrl.pipelines.policy.policy import acting_mask

HEADLINE = ("return", "success", "length", "send_rate", "bits_per_step")


class Tally:
    """Named means, kept as sum and count so that batches of any size pool exactly."""

    def __init__(self) -> None:
        self.totals: dict[str, tuple[float, float]] = {}

    def add(self, name: str, total: float, count: float = 1.0) -> None:
        before = self.totals.get(name, (0.0, 0.0))
        self.totals[name] = (before[0] + total, before[1] + count)

    def add_episodes(self, episodes: TensorDictBase) -> None:
        measured = _measure(episodes)
        sums = torch.stack([x.sum(dtype=torch.float32) for pair in measured.values() for x in pair])
        for name, (total, count) in zip(measured, sums.view(-1, 2).tolist(), strict=True):
            self.add(name, total, count)

    def means(self) -> dict[str, Any]:
        """`success` is None if the task has never said whether an episode was one."""
        means: dict[str, Any] = {}
        for name, (total, count) in self.totals.items():
            # An episode that never reported a number adds nothing to its sum.
            summed = name.startswith(INFO) and name.endswith(SUM)
            means[name] = total / ((self.totals["return"][1] if summed else count) or 1)
        return means if means.pop(SCORED, 1) else means | {"success": None}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.totals)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.totals = dict(state)


def returns(episodes: TensorDictBase) -> Tensor:
    """[B]: each episode's rewards, summed over its steps and averaged over its slots."""
    return (episodes[keys.after(keys.REWARD)].mean(-2) * episodes[keys.VALID]).sum((1, 2))


def judged_return(scores: Mapping[str, Any]) -> float:
    """With liars, the honest agents' alone."""
    return scores.get("honest_return", scores["return"])


def _measure(episodes: TensorDictBase) -> dict[str, tuple[Tensor, Tensor]]:
    """For each figure, two tensors whose sums are its numerator and its denominator."""
    valid, acted = episodes[keys.VALID], acting_mask(episodes)
    each = torch.ones_like(valid[:, 0])
    last = (torch.arange(len(valid), device=valid.device), valid.sum((1, 2)))
    silence = torch.zeros_like(acted)
    figures = {
        "return": (returns(episodes), each),
        "success": (episodes[keys.SUCCESS][last], each),
        "length": (valid, each),
        "send_rate": (episodes.get(keys.SEND_RATE, silence) * acted, acted),
        "bits_per_step": (episodes.get(keys.BITS, silence) * acted, valid),
    }
    if (teams := int(episodes[keys.TEAM][0, 0].max()) + 1) > 1:
        earned = team_means(episodes[keys.after(keys.REWARD)], members(episodes, teams))
        figures |= {f"team_return/{i}": (earned[:, :, i] * valid, each) for i in range(teams)}
    for name, value in episodes.get(keys.STATS, {}).items():
        figures[name] = (value[last], each)
    for name, value in episodes.get(keys.FIGURES, {}).items():
        figures[name] = (value[:, 0].nan_to_num(), ~value[:, 0].isnan())
    if (importance := episodes.get(keys.IMPORTANCE, None)) is not None:
        figures["importance"] = (importance * acted, acted)
    if (synchrony := episodes.get(keys.SYNCHRONY, None)) is not None:
        figures["true_reports"] = figures["send_rate"]
        paid, steps = (synchrony * acted).sum((0, 1)), acted.sum((0, 1))
        figures |= {f"synchrony/{i}": (paid[i], steps[i]) for i in range(len(paid))}
    liar = episodes.get(keys.LIAR, None)
    if liar is not None:
        earned = (episodes[keys.after(keys.REWARD)] * valid.unsqueeze(-1)).sum(1)
        for name, member in {"honest": ~liar, "liar": liar}.items():
            figures[f"{name}_return"] = (earned * member[:, 0], member[:, 0])
        figures["honest_send_rate"] = (figures["send_rate"][0] * ~liar, acted & ~liar)
    if (trust := episodes.get(keys.TRUST, None)) is not None:
        liar = silence if liar is None else liar
        judged = acted & ~liar & acted.mT & ~is_own(trust)
        figures["trust"] = (trust * (judged & ~liar.mT), judged & ~liar.mT)
        if keys.LIAR in episodes.keys(True):
            figures["trust_in_liars"] = (trust * (judged & liar.mT), judged & liar.mT)
        given, judges = (trust * judged).sum((0, 1, 2)), judged.sum((0, 1, 2))
        figures |= {f"trust/{i}": (given[i], judges[i]) for i in range(len(given))}
    return figures
