"""Acting and learning with a whole step of the graph as one compiled function."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from commrl.components.layers import DENSE_UP_TO
from commrl.core import compact, keys, products
from commrl.core.devices import on_host
from commrl.core.keys import Key
from commrl.pipelines.policy.graph import Graph, Node, run
from commrl.pipelines.policy.living import ROWS, is_living, living, living_only
from commrl.pipelines.policy.packing import Packing, observing, rounded_rows
from commrl.pipelines.policy.policy import FIRST_ROW, Policy
from commrl.pipelines.policy.unroll import Unroll
from commrl.pipelines.speed.fusing import Fused
from commrl.pipelines.speed.scanning import Scan
from commrl.pipelines.speed.steadiness import Steadiness

# From this many agents in a batch's step, a compiled loop takes in the layers around it.
WHOLE_FROM = 200
_INIT = ("fusion", "is_init")
_NARROW_READS = ({keys.ACTION_MEAN}, {keys.ACTION, keys.ACTION_MASK})


@dataclass(frozen=True)
class Facts:
    """What is fixed about a run, so that one compiled step serves all of it."""

    dtype: torch.dtype  # of wide products
    agents: int
    obs_size: int
    compact: bool
    deaths: bool  # some slots may be empty, and are skipped
    births: bool  # a life may begin after a batch's first row
    shared: frozenset[Key]  # slots in which all agents hold one row, as of a broadcast inbox

    @property
    def looks_up(self) -> bool:
        """Whether the first layers are sparse look-ups, which are faster left uncompiled."""
        return self.compact and self.obs_size > DENSE_UP_TO

    def graph(self, graph: Graph, dense: Collection[Node] = ()) -> Graph:
        once = [node for node in graph.nodes if self.shared.issuperset(node.reads)]
        # Skipping the dead gains nothing for nodes this narrow, and the compiler fails on it.
        narrow = [node for node in graph.nodes if any(x <= set(node.reads) for x in _NARROW_READS)]
        return living_only(graph, [*dense, *once, *narrow]) if self.deaths else graph

    def seen(self, observation: Any) -> Any:
        return observation if self.looks_up else compact.dense(observation, self.obs_size)


class Fusion:
    """A policy's compiled steps. Parts that are not steady run as they are, around them."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.steadiness = facts, Steadiness()
        self.name = f"compiled in {str(facts.dtype).removeprefix('torch.')}"
        self.plans: dict[Any, Any] = {}  # None where a step cannot be compiled

    def __deepcopy__(self, memo: Any) -> Fusion:
        return Fusion(self.facts)  # a copy of the policy has other modules and weights

    def review(self, policy: Policy, step: Any, index: Any = slice(None)) -> None:
        if self.steadiness.review(policy, step, index):
            self.plans = {}

    def acting(self, policy: Policy, now: Any) -> FusedActing | None:
        if (name := ("act", *policy.held)) not in self.plans:
            self.review(policy, now)
            plan = FusedActing(policy.graph, policy.held, self.facts, self.steadiness.unsteady)
            self.plans[name] = plan if plan.possible else None
        return self.plans[name]

    def unroll(self, policy: Policy, wanted: list[Key], packing: Packing) -> FusedUnroll | None:
        self.review(policy, packing.episodes, FIRST_ROW)
        on_cpu = on_host(packing[keys.VALID].device)
        whole = on_cpu and packing.sizes[0] * self.facts.agents >= WHOLE_FROM
        if (name := (whole, *wanted)) not in self.plans:
            unsteady, plan = self.steadiness.unsteady, Unroll(policy.graph, wanted, replay=True)
            self.plans[name] = None
            if plan.carried and unsteady.isdisjoint(node.module for node in plan.loop):
                whole = whole and unsteady.isdisjoint(node.module for node in plan.nodes)
                self.plans[name] = FusedUnroll(policy.graph, wanted, self.facts, whole)
        return self.plans[name]


class Step(nn.Module):
    """`nodes`, from the state and what else they read to the next state and `wanted`.

    The state under the keys that are written `later` passes through unchanged.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: list[Node],
        carried: list[Key],
        wanted: list[Key],
        facts: Facts,
        later: Collection[Key] = (),
    ) -> None:
        super().__init__()
        self.parts = nn.ModuleList(dict.fromkeys(node.module for node in nodes))
        self.graph, self.nodes, self.facts = graph, nodes, facts
        self.carried, self.wanted = carried, wanted
        self.state_keys = [graph.carried[slot] for slot in carried]
        self._next = [
            slot if graph.carried[slot] in later else graph.carried[slot] for slot in carried
        ]
        written = {slot for node in nodes for slot in node.writes}
        read = dict.fromkeys([*(slot for node in nodes for slot in node.reads), *self._next])
        self.given = [slot for slot in read if slot not in written and slot not in carried]
        if facts.births:
            self.given.append(_INIT)
        self._widest = products.widest(self)
        axes = ["rows" if is_living(slot) else "steps" for slot in (*carried, *self.given)]
        self.fused = Fused(self, axes, facts.dtype)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        values = dict(zip([*self.carried, *self.given], tensors, strict=True))
        for slot, key in zip(self.carried, self.state_keys, strict=True):
            held = values[slot]
            if self.facts.births and key not in self.graph.lasting:
                held = held.masked_fill(values[_INIT][:, : held.shape[1]], 0)
            values[slot] = held.expand(-1, self.facts.agents, -1)
        run(self.nodes, values)
        state = self.narrowed([values[slot] for slot in self._next])
        return [*state, *(values[slot] for slot in self.wanted)]

    def narrowed(self, state: Sequence[Tensor]) -> list[Tensor]:
        """With one row where all agents hold the same."""
        pairs = zip(self.carried, state, strict=True)
        return [value[:, :1] if slot in self.facts.shared else value for slot, value in pairs]

    def backend(self, rows: int) -> products.OneDNN:
        return products.OneDNN(rows * self._widest >= products.LARGE)


def _lookup_nodes(nodes: Sequence[Node], facts: Facts) -> list[Node]:
    seen = {keys.OBSERVATION, living(keys.OBSERVATION)} if facts.looks_up else set()
    return [node for node in nodes if not seen.isdisjoint(node.reads)]


def _following(nodes: Sequence[Node], slots: Collection[Key]) -> set[Node]:
    """The nodes that depend on any of `slots`."""
    found, reached = set(), set(slots)
    for node in nodes:
        if not reached.isdisjoint(node.reads):
            found.add(node)
            reached.update(node.writes)
    return found


class FusedActing:
    """One step of acting. It computes the living agents of the environments that need it."""

    def __init__(
        self, graph: Graph, held: list[Key], facts: Facts, unsteady: Collection[nn.Module]
    ) -> None:
        # The masking head and all after it run for the dead too, so that their actions are legal.
        masking = [node for node in graph.nodes if keys.ACTION_MASK in node.reads]
        masked = [slot for node in masking for slot in node.writes]
        graph = facts.graph(graph, [*masking, *_following(graph.nodes, masked)])
        nodes = graph.sources([*held, *graph.carried.values()], replay=False, across_steps=False)
        # What cannot be compiled runs first if it needs no state, and else last.
        plain = [node for node in nodes if node.module in unsteady] + _lookup_nodes(nodes, facts)
        stateless = set(nodes) - _following(nodes, graph.carried)
        first = [slot for node in plain if node in stateless for slot in node.writes]
        self._early = graph.sources(first, replay=False, across_steps=False)
        last = [node for node in plain if node not in stateless]
        behind = _following(nodes, [slot for node in last for slot in node.writes])
        self._late = [node for node in nodes if node in last or node in behind]
        nodes = [node for node in nodes if node not in self._early and node not in self._late]
        written = {slot for node in nodes for slot in node.writes}
        read = dict.fromkeys([*held, *(slot for node in self._late for slot in node.reads)])
        made = [slot for slot in read if slot in written or slot in graph.carried]
        self._later = {slot for node in self._late for slot in node.writes}
        self._step = Step(graph, nodes, list(graph.carried), made, facts, self._later)
        self._held, self.possible = held, bool(nodes)

    def __call__(
        self, now: Any, state: dict[Key, Tensor], needed: Tensor
    ) -> tuple[dict[Key, Tensor], dict[Key, Tensor]]:
        step, facts = self._step, self._step.facts
        values = {slot: now.get(key) for slot, key in step.graph.inputs.items()}
        values[keys.OBSERVATION] = facts.seen(values[keys.OBSERVATION])
        rows = len(needed) * facts.agents
        if facts.births:
            values[_INIT] = now.get(keys.IS_INIT)
        if facts.deaths:
            values[ROWS] = rounded_rows(observing(now) & needed.unsqueeze(-1))
            rows = len(values[ROWS])
        run(self._early, values)
        if len(state) < len(step.carried):
            shape, graph = (len(needed), facts.agents), step.graph
            widths = {key: graph.widths[slot] for slot, key in graph.carried.items()}
            zeros = {k: torch.zeros(*shape, w, device=needed.device) for k, w in widths.items()}
            state = zeros | state
        inputs = step.narrowed([state[key] for key in step.state_keys])
        inputs += [values[slot] for slot in step.given]
        with step.backend(rows):
            outputs = step.fused.forward([x.contiguous() for x in inputs])
        values.update(zip(step.wanted, outputs[len(step.carried) :], strict=False))
        run(self._late, values)
        whole = (value.expand(-1, facts.agents, -1) for value in outputs[: len(step.carried)])
        state = dict(zip(step.state_keys, whole, strict=True))
        state |= {key: values[key] for key in self._later.intersection(state)}
        return {slot: values[slot] for slot in self._held}, state


class FusedUnroll:
    """`Unroll` with a compiled loop. If `whole`, all that leads to or from the state is in it.

    With many rows, that keeps them in the CPU's cache between layers. With few, or on a GPU, the
    extra calls would cost more than it saves.
    """

    def __init__(self, graph: Graph, wanted: Sequence[Key], facts: Facts, whole: bool) -> None:
        graph = facts.graph(graph)
        self._plan = plan = Unroll(graph, wanted, replay=True)
        self._widest = max(products.widest(node.module) for node in plan.nodes)
        if not whole:
            self._step = Step(graph, plan.loop, list(plan.carried), plan.gathered, facts)
            self._early, self._late = plan.before, plan.after
            return
        recurrent = [slot for node in (*plan.loop, *plan.after) for slot in node.writes]
        inside = graph.sources(recurrent, replay=True, across_steps=True)
        lookups = _lookup_nodes(inside, facts)
        inside = [node for node in inside if node not in lookups]
        made = [slot for slot in wanted if any(slot in node.writes for node in inside)]
        self._step = Step(graph, inside, list(plan.carried), made, facts)
        outside = [*self._step.given, *(slot for slot in wanted if slot not in made)]
        self._early, self._late = graph.sources(outside, replay=True, across_steps=False), []

    def __call__(self, packing: Packing, cut: int | None = None) -> dict[Key, Any]:
        step, facts = self._step, self._step.facts
        values = {slot: packing[key] for slot, key in self._plan.given.items()}
        values[keys.OBSERVATION] = facts.seen(values[keys.OBSERVATION])
        counts, looped = [size * facts.agents for size in packing.sizes], {}
        if facts.births:
            looped[_INIT] = packing[keys.IS_INIT]
        if facts.deaths:
            values[ROWS], looped[ROWS], counts = packing.living
        large = products.for_size(sum(counts) * self._widest, packing[keys.ALIVE].device)
        with large:
            run(self._early, values)
        splits, outputs = (
            [counts if is_living(slot) else packing.sizes for slot in slots]
            for slots in (step.given, step.wanted)
        )
        carried = step.graph.carried
        first = [packing.first_state(carried[s], step.graph.widths[s]) for s in step.carried]
        state = [value.contiguous() for value in step.narrowed(first)]
        contexts = list(map(step.backend, counts))
        scan = Scan(state, splits, packing.sizes, outputs, contexts, cut)
        results = scan(step.fused, [(values | looped)[slot] for slot in step.given])
        values.update(zip(step.wanted, results, strict=True))
        with large:
            run(self._late, values)
        return values
