"""A graph that leaves out dead agents and empty slots wherever a part treats each agent alone.

Such parts run on the living agents' rows, `[rows, 1, width]`. Nodes on either side convert from
and to `[steps, N, width]`, and a plan drops those that it does not need.
"""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from commrl.core import keys
from commrl.core.compact import Observation
from commrl.core.keys import Key
from commrl.pipelines.policy.graph import Graph, Node

LIVING = "living"
ROWS = (LIVING, "rows")  # where the living are among all steps × N


def is_living(slot: Key) -> bool:
    return keys.path(slot)[0] == LIVING


def living_only(graph: Graph, dense: Collection[Node] = ()) -> Graph:
    """`graph`, but its `per_agent` nodes, except `dense`, skip the dead and write zeros."""
    nodes: list[Node] = []
    present: set[Key] = set()
    for node in graph.nodes:
        alone = getattr(node.module, "per_agent", False)
        if node.replayed or node.in_learning or node in dense or not alone:
            nodes.append(node)
            continue
        for slot in node.reads:
            if slot not in present:
                nodes.append(Node(node.module, _gather, (slot, ROWS), (living(slot),), False))
        reads, writes = (tuple(map(living, slots)) for slots in (node.reads, node.writes))
        nodes.append(replace(node, reads=reads, writes=writes))
        for slot in node.writes:
            needs = (living(slot), ROWS, graph.alive)
            nodes.append(Node(node.module, _spread, needs, (slot,), False))
        present.update(node.reads, node.writes)
    sparse = copy.copy(graph)
    sparse.nodes = nodes
    return sparse


def living(slot: Key) -> Key:
    return (LIVING, *keys.path(slot))


def _gather(value: Observation, rows: Tensor) -> Observation:
    if isinstance(value, Tensor):
        return _Gather.apply(value, rows) if value.requires_grad else _rows_of(value, rows)
    return value.apply(lambda leaf: _gather(leaf, rows), batch_size=[len(rows)])


def _rows_of(value: Tensor, rows: Tensor) -> Tensor:
    return value.flatten(0, 1).index_select(0, rows).unsqueeze(1)


def _spread(value: Tensor, rows: Tensor, alive: Tensor) -> Tensor:
    return _spread_over(value, rows, *alive.shape[:2])


def _spread_over(value: Tensor, rows: Tensor, steps: int, agents: int) -> Tensor:
    spread = value.new_zeros(steps * agents, *value.shape[2:]).index_copy_(
        0, rows, value.squeeze(1)
    )
    return spread.unflatten(0, (steps, agents))


class _Gather(torch.autograd.Function):
    """Select rows. None occurs twice, so the backward pass can copy where torch would add."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, value.shape
        return _rows_of(value, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _spread_over(grad, ctx.rows, *ctx.shape[:2]), None
