"""SOAP (Vyas et al., 2024): Adam along the eigenvectors of each matrix's gradients.

Muon takes a full step in every direction, so in the steepest it swings back and forth. PPO's
clipping then outweighs the gradient there, and a policy can get worse for hundreds of updates.
Here a direction whose gradient keeps changing sign gets a small step.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

MOMENTUM, SMOOTHING = 0.9, 0.95
# Added to each direction's mean square, as a share of their mean. Without it, rounding errors
# would move weights whose inputs never vary.
DAMPING = 1e-6
REFRESH_EVERY = 4  # steps
LONGEST = 512  # a longer side keeps its own axes, since finding others costs its cube


class Soap(Optimizer):
    """For matrices, and stacks of them. Call `refresh` between steps, outside any CUDA graph."""

    def __init__(self, matrices: list[torch.nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "refreshes": 0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weights in group["params"]:
            if (gradient := weights.grad) is None:
                continue
            state = self.state[weights]
            if not state:
                state.update(_first_state(weights))
            for side, lines in (("rows", gradient), ("columns", gradient.mT)):
                if side in state:
                    state[side]["covariance"].lerp_(lines @ lines.mT, 1 - SMOOTHING)
            count = state["step"].add_(1)
            momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM) / (1 - MOMENTUM**count)
            now, momentum = _rotated(torch.stack([gradient, momentum]), state)
            square = state["square"].lerp_(now.square(), 1 - SMOOTHING) / (1 - SMOOTHING**count)
            # Just after a refresh, a direction may hold more momentum than its old squares allow.
            square = square.maximum(momentum.square()) + DAMPING * square.mean((-2, -1), True)
            update = _rotated(momentum * square.clamp_(min=1e-30).rsqrt_(), state, back=True)
            weights.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.mul_(group["lr"]))

    @torch.no_grad()
    def refresh(self) -> None:
        """Move each basis towards the eigenvectors: after the first steps, then after every few."""
        (group,) = self.param_groups
        group["refreshes"] += 1
        if group["refreshes"] > REFRESH_EVERY and group["refreshes"] % REFRESH_EVERY:
            return
        for state in self.state.values():
            for side, axis in (("rows", -2), ("columns", -1)):
                if side not in state:
                    continue
                basis = state[side]["basis"]
                stretched = state[side]["covariance"] @ basis
                order = (basis * stretched).sum(-2).argsort(dim=-1, descending=True, stable=True)
                basis.copy_(torch.linalg.qr(stretched.take_along_dim(order[..., None, :], -1)).Q)
                square = state["square"].movedim(axis, -1)
                square.copy_(square.take_along_dim(order[..., None, :], -1))


def _first_state(weights: Tensor) -> dict[str, Any]:
    state: dict[str, Any] = {name: torch.zeros_like(weights) for name in ("momentum", "square")}
    for side, size in zip(("rows", "columns"), weights.shape[-2:], strict=True):
        if 1 < size <= LONGEST:
            zeros = weights.new_zeros(*weights.shape[:-2], size, size)
            state[side] = {"covariance": zeros, "basis": zeros + torch.eye(size).to(zeros)}
    return state | {"step": weights.new_zeros(())}


def _rotated(values: Tensor, state: dict[str, Any], back: bool = False) -> Tensor:
    """`values` in the two bases or, if `back`, out of them."""
    if "rows" in state:
        basis = state["rows"]["basis"]
        values = (basis if back else basis.mT) @ values
    if "columns" in state:
        basis = state["columns"]["basis"]
        values = values @ (basis.mT if back else basis)
    return values
