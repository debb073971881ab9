"""Which parts run the same operations at every call, so that a recording can stand in for them."""

import pickle
import random
from typing import Any

import numpy as np
import torch
from torch import nn

from commrl.core.devices import same_draws
from commrl.core.errors import say_once
from commrl.core.internals import has_hooks, tree_leaves
from commrl.core.keys import Key
from commrl.pipelines.policy.graph import Graph, Node, is_ours, name_of
from commrl.pipelines.policy.policy import Policy
from commrl.pipelines.speed.watching import attributes, memory_of, watching

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class Steadiness:
    """Finds the `unsteady` parts. Once found, a part stays uncompiled, and the run says why."""

    def __init__(self) -> None:
        self.unsteady: set[nn.Module] = set()
        self._graph: Graph | None = None
        self._example: dict[Key, Any] = {}
        self._nodes: dict[nn.Module, Node] = {}
        self._seen: dict[nn.Module, Any] = {}

    def review(self, policy: Policy, step: Any, index: Any = slice(None)) -> bool:
        """Whether anything has changed since the last review. `step[index]` shows a batch."""
        changed, graph = policy.graph is not self._graph, policy.graph
        if changed:
            self._graph, self._example = graph, policy.example(step, index)
            self._nodes, self._seen = {node.module: node for node in graph.nodes}, {}
        for module, node in self._nodes.items():
            if module not in self.unsteady and (reason := self._fault(node)):
                say_once(f"{name_of(module)} runs uncompiled, which is slower: it {reason}")
                self.unsteady.add(module)
                changed = True
        return changed

    def _fault(self, node: Node) -> str:
        module, facts = node.module, attributes(node.module)
        if any(map(has_hooks, module.modules())):
            return "has hooks"
        if not is_ours(module):
            inputs = [self._example[slot] for slot in node.reads]
            generators = _other_generators()
            device = next(iter(self._example.values())).device
            plain = torch.inference_mode(False)
            with same_draws(device), plain, torch.no_grad(), watching() as watch:
                node.function(*inputs)
            if watch.reads:
                return f"reads a tensor's values in Python ({watch.reads[0].strip('_')})"
            held = (x for inner in module.modules() for x in vars(inner).values())
            if generators != _other_generators() or any(isinstance(x, _GENERATORS) for x in held):
                return "draws from a generator other than torch's"
            if watch.before or facts != attributes(module):
                return "changes something as it runs"
            given = [*_tensors(inputs), *module.parameters(), *module.buffers()]
            known = set(map(memory_of, given))
            constants = [x for x in watch.outside if memory_of(x) not in known]
            facts += [repr(watch.operations), *(x.numpy(force=True).tobytes() for x in constants)]
        if self._seen.setdefault(module, facts) != facts:
            return "depends on a Python value that has changed; a buffer would serve"
        return ""


def _tensors(inputs: list[Any]) -> list[Any]:
    return tree_leaves([x if isinstance(x, torch.Tensor) else x.to_dict() for x in inputs])


def _other_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
