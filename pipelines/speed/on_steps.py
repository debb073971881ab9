"""Mixers and critics, which have no state, on all of a batch's steps at once."""

import torch
from torch import Tensor, nn

from commrl.core import products
from commrl.core.internals import has_hooks
from commrl.pipelines.policy import Policy
from commrl.pipelines.policy.graph import is_ours
from commrl.pipelines.policy.packing import rounded_up
from commrl.pipelines.speed.fusing import Fused
from commrl.pipelines.speed.scanning import Scan

BLOCK = 256  # steps in a call: few enough to stay in the cache, and of one shape


class _ReturnsList(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return [self.module(*tensors)]


class OnSteps:
    """Calls a mixer or critic on packed steps. A built-in one is compiled if the policy is."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._fused = policy, dict[nn.Module, Fused]()

    def __call__(self, module: nn.Module, *inputs: Tensor) -> Tensor:
        fusion, count = self._policy.fusion, len(inputs[0])
        fuses = fusion and inputs[0].is_cpu and is_ours(module)
        if not fuses or any(map(has_hooks, module.modules())):
            size = count * inputs[0].shape[1] * products.widest(module)
            with products.for_size(size, inputs[0].device):
                return module(*inputs)
        if module not in self._fused:
            axes = ["steps"] * len(inputs)
            self._fused[module] = Fused(_ReturnsList(module), axes, fusion.facts.dtype)
        sizes = [BLOCK] * (count // BLOCK - 1)
        sizes += [rounded_up(left := count - sum(sizes), 2 * BLOCK + 1)]
        if extra := sizes[-1] - left:
            inputs = tuple(torch.cat([x, x.new_zeros(extra, *x.shape[1:])]) for x in inputs)
        plan = Scan([], [sizes] * len(inputs), sizes, [sizes], [products.OneDNN()] * len(sizes))
        return plan(self._fused[module], inputs)[0][:count]
