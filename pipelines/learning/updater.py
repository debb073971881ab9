"""One gradient step."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer, RMSprop

from commrl.components import Part
from commrl.core.devices import on_host
from commrl.core.errors import DivergedError, say_once
from commrl.pipelines.config.sections import Optim
from commrl.pipelines.learning.episodes import from_state, to_state
from commrl.pipelines.learning.muon import Muon, is_matrix
from commrl.pipelines.learning.soap import Soap
from commrl.pipelines.policy.graph import is_ours
from commrl.pipelines.policy.policy import FIRST_ROW
from commrl.pipelines.policy.teams import TeamCopies
from commrl.pipelines.speed.capture import Captured
from commrl.pipelines.speed.steadiness import Steadiness
from commrl.pipelines.speed.watching import attributes


class Updater:
    """Takes gradient steps on a loss module, and owns its optimisers.

    A part with `optimizer_options` has its own AdamW, and its gradient is clipped separately, so
    that neither objective scales the other's step. So is each team's gradient.

    Args:
        loss: A module that maps a batch to named scalars, such as `MAPPOLoss`. All of its
            trainable parameters are optimised, the policy's among them.
        settings: `config.optim`, for the optimiser, its learning rate and the clipping.
    """

    def __init__(self, loss: nn.Module, settings: Optim) -> None:
        self.settings, self._loss = settings, loss
        self.lr_scale = 1.0  # for a warm-up; the next `set_progress` applies it
        parts = (module for module in loss.modules() if isinstance(module, Part))
        self._unchecked = [part for part in parts if _trainable(part) and not is_ours(part)]
        separate = [
            (trainable, options)
            for module in loss.modules()
            if (options := getattr(module, "optimizer_options", None))
            and (trainable := _trainable(module))
        ]
        taken = {parameter for parameters, _ in separate for parameter in parameters}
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
        self._groups = [*teams, *(parameters for parameters, _ in separate)]
        self._learned = rest
        self._scheduled = _optimizers(rest, _biases(loss), settings)
        self.optimizers: list[Optimizer] = [
            *self._scheduled,
            *(AdamW(parameters, fused=True, **options) for parameters, options in separate),
        ]
        self._steadiness, self._captured = Steadiness(), Captured("Updating", self._on_device)
        self._keep_on_device()

    def _keep_on_device(self) -> None:
        """Keep rates and step counts as tensors on a GPU, so that a CUDA graph sees them change."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                device = group["params"][0].device
                on_device, rate = not on_host(device), float(group["lr"])
                group["lr"] = torch.tensor(rate, device=device) if on_device else rate
                if "capturable" in group:
                    group["capturable"] = on_device
                for state in filter(None, map(optimizer.state.get, group["params"])):
                    if "step" in state:
                        state["step"] = state["step"].to(device)

    def set_progress(self, progress: float) -> None:
        """Lower the learning rate linearly as `progress` goes from 0.5 to 1."""
        fallen = max(0.0, 2 * progress - 1) * (1 - self.settings.final_lr_share)
        for group in (optimizer.param_groups[0] for optimizer in self._scheduled):
            rate = self.settings.lr * (1 - fallen) * self.lr_scale
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def update(self, batch: TensorDictBase) -> Mapping[str, float]:
        """Take a step on a batch `[B, T + 1]`: `step(loss(batch))`, as a CUDA graph on a GPU.

        A graph's figures are read, and checked, only when one of them is first asked for.
        """
        policy: Any = getattr(self._loss, "policy", None)
        if policy is not None and policy.captures and self._captured.active:
            policy.refresh(batch, FIRST_ROW)
            self._steadiness.review(policy, batch, FIRST_ROW)
            if not self._steadiness.unsteady:
                fixed = [policy.graph, policy.fusion, attributes(self._loss)]
                figures = PendingFigures(self._captured(to_state(batch), fixed))
                self._between_steps()
                return figures
        return self.step(self._loss(batch))

    def step(self, losses: TensorDictBase) -> dict[str, float]:
        """Take a step on the sum of the `loss_*` entries. Return all entries and `grad_norm`.

        Raises:
            DivergedError: If any is not finite. No weight has then changed.
        """
        figures = _finite(self._gradients(losses))
        self._descend()
        self._between_steps()
        return figures

    def _on_device(self, batch: dict[Any, Tensor]) -> dict[str, Tensor]:
        figures = self._gradients(self._loss(from_state(batch)))
        self._descend()
        return figures

    def _gradients(self, losses: TensorDictBase) -> dict[str, Tensor]:
        terms = dict(losses.items())
        torch.stack([v for name, v in terms.items() if name.startswith("loss")]).sum().backward()
        while self._unchecked:
            part = self._unchecked.pop()
            if not any(
                weight.grad is not None and weight.grad.any() for weight in part.parameters()
            ):
                say_once(f"{type(part).__name__}'s weights got no gradient, so it may never learn")
        for index, group in enumerate(self._groups):
            terms[f"grad_norm_{index}" if index else "grad_norm"] = nn.utils.clip_grad_norm_(
                group, self.settings.clip, foreach=True
            )
        return {name: value.detach() for name, value in terms.items()}

    def _descend(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def _between_steps(self) -> None:
        """Work that only some steps need, which a CUDA graph therefore cannot hold."""
        for optimizer in self._scheduled:
            if isinstance(optimizer, Soap):
                optimizer.refresh()

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = state["optimizers"]
        if any("ns_steps" in saved["param_groups"][0] for saved in stored) or (
            len(stored) < len(self.optimizers)
        ):
            stored = self._from_format_1(stored)
        for optimizer, saved in zip(self.optimizers, stored, strict=True):
            optimizer.load_state_dict(saved)
        self._keep_on_device()

    def _from_format_1(self, stored: list[Any]) -> list[Any]:
        """Regroup format 1's state, in which torch's Muon had 2-D weights and Adam the rest."""
        flat = [p for p in self._learned if p.ndim == 2 and is_matrix(p)]
        held = [[p for p in self._learned if p not in set(flat)], *([flat] if flat else [])]
        states = {
            weights[index]: state
            for weights, saved in zip(held, stored, strict=False)
            for index, state in saved["state"].items()
        }
        moved = [optimizer.state_dict() for optimizer in self._scheduled]
        for optimizer, saved in zip(self._scheduled, moved, strict=True):
            for index, weights in enumerate(_weights(optimizer)):
                state = states.get(weights, {})
                if isinstance(optimizer, Muon) and "exp_avg" in state:
                    state = {"momentum_buffer": state["exp_avg"]}
                if isinstance(optimizer, Muon) or "exp_avg" in state:
                    saved["state"][index] = state
        return moved + stored[len(held) :]


class PendingFigures(Mapping[str, float]):
    """Figures that a GPU may still be computing. Reading one waits for it."""

    def __init__(self, terms: dict[str, Tensor]) -> None:
        self._terms = terms

    @functools.cached_property
    def _figures(self) -> dict[str, float]:
        return _finite(self._terms)

    def __getitem__(self, name: str) -> float:
        return self._figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._terms)

    def __len__(self) -> int:
        return len(self._terms)


def _finite(terms: dict[str, Tensor]) -> dict[str, float]:
    figures = dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True))
    for name, figure in figures.items():
        if not math.isfinite(figure):
            raise DivergedError(f"training diverged: {name} is {figure}")
    return figures


def _optimizers(
    parameters: list[nn.Parameter], vectors: set[nn.Parameter], settings: Optim
) -> list[Optimizer]:
    if settings.kind == "rmsprop":
        return [RMSprop(parameters, settings.lr, settings.smoothing, settings.eps, foreach=True)]
    candidates = [p for p in parameters if p.ndim in (2, 3) and p not in vectors]
    matrices = {"adam": [], "muon": [*filter(is_matrix, candidates)], "soap": candidates}[
        settings.kind
    ]
    taken, kind = set(matrices), Soap if settings.kind == "soap" else Muon
    adam = Adam(
        [p for p in parameters if p not in taken], settings.lr, eps=settings.eps, fused=True
    )
    return [adam, kind(matrices, settings.lr, settings.weight_decay)] if matrices else [adam]


def _biases(loss: nn.Module) -> set[nn.Parameter]:
    """The vectors, which Adam trains. With one row for each agent, they look like matrices."""
    return {p for name, p in loss.named_parameters() if name.endswith(("bias", "log_scale"))}


def _weights(optimizer: Optimizer) -> list[nn.Parameter]:
    return optimizer.param_groups[0]["params"]


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
