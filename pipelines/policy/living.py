"""A graph that leaves out dead agents and empty slots wherever a part treats each agent alone.

Such parts run on the living agents' rows, [rows, 1, width]. Nodes that move a value between that
form and [steps, N, width] stand on either side, and a plan drops those that it does not need.
"""

import copy
from dataclasses import replace

from torch import Tensor

from commrl.core import keys
from commrl.core.compact import Observation
from commrl.core.keys import Key
from commrl.pipelines.policy.graph import Graph, Node

LIVING = "living"
ROWS = (LIVING, "rows")  # where the living are among all steps × N


def is_living(slot: Key) -> bool:
    return keys.path(slot)[0] == LIVING


def living_only(graph: Graph) -> Graph:
    """The same computation for the living. What it writes for the dead is zeros."""
    nodes: list[Node] = []
    present: set[Key] = set()
    for node in graph.nodes:
        if node.replayed or not getattr(node.module, "per_agent", False):
            nodes.append(node)
            continue
        for slot in node.reads:
            if slot not in present:
                nodes.append(Node(node.module, _gather, (slot, ROWS), (_living(slot),), False))
        reads, writes = (tuple(map(_living, slots)) for slots in (node.reads, node.writes))
        nodes.append(replace(node, reads=reads, writes=writes))
        for slot in node.writes:
            needs = (_living(slot), ROWS, graph.alive)
            nodes.append(Node(node.module, _spread, needs, (slot,), False))
        present.update(node.reads, node.writes)
    sparse = copy.copy(graph)
    sparse.nodes = nodes
    return sparse


def _living(slot: Key) -> Key:
    return (LIVING, *keys.path(slot))


def _gather(value: Observation, rows: Tensor) -> Observation:
    if isinstance(value, Tensor):
        return value.flatten(0, 1).index_select(0, rows).unsqueeze(1)
    return value.apply(lambda leaf: _gather(leaf, rows), batch_size=[len(rows)])


def _spread(value: Tensor, rows: Tensor, alive: Tensor) -> Tensor:
    spread = value.new_zeros(alive.numel(), *value.shape[2:]).index_copy_(0, rows, value.squeeze(1))
    return spread.unflatten(0, alive.shape[:2])
