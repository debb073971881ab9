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
from commrl.pipelines.policy.packing import is_window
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
        measured = _of_steps(episodes)
        if not is_window(episodes) or episodes[keys.ENDED].any():
            measured = _of_episodes(episodes) | measured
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
        means = {name: means[name] for name in HEADLINE if name in means} | means
        return means if means.pop(SCORED, 1) else means | {"success": None}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.totals)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.totals = dict(state)


def returns(episodes: TensorDictBase) -> Tensor:
    """For each episode that ended: its rewards, summed over its steps and averaged over slots."""
    if is_window(episodes):
        return earnings(episodes).mean((1, 2))
    return (episodes[keys.after(keys.REWARD)].mean(-2) * episodes[keys.VALID]).sum((1, 2))


def earnings(episodes: TensorDictBase) -> Tensor:
    """For each episode that ended, each agent's summed reward: `[episodes, N, 1]`."""
    if is_window(episodes):
        return episodes[keys.EARNED][episodes[keys.ENDED].squeeze(-1)]
    return (episodes[keys.after(keys.REWARD)] * episodes[keys.VALID].unsqueeze(-1)).sum(1)


def judged_return(scores: Mapping[str, Any]) -> float:
    """The return that a run is judged by: with liars, that of the honest agents alone."""
    return scores.get("honest_return", scores["return"])


def _of_episodes(episodes: TensorDictBase) -> dict[str, tuple[Tensor, Tensor]]:
    """For each figure, two tensors whose sums are its numerator and its denominator."""
    valid = episodes[keys.VALID]
    if is_window(episodes):
        last = episodes[keys.ENDED].squeeze(-1).nonzero(as_tuple=True)
        length = episodes[keys.LENGTH][last]
    else:
        last = (torch.arange(len(valid), device=valid.device), length := valid.sum((1, 2)))
    earned, each = earnings(episodes), torch.ones_like(length)
    figures = {
        "return": (returns(episodes), each),
        "success": (episodes[keys.SUCCESS][last], each),
        "length": (length, each),
    }
    if (teams := int(episodes[keys.TEAM][0, 0].max()) + 1) > 1:
        by_team = team_means(earned, members(episodes, teams))
        figures |= {f"team_return/{i}": (by_team[:, i], each) for i in range(teams)}
    for name, value in episodes.get(keys.STATS, {}).items():
        figures[name] = (value[last], each)
    for name, value in episodes.get(keys.FIGURES, {}).items():
        figures[name] = (value[last].nan_to_num(), ~value[last].isnan())
    if (liar := episodes.get(keys.LIAR, None)) is not None:
        for name, member in {"honest": ~liar[last], "liar": liar[last]}.items():
            figures[f"{name}_return"] = (earned * member, member)
    return figures


def _of_steps(episodes: TensorDictBase) -> dict[str, tuple[Tensor, Tensor]]:
    acted = acting_mask(episodes)
    silence = torch.zeros_like(acted)
    figures = {
        "send_rate": (episodes.get(keys.SEND_RATE, silence) * acted, acted),
        "bits_per_step": (episodes.get(keys.BITS, silence) * acted, episodes[keys.VALID]),
    }
    if (importance := episodes.get(keys.IMPORTANCE, None)) is not None:
        figures["importance"] = (importance * acted, acted)
    if (synchrony := episodes.get(keys.SYNCHRONY, None)) is not None:
        figures["true_reports"] = figures["send_rate"]
        total_synchrony, steps = (synchrony * acted).sum((0, 1)), acted.sum((0, 1))
        figures |= {
            f"synchrony/{i}": (total_synchrony[i], steps[i]) for i in range(len(total_synchrony))
        }
    liar = episodes.get(keys.LIAR, None)
    if liar is not None:
        figures["honest_send_rate"] = (figures["send_rate"][0] * ~liar, acted & ~liar)
        if synchrony is not None:
            figures["liar_synchrony"] = (synchrony * (acted & liar), acted & liar)
    if (trust := episodes.get(keys.TRUST, None)) is not None:
        liar = silence if liar is None else liar
        judged = acted & ~liar & acted.mT & ~is_own(trust)
        figures["trust"] = (trust * (judged & ~liar.mT), judged & ~liar.mT)
        if keys.LIAR in episodes.keys(True):
            figures["trust_in_liars"] = (trust * (judged & liar.mT), judged & liar.mT)
        given, judges = (trust * judged).sum((0, 1, 2)), judged.sum((0, 1, 2))
        figures |= {f"trust/{i}": (given[i], judges[i]) for i in range(len(given))}
    return figures
