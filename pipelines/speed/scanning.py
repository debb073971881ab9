"""A compiled step looped over time, forward and backward, without autograd's overhead per step."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from commrl.core.internals import add_each
from commrl.pipelines.speed.fusing import Fused


@dataclass(frozen=True)
class Scan:
    """A step maps the state and a piece of each input to the next state and its outputs."""

    state: Sequence[Tensor]  # as the first step reads it
    splits: Sequence[list[int]]  # for each input, its rows at each time
    sizes: list[int]  # the state's rows, which never grow
    outputs: Sequence[list[int]]  # and each output's
    contexts: Sequence[AbstractContextManager[None]]  # to run each time's step in
    cut: int | None = None  # gradients stop every this many steps

    def __call__(self, step: Fused, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The outputs of all times, end to end."""
        return _Scan.apply(self, step, *(x.contiguous() for x in inputs), *step.weights)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scan: Scan, step: Fused, *tensors: Tensor) -> tuple[Tensor, ...]:
        pieces = [x.detach().split(split) for split, x in zip(scan.splits, tensors, strict=False)]
        state, history, ctx.kept, learns = scan.state, [], [], any(ctx.needs_input_grad)
        carried, made, before = len(state), len(state) + len(scan.outputs), scan.sizes[0]
        for size, context, *now in zip(scan.sizes, scan.contexts, *pieces, strict=True):
            inputs = [*(state if size == before else (x[:size] for x in state)), *now]
            with context:
                results = step.forward(inputs)
            state, before = results[:carried], size
            history.append(results[carried:made])
            if learns:
                ctx.kept.append((inputs, results[made:]))
        ctx.scan, ctx.step = scan, step
        return tuple(map(torch.cat, zip(*history, strict=True)))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        scan, needs = ctx.scan, ctx.needs_input_grad[2:]
        carried, given = len(scan.state), sum(needs[: len(scan.splits)])
        wanted = tuple(i for i, needed in enumerate([*[True] * carried, *needs]) if needed)
        pieces = [x.contiguous().split(rows) for x, rows in zip(grads, scan.outputs, strict=True)]
        later: Sequence[Tensor] = []
        totals: list[Tensor] = []
        history, after = [], 0
        for time, size in reversed(list(enumerate(scan.sizes))):
            if not after or (scan.cut and (time + 1) % scan.cut == 0):
                later = [torch.zeros_like(first[:size]) for first in scan.state]
            elif size > after:
                later = [pad(grad, [0, 0, 0, 0, 0, size - after]) for grad in later]
            own, after = [*later, *(piece[time] for piece in pieces)], size
            with scan.contexts[time]:
                found = ctx.step.backward(*ctx.kept[time], own, wanted)
            later, of_weights = found[:carried], found[carried + given :]
            history.append(found[carried : carried + given])
            if totals:
                add_each(totals, of_weights)
            totals = totals or of_weights
        results = iter([*map(torch.cat, zip(*history[::-1], strict=True)), *totals])
        return None, None, *(next(results) if needed else None for needed in needs)
