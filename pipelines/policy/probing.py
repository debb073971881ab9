"""Acting with a fast-gradient-sign liar, which tries out each step before it speaks."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from commrl.components.heads import ILLEGAL
from commrl.components.liars import GradientLiar, is_liar
from commrl.core import keys
from commrl.core.devices import same_draws
from commrl.core.keys import Key
from commrl.pipelines.policy.graph import Node
from commrl.pipelines.policy.policy import Policy, State


class ProbingPolicy(Policy):
    """A policy whose liar sees all weights, inputs and draws, and attacks the best actions."""

    def _step(self, nodes: list[Node], tensordict: TensorDictBase, state: State) -> dict[Key, Any]:
        liar = next(module for module in self.modules() if isinstance(module, GradientLiar))
        alive = tensordict[keys.ALIVE]
        probes: list[Tensor] = []
        trial = self.graph.sources([self.head], replay=False, across_steps=False)
        with same_draws(alive.device), torch.inference_mode(False), torch.enable_grad():
            liar.probes = probes
            # Autograd refuses tensors that were made in inference mode.
            given = {key: tensordict[key] for key in (keys.IS_INIT, *self.graph.inputs.values())}
            copies = [{key: value.clone() for key, value in x.items()} for x in (given, state)]
            scores = super()._step(trial, *copies)[self.head]
            harm = (_regret(scores) * (alive.clone() & ~is_liar(scores, liar.slots))).sum()
            gradients = torch.autograd.grad(harm, probes, materialize_grads=True)
        liar.probes, liar.signs = None, [gradient.sign() for gradient in gradients]
        return super()._step(nodes, tensordict, state)


def _regret(scores: Tensor) -> Tensor:
    """How far the other actions stand above the best one, [*B, N, 1]."""
    best, index = scores.max(-1, keepdim=True)
    return scores.scatter(-1, index, ILLEGAL).logsumexp(-1, keepdim=True) - best
