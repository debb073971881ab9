"""A graph run over collected steps, looping over time only where state feeds the next step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from commrl.core import keys, products
from commrl.core.devices import on_host
from commrl.core.keys import Key
from commrl.pipelines.policy.graph import Graph, Node, run
from commrl.pipelines.policy.living import ROWS, is_living
from commrl.pipelines.policy.packing import Packing


class Unroll:
    """A plan for computing `wanted`: the nodes to run before, inside and after the time loop."""

    def __init__(self, graph: Graph, wanted: Sequence[Key], *, replay: bool) -> None:
        self.nodes = nodes = graph.sources(wanted, replay=replay, across_steps=True)
        read = dict.fromkeys([*wanted, *(slot for node in nodes for slot in node.reads)])
        self.carried = {slot: key for slot, key in graph.carried.items() if slot in read}
        self.widths = graph.widths
        self._widest = max((products.widest(node.module) for node in nodes), default=0)
        feeds_state = graph.sources(self.carried.values(), replay=replay, across_steps=False)

        recurrent = dict.fromkeys(self.carried)
        self.before: list[Node] = []
        self.loop: list[Node] = []
        self.after: list[Node] = []
        for node in nodes:
            if not any(slot in recurrent for slot in node.reads):
                self.before.append(node)
                continue
            recurrent.update(dict.fromkeys(node.writes))
            (self.loop if node in feeds_state else self.after).append(node)

        written = {slot for node in nodes for slot in node.writes} | set(self.carried)
        needed = dict.fromkeys([*read, *self.carried.values()])
        self.given = {s: graph.inputs.get(s, s) for s in needed if s not in written | {ROWS}}
        self.sparse = ROWS in needed
        looped = [*(slot for node in self.loop for slot in node.reads), *self.carried.values()]
        self.sliced = [slot for slot in dict.fromkeys(looped) if slot not in recurrent]
        later = dict.fromkeys([*wanted, *(slot for node in self.after for slot in node.reads)])
        in_loop = {slot for node in self.loop for slot in node.writes} | set(self.carried)
        self.gathered = [slot for slot in later if slot in in_loop]

    def __call__(self, packing: Packing, cut: int | None = None) -> dict[Key, Any]:
        """Packed values by slot. The state is detached every `cut` steps."""
        values = {slot: packing[key] for slot, key in self.given.items()}
        is_init = packing[keys.IS_INIT]
        if self.sparse:
            values[ROWS], rows, counts = packing.living
        size = is_init.numel() * self._widest
        with products.for_size(size, is_init.device):
            run(self.before, values, packing[keys.VALID])
        if self.carried:
            steps = {s: values[s].split(packing.sizes) for s in self.sliced if not is_living(s)}
            if self.sparse:
                steps |= {s: values[s].split(counts) for s in self.sliced if is_living(s)}
                steps[ROWS] = rows.split(counts)
            with products.for_size(size // len(packing.sizes), is_init.device):
                values |= self._loop(steps, packing, cut)
        with products.for_size(size, is_init.device):
            run(self.after, values, packing[keys.VALID])
        return values

    def _loop(self, steps: dict[Key, Any], packing: Packing, cut: int | None) -> dict[Key, Tensor]:
        is_init, sizes = packing[keys.IS_INIT], packing.sizes
        starts = is_init.split(sizes)
        restarts = not on_host(is_init.device) or bool(is_init[sizes[0] :].any())
        state = {s: packing.first_state(key, self.widths[s]) for s, key in self.carried.items()}
        history: dict[Key, list[Tensor]] = {slot: [] for slot in self.gathered}
        for time, size in enumerate(sizes):
            if time and size < sizes[time - 1]:
                state = {slot: value[:size] for slot, value in state.items()}
            if cut and time % cut == 0:
                state = {slot: value.detach() for slot, value in state.items()}
            if restarts or not time:
                state = {slot: value.masked_fill(starts[time], 0) for slot, value in state.items()}
            step = state | {slot: pieces[time] for slot, pieces in steps.items()}
            run(self.loop, step)
            state = {slot: step[key] for slot, key in self.carried.items()}
            for slot, pieces in history.items():
                pieces.append(step[slot])
        return {slot: torch.cat(pieces) for slot, pieces in history.items()}
