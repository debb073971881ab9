"""A chain of modules as a data-flow graph, so that each pass runs only what it needs.

A key may be written many times in a step, once per round for example. Each write gets a *slot*:
the last is the key itself, and earlier ones are numbered, as in `agents/sent.1`. Slot 0 is the
value that the key has as the step begins.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn

from commrl.components.losses import Loss
from commrl.components.part import Part, as_tuple
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.core.internals import has_hooks, hooks_of
from commrl.core.keys import Key
from commrl.pipelines.policy import draws

# What a policy may read from a task. The global state is not here: it is for training only.
TASK_KEYS = (
    keys.OBSERVATION,
    keys.ACTION_MASK,
    keys.ALIVE,
    keys.IS_INIT,
    keys.TEAM,
    keys.POSITION,
    keys.LINKED,
)
OUR_PACKAGES = ("commrl.components", "commrl.pipelines")
_PLAIN = (nn.Linear, nn.ReLU, nn.Sequential, nn.ModuleList)


@dataclass(eq=False)
class Node:
    """One call of one module."""

    module: TensorDictModuleBase
    function: Callable[..., Any]
    reads: tuple[Key, ...]
    writes: tuple[Key, ...]
    replayed: bool
    in_learning: Node | None = None  # the same call, but fed the draws stored in acting

    @functools.cached_property
    def pools_steps(self) -> bool:
        pools = any(getattr(module, "pools_steps", False) for module in self.module.modules())
        return pools and keys.ALIVE in self.reads


def run(nodes: Iterable[Node], values: dict[Key, Any], valid: Tensor | None = None) -> None:
    """Run `nodes` in order, adding their outputs to `values`.

    On a collection, a part that `pools_steps` sees nobody alive where `valid` is False.
    """
    for node in nodes:
        given = values
        if valid is not None and node.pools_steps:
            given = values | {keys.ALIVE: values[keys.ALIVE] & valid.unsqueeze(-1)}
        outputs = node.function(*[given[slot] for slot in node.reads])
        values.update(zip(node.writes, as_tuple(outputs), strict=True))


class Graph:
    """The nodes of one step. Building it checks that every key read has a source.

    What the `drawing` modules draw is stored with each step.
    """

    def __init__(
        self, modules: Sequence[TensorDictModuleBase], drawing: Collection[nn.Module] = ()
    ) -> None:
        found = list(leaves(modules, with_hooks=True))
        self.losses = list(dict.fromkeys(m for m in found if isinstance(m, Loss)))
        chain = [module for module in found if not isinstance(module, Loss)]
        writes = Counter(key for module in chain for key in module.out_keys)
        pools = [key for key in (*keys.SUMMED, *keys.AVERAGED) if writes[key] > 1]
        writes.update(pools)
        widths = {k: w for module in chain for k, w in getattr(module, "carries", {}).items()}
        version: Counter[Key] = Counter()

        def slot(key: Key, number: int) -> Key:
            *group, last = keys.path(key)
            return key if number == writes[key] else (*group, f"{last}.{number}")

        self.nodes: list[Node] = []
        self.alive = slot(keys.ALIVE, 0)
        self.inputs: dict[Key, Key] = {self.alive: keys.ALIVE}  # slot: task key
        self.carried: dict[Key, Key] = {}  # slot: the key whose last value it gets
        self.widths: dict[Key, int] = {}  # of the carried slots
        for module in chain:
            for key in (key for key in module.in_keys if not version[key]):
                if key in TASK_KEYS:
                    self.inputs[slot(key, 0)] = key
                elif key in widths and writes[key]:
                    self.carried[slot(key, 0)], self.widths[slot(key, 0)] = key, widths[key]
                else:
                    raise InputError(
                        f"{type(module).__name__} reads {keys.name(key)}, which neither the task "
                        "nor an earlier part of the policy writes"
                    )
            reads = tuple(slot(key, version[key]) for key in module.in_keys)
            version.update(module.out_keys)
            written = tuple(slot(key, version[key]) for key in module.out_keys)
            if is_plain(module):
                function = module.compute
            else:
                function = functools.partial(call, module)
                reads = (self.alive, *reads)
            self.nodes.append(Node(module, function, reads, written, is_replayed(module)))
        for key in pools:
            pool = _Pool(key)
            versions = tuple(slot(key, number) for number in range(1, writes[key]))
            self.nodes.append(Node(pool, pool.compute, versions, (key,), False))
        self.written = list(writes)
        self.lasting = {key for m in chain if getattr(m, "lasting", False) for key in m.carries}
        drawn = [slot for node in self.nodes if node.replayed for slot in node.writes]
        # State that only replayed parts read is of no use to learning.
        learned_from = {slot for node in self.nodes if not node.replayed for slot in node.reads}
        private = {slot(key, n) for key in widths for n in range(writes[key] + 1)} - learned_from
        self.stored = [slot for slot in drawn if slot not in private]
        self.critics_memory = self._baseline_without_draws()
        for index, node in enumerate(self.nodes):
            if node.module in drawing:
                self.nodes[index] = self._storing_draws(node)

    def _storing_draws(self, node: Node) -> Node:
        slot = (keys.DRAWS, "_".join(keys.path(node.writes[0])))
        self.stored.append(slot)
        repeated = functools.partial(draws.repeated, node.function)
        return replace(
            node,
            function=functools.partial(draws.recorded, node.function),
            reads=(self.alive, *node.reads),
            writes=(*node.writes, slot),
            in_learning=replace(node, function=repeated, reads=(slot, *node.reads)),
        )

    def _baseline_without_draws(self) -> Key:
        """Hide this step's samples from the baseline, or it would cancel their policy gradient.

        Whatever leads from a sample, such as a gate's, to `value` runs again as if nothing had
        been heard. Returns the slot of the memory computed that way, for a central critic.
        """
        writer = {slot: node for node in self.nodes for slot in node.writes}
        scored = [n for n in self.nodes if keys.LOG_PROB in n.module.out_keys and not n.replayed]
        affected = {s for node in scored for s in node.reads if s in writer and writer[s].replayed}
        for node in self.nodes:
            affected.update(() if affected.isdisjoint(node.reads) else node.writes)
        copies: dict[Key, Node] = {}

        def recomputed(slot: Key) -> Key:
            if slot in affected and slot not in copies:
                node = writer[slot]
                reads: tuple[Key, ...]
                if node.replayed or any(keys.path(read)[0] == "channel" for read in node.reads):
                    silence = _Silence(slot)
                    node, reads = Node(silence, silence.compute, (), (slot,), False), (slot,)
                else:
                    reads = tuple(map(recomputed, node.reads))
                copy = replace(node, reads=reads, writes=tuple(map(_unheard, node.writes)))
                copies.update(dict.fromkeys(node.writes, copy))
            return _unheard(slot) if slot in affected else slot

        value, memory = recomputed(keys.VALUE), recomputed(keys.HIDDEN)
        heard = (keys.AGENTS, "value.heard")
        swapped: dict[Key, Key] = {keys.VALUE: heard, value: keys.VALUE}
        self.nodes += dict.fromkeys(copies.values())
        if value != keys.VALUE:
            self.nodes = [_renamed(node, swapped) for node in self.nodes]
        if memory != keys.HIDDEN:
            self.written.append(memory)
        return memory

    def sources(self, wanted: Iterable[Key], *, replay: bool, across_steps: bool) -> list[Node]:
        """The nodes that `wanted` depends on, in order. With `replay`, stored slots are given."""
        nodes = [n.in_learning or n for n in self.nodes if not n.replayed] if replay else self.nodes
        writer = {slot: node for node in nodes for slot in node.writes}
        found, seen, pending = set(), set(), list(wanted)
        while pending:
            if (slot := pending.pop()) in seen:
                continue
            seen.add(slot)
            if slot in writer:
                found.add(writer[slot])
                pending += writer[slot].reads
            elif across_steps and slot in self.carried:
                pending.append(self.carried[slot])
        return [node for node in nodes if node in found]


class _Pool(Part):
    def __init__(self, key: Key) -> None:
        super().__init__([key], [key])
        self.average = key in keys.AVERAGED

    def compute(self, *versions: Tensor) -> Tensor:
        total = functools.reduce(torch.add, versions)
        return total / len(versions) if self.average else total


class _Silence(Part):
    def __init__(self, key: Key) -> None:
        super().__init__([key], [key])

    def compute(self, like: Tensor) -> Tensor:
        return torch.zeros_like(like)


class _Hooks(Part):
    """Stands before or after the members of a chain, to call the hooks that it would."""

    replayed = False

    def __init__(self, chain: TensorDictSequential, before: bool) -> None:
        seen = chain.in_keys if before else chain.out_keys
        super().__init__([keys.ALIVE, *seen], seen)
        self.chain, self.before = chain, before

    def compute(self, alive: Tensor, *inputs: Any) -> tuple[Any, ...]:
        step = TensorDict(dict(zip(self.out_keys, inputs, strict=True)), alive.shape[:-2])
        for hook in hooks_of(self.chain, self.before):
            changed = hook(self.chain, (step,)) if self.before else hook(self.chain, (step,), step)
            step = step if changed is None else as_tuple(changed)[0]
        return tuple(step[key] for key in self.out_keys)


def _unheard(slot: Key) -> Key:
    *group, last = keys.path(slot)
    return (*group, f"{last}.unheard")


def _renamed(node: Node, names: dict[Key, Key]) -> Node:
    reads, writes = (tuple(names.get(s, s) for s in slots) for slots in (node.reads, node.writes))
    return replace(node, reads=reads, writes=writes)


def leaves(
    modules: Iterable[TensorDictModuleBase], with_hooks: bool = False
) -> Iterator[TensorDictModuleBase]:
    """The modules, with each chain replaced by its members."""
    for module in modules:
        if is_chain(module):
            if with_hooks and hooks_of(module, before=True):
                yield _Hooks(module, before=True)
            yield from leaves(members(module), with_hooks)
            if with_hooks and hooks_of(module, before=False):
                yield _Hooks(module, before=False)
        elif isinstance(module, TensorDictModuleBase):
            yield module
        else:
            raise InputError(f"{module!r} is not a Part or another TensorDictModule")


def members(module: TensorDictSequential) -> Iterable[TensorDictModuleBase]:
    return module.module.values() if isinstance(module.module, nn.ModuleDict) else module.module


def is_chain(module: Any) -> bool:
    """Whether `module` does nothing but run its members in order."""
    sequential = isinstance(module, TensorDictSequential)
    return sequential and type(module).forward is TensorDictSequential.forward


def is_plain(module: Any) -> bool:
    """Whether `compute` is all that calling it would do, so that no tensordict need be made."""
    own_forward = "forward" in vars(module) or type(module).forward is not Part.forward
    return isinstance(module, Part) and not (own_forward or has_hooks(module))


def layout(modules: Iterable[Any]) -> list[Any]:
    """All that a graph of these modules depends on. If it changes, the graph is out of date."""
    found: list[Any] = []
    for module in modules:
        found += [module, has_hooks(module), *map(vars(module).get, ("compute", "forward"))]
        if is_chain(module):
            found += [len(hooks_of(module, before=True)), *layout(members(module))]
    return found


def is_ours(module: nn.Module) -> bool:
    """Whether `module` is made of built-in parts alone, with no method of theirs replaced."""
    kinds = {type(inner) for inner in module.modules()}
    patched = any(
        "compute" in vars(inner) or "forward" in vars(inner) for inner in module.modules()
    )
    return not patched and all(k in _PLAIN or k.__module__.startswith(OUR_PACKAGES) for k in kinds)


def name_of(module: nn.Module) -> str:
    """The name for `module` in an error. A wrapper for teams takes that of the part in it."""
    parts = [inner for inner in module.modules() if isinstance(inner, TensorDictModuleBase)]
    return type(parts[-1] if hasattr(module, "copies") else module).__name__


def is_replayed(module: TensorDictModuleBase) -> bool:
    """Whether learning reads back the module's stored outputs: see `Part.replayed`."""
    if (declared := getattr(module, "replayed", None)) is not None:
        return declared
    decides = keys.SENT in module.out_keys or keys.IMPORTANCE in module.out_keys
    fixed = not any(parameter.requires_grad for parameter in module.parameters())
    # Cached on the module, because a target copy freezes every weight and must give this answer.
    return vars(module).setdefault("_replayed", decides and fixed)


def call(module: TensorDictModuleBase, alive: Tensor, *inputs: Any) -> tuple:
    """Call a module as torch would, from plain tensors to plain tensors."""
    given = dict(zip(module.in_keys, inputs, strict=True))
    result = module(TensorDict(given, alive.shape[:-2]))
    return tuple(result[key] for key in module.out_keys)
