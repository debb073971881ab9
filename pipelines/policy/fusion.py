"""Acting and learning with a whole step of the graph as one compiled function."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from commrl.components import products
from commrl.components.layers import DENSE_UP_TO
from commrl.core import compact, keys
from commrl.core.fusing import Fused
from commrl.core.keys import Key
from commrl.core.scanning import Scan
from commrl.pipelines.policy.graph import OUR_PACKAGES, Graph, Node, is_ours, run
from commrl.pipelines.policy.living import ROWS, is_living, living, living_only
from commrl.pipelines.policy.packing import Packing, observing, rounded_rows, rounded_up
from commrl.pipelines.policy.unroll import Unroll

_INIT = ("fusion", "is_init")
_FEW = ({keys.ACTION_MEAN}, {keys.ACTION, keys.ACTION_MASK})


@dataclass(frozen=True)
class Fusion:
    """What is fixed about a run, so that one compiled step serves all of it."""

    dtype: torch.dtype  # of wide products
    agents: int
    obs_size: int
    compact: bool
    deaths: bool  # some slots may be empty
    births: bool  # a life may begin after an episode's first step
    shared: frozenset[Key]  # slots in which all agents hold one row, as of a broadcast inbox

    @property
    def name(self) -> str:
        return f"compiled in {str(self.dtype).removeprefix('torch.')}"

    @property
    def looks_up(self) -> bool:
        """Whether the first layers look rows up, which torch's own kernels do best."""
        return self.compact and self.obs_size > DENSE_UP_TO

    def graph(self, graph: Graph, dense: Collection[Node] = ()) -> Graph:
        once = [node for node in graph.nodes if self.shared.issuperset(node.reads)]
        # Gathering a few values each gains nothing, and trips the compiler.
        narrow = [node for node in graph.nodes if any(few <= set(node.reads) for few in _FEW)]
        return living_only(graph, [*dense, *once, *narrow]) if self.deaths else graph

    def seen(self, observation: Any) -> Any:
        return observation if self.looks_up else compact.dense(observation, self.obs_size)


def can_fuse(nodes: Iterable[Node]) -> bool:
    """A user's module may branch on values or change its attributes, so it is never traced."""
    return all(is_ours(node.module) for node in nodes)


def taken_as_fixed(policy: nn.Module) -> list[Any]:
    """The numbers and names in our own parts, and which tensors hold their weights."""
    facts: list[Any] = []
    for module in policy.modules():
        if type(module).__module__.startswith(OUR_PACKAGES):
            public = (
                x for name, x in vars(module).items() if name[0] != "_" and name != "training"
            )
            facts += [x for x in public if isinstance(x, int | float | str)]
            facts += map(id, [*module.parameters(False), *module.buffers(False)])
    return facts


class Step(nn.Module):
    """`nodes`, from the state and what else they read to the next state and `wanted`."""

    def __init__(
        self, graph: Graph, nodes: list[Node], carried: list[Key], wanted: list[Key], fusion: Fusion
    ) -> None:
        super().__init__()
        self.parts = nn.ModuleList(dict.fromkeys(node.module for node in nodes))
        self.graph, self.nodes, self.fusion = graph, nodes, fusion
        self.carried, self.wanted = carried, wanted
        self.state_keys = [graph.carried[slot] for slot in carried]
        written = {slot for node in nodes for slot in node.writes}
        read = dict.fromkeys([*(slot for node in nodes for slot in node.reads), *self.state_keys])
        self.given = [slot for slot in read if slot not in written and slot not in carried]
        self.given += [_INIT] * fusion.births
        self._widest = max(weights.numel() for weights in self.parameters())
        axes = ["rows" if is_living(slot) else "steps" for slot in (*carried, *self.given)]
        self.fused = Fused(self, axes)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        values = dict(zip([*self.carried, *self.given], tensors, strict=True))
        for slot, key in zip(self.carried, self.state_keys, strict=True):
            values[slot] = values[slot].expand(-1, self.fusion.agents, -1)
            if self.fusion.births and key not in self.graph.lasting:
                values[slot] = values[slot].masked_fill(values[_INIT], 0)
        with products.for_fusing(self.fusion.dtype):
            run(self.nodes, values)
        rows = [1 if slot in self.fusion.shared else None for slot in self.carried]
        state = [values[key][:, :count] for key, count in zip(self.state_keys, rows, strict=True)]
        return [*state, *(values[slot] for slot in self.wanted)]

    def first_state(self, steps: int) -> list[Tensor]:
        rows = {
            slot: 1 if slot in self.fusion.shared else self.fusion.agents for slot in self.carried
        }
        return [torch.zeros(steps, rows[slot], self.graph.widths[slot]) for slot in self.carried]

    def backend(self, rows: int) -> products.OneDNN:
        return products.OneDNN(rows * self._widest >= products.LARGE)


def _looking(nodes: Sequence[Node], fusion: Fusion) -> list[Node]:
    seen = {keys.OBSERVATION, living(keys.OBSERVATION)} if fusion.looks_up else set()
    return [node for node in nodes if not seen.isdisjoint(node.reads)]


class FusedActing:
    """One step of acting. It computes the living agents of the environments that need it."""

    def __init__(self, graph: Graph, held: list[Key], fusion: Fusion) -> None:
        # A head that masks runs for the dead too, so that their actions are legal.
        graph = fusion.graph(graph, [n for n in graph.nodes if keys.ACTION_MASK in n.reads])
        nodes = graph.sources([*held, *graph.carried.values()], replay=False, across_steps=False)
        self._early = _looking(nodes, fusion)
        nodes = [node for node in nodes if node not in self._early]
        written = {slot for node in nodes for slot in node.writes}
        made = [slot for slot in held if slot in written or slot in graph.carried]
        self._step, self._held = Step(graph, nodes, list(graph.carried), made, fusion), held

    def __call__(
        self, now: Any, state: dict[Key, Tensor], needed: Tensor
    ) -> tuple[dict[Key, Tensor], dict[Key, Tensor]]:
        step, fusion = self._step, self._step.fusion
        values = {slot: now.get(key) for slot, key in step.graph.inputs.items()}
        values[keys.OBSERVATION] = fusion.seen(values[keys.OBSERVATION])
        rows = len(needed) * fusion.agents
        if fusion.births:
            values[_INIT] = now.get(keys.IS_INIT)
        if fusion.deaths:
            values[ROWS] = rounded_rows(observing(now) & needed.unsqueeze(-1))
            rows = len(values[ROWS])
        run(self._early, values)
        if len(state) < len(step.carried):
            state = dict(zip(step.state_keys, step.first_state(len(needed)), strict=True)) | state
        inputs = [state[key] for key in step.state_keys] + [values[slot] for slot in step.given]
        with step.backend(rows):
            outputs = step.fused.forward([x.contiguous() for x in inputs])
        values.update(zip(step.wanted, outputs[len(step.carried) :], strict=False))
        state = dict(zip(step.state_keys, outputs, strict=False))
        return {slot: values[slot] for slot in self._held}, state


class FusedUnroll:
    """`Unroll` with a compiled loop. If `whole`, all that leads to or from the state is in it.

    Many rows then stay in the cache from layer to layer. Few rows would not repay the calls.
    """

    def __init__(self, graph: Graph, wanted: Sequence[Key], fusion: Fusion, whole: bool) -> None:
        graph = fusion.graph(graph)
        self._plan = plan = Unroll(graph, wanted, replay=True)
        if not whole:
            self._step = Step(graph, plan.loop, list(plan.carried), plan.gathered, fusion)
            self._early, self._late = plan.before, plan.after
            return
        recurrent = [slot for node in (*plan.loop, *plan.after) for slot in node.writes]
        inside = graph.sources(recurrent, replay=True, across_steps=True)
        looking = _looking(inside, fusion)
        inside = [node for node in inside if node not in looking]
        made = [slot for slot in wanted if any(slot in node.writes for node in inside)]
        self._step = Step(graph, inside, list(plan.carried), made, fusion)
        outside = [*self._step.given, *(slot for slot in wanted if slot not in made)]
        self._early, self._late = graph.sources(outside, replay=True, across_steps=False), []

    def __call__(self, packing: Packing, cut: int | None = None) -> dict[Key, Any]:
        step, fusion = self._step, self._step.fusion
        values = {slot: packing[key] for slot, key in self._plan.given.items()}
        values[keys.OBSERVATION] = fusion.seen(values[keys.OBSERVATION])
        counts, looped = [size * fusion.agents for size in packing.sizes], {}
        if fusion.births:
            looped[_INIT] = packing[keys.IS_INIT]
        if fusion.deaths:
            values[ROWS], looped[ROWS], counts = packing.living
        run(self._early, values)
        splits, outputs = (
            [counts if is_living(slot) else packing.sizes for slot in slots]
            for slots in (step.given, step.wanted)
        )
        state, contexts = step.first_state(packing.sizes[0]), list(map(step.backend, counts))
        scan = Scan(state, splits, packing.sizes, outputs, contexts, cut)
        results = scan(step.fused, [(values | looped)[slot] for slot in step.given])
        values.update(zip(step.wanted, results, strict=True))
        run(self._late, values)
        return values


class _Stateless(nn.Module):
    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self.dtype = module, dtype

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        with products.for_fusing(self.dtype):
            return [self.module(*tensors)]


class OnSteps:
    """Runs mixers and critics on packed steps; compiled, if the policy is and they are ours."""

    BLOCK = 256  # steps in a call: few enough to stay in the cache, and of one shape

    def __init__(self, policy: Any) -> None:
        self._policy, self._fused = policy, dict[nn.Module, Fused | None]()

    def __call__(self, module: nn.Module, *inputs: Tensor) -> Tensor:
        if (fusion := self._policy.fusion) and module not in self._fused:
            stateless, axes = _Stateless(module, fusion.dtype), ["steps"] * len(inputs)
            self._fused[module] = Fused(stateless, axes) if is_ours(module) else None
        if not (fusion and (fused := self._fused[module])):
            return module(*inputs)
        count = len(inputs[0])
        sizes = [self.BLOCK] * (count // self.BLOCK - 1)
        sizes += [rounded_up(left := count - sum(sizes), 2 * self.BLOCK + 1)]
        if extra := sizes[-1] - left:
            inputs = tuple(torch.cat([x, x.new_zeros(extra, *x.shape[1:])]) for x in inputs)
        plan = Scan([], [sizes] * len(inputs), sizes, [sizes], [products.OneDNN()] * len(sizes))
        return plan(fused, inputs)[0][:count]
