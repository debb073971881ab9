"""One gradient step."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torch.optim import Adam, AdamW, Muon, Optimizer, RMSprop

from commrl.components import Part
from commrl.core.compiling import say_once
from commrl.core.errors import DivergedError
from commrl.pipelines.config.sections import Optim
from commrl.pipelines.policy.graph import is_ours
from commrl.pipelines.policy.teams import TeamCopies


class Updater:
    """The optimisers of a loss module.

    A part with `optimizer_options` has its own, clipped apart, so neither objective scales the
    other's step. Each team's gradient is clipped apart too.
    """

    def __init__(self, loss: nn.Module, settings: Optim) -> None:
        self.settings = settings
        parts = (module for module in loss.modules() if isinstance(module, Part))
        self._unproven = [part for part in parts if _trainable(part) and not is_ours(part)]
        apart = [
            (trainable, options)
            for module in loss.modules()
            if (options := getattr(module, "optimizer_options", None))
            and (trainable := _trainable(module))
        ]
        taken = {parameter for parameters, _ in apart for parameter in parameters}
        rest = [parameter for parameter in _trainable(loss) if parameter not in taken]
        # Each list of parameters is clipped as one.
        team = {
            parameter: number
            for module in loss.modules()
            if isinstance(module, TeamCopies)
            for number, copy in enumerate(module)
            for parameter in copy.parameters()
        }
        teams = [[p for p in rest if team.get(p, 0) == n] for n in sorted({0, *team.values()})]
        self._groups = [*teams, *(parameters for parameters, _ in apart)]
        self._scheduled = _optimizers(rest, settings)
        self.optimizers: list[Optimizer] = [
            *self._scheduled,
            *(AdamW(parameters, fused=True, **options) for parameters, options in apart),
        ]

    def set_progress(self, progress: float) -> None:
        """Lower the learner's rate over the second half of the schedule."""
        fallen = max(0.0, 2 * progress - 1) * (1 - self.settings.final_lr_share)
        for optimizer in self._scheduled:
            optimizer.param_groups[0]["lr"] = self.settings.lr * (1 - fallen)

    def step(self, losses: TensorDictBase) -> dict[str, float]:
        """Minimise the sum of the `loss_*` entries; return all entries and the gradient's norm.

        If any is not finite, raise before a weight changes.
        """
        terms = dict(losses.items())
        torch.stack([v for name, v in terms.items() if name.startswith("loss")]).sum().backward()
        while self._unproven:
            part = self._unproven.pop()
            if not any(
                weight.grad is not None and weight.grad.any() for weight in part.parameters()
            ):
                say_once(f"{type(part).__name__}'s weights got no gradient, so it may never learn")
        for index, group in enumerate(self._groups):
            terms[f"grad_norm_{index}" if index else "grad_norm"] = nn.utils.clip_grad_norm_(
                group, self.settings.clip, foreach=True
            )
        figures = dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True))
        for name, figure in figures.items():
            if not math.isfinite(figure):
                raise DivergedError(f"training diverged: {name} is {figure}")
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return figures

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def _optimizers(parameters: list[nn.Parameter], settings: Optim) -> list[Optimizer]:
    if settings.kind == "rmsprop":
        return [RMSprop(parameters, settings.lr, settings.smoothing, settings.eps, foreach=True)]
    # Muon is for matrices; biases and thin output layers stay with Adam.
    matrices = [
        p for p in parameters if settings.kind == "muon" and p.ndim == 2 and min(p.shape) >= 8
    ]
    taken = set(matrices)
    adam = Adam(
        [p for p in parameters if p not in taken], settings.lr, eps=settings.eps, fused=True
    )
    if not matrices:
        return [adam]
    options: dict[str, Any] = {"momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    return [adam, Muon(matrices, settings.lr, settings.weight_decay, **options)]


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
