"""Muon (Jordan et al., 2024): momentum, with each matrix's step made nearly orthogonal.

torch's own takes no stack of matrices, which is how agents keep separate weights. It also always
multiplies in bfloat16, which takes 10 to 50 times as long on a processor that must emulate it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from commrl.core.products import has_bfloat16

MOMENTUM = 0.9
WIDE = 128  # from this many rows and columns, bfloat16 is faster if the hardware has it
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the quintic that pushes singular values towards 1
ITERATIONS = 5


def is_matrix(weights: Tensor) -> bool:
    """Whether Muon should train this matrix, or stack of them. Thin ones are left to Adam."""
    return weights.ndim in (2, 3) and min(weights.shape[-2:]) >= 8


def orthogonalised(stack: Tensor) -> Tensor:
    """Bring the singular values of each matrix in `[count, rows, columns]` near 1."""
    if stack.shape[1] > stack.shape[2]:
        return orthogonalised(stack.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    x = stack / torch.linalg.matrix_norm(stack, keepdim=True).clamp(min=1e-7)
    if x.shape[1] >= WIDE and (x.is_cuda or (x.is_cpu and has_bfloat16())):
        x = x.bfloat16()
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(Optimizer):
    """Its steps have about the size of Adam's, so that the two share a learning rate."""

    def __init__(self, matrices: list[torch.nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weights in (weights for weights in group["params"] if weights.grad is not None):
            state, shape = self.state[weights], weights.shape[-2:]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(weights)
            momentum = state["momentum_buffer"].lerp_(weights.grad, 1 - MOMENTUM)
            nesterov = weights.grad.lerp(momentum, MOMENTUM)
            update = orthogonalised(nesterov.reshape(-1, *shape)).reshape(weights.shape)
            weights.mul_(1 - group["lr"] * group["weight_decay"])
            weights.sub_(update.to(weights.dtype).mul_(0.2 * max(shape) ** 0.5 * group["lr"]))
