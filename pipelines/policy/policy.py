"""One chain of modules that serves acting and learning."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, TensorDictPrimer

from commrl.core import keys, products
from commrl.core.devices import on_host, same_draws
from commrl.core.errors import InputError, say_once
from commrl.core.keys import Key
from commrl.pipelines.policy.draws import sizes_drawn
from commrl.pipelines.policy.graph import (
    Graph,
    Node,
    is_ours,
    layout,
    name_of,
    run,
)
from commrl.pipelines.policy.living import living_only
from commrl.pipelines.policy.packing import Packing, Unrolled
from commrl.pipelines.policy.unroll import Unroll

# Kept with every collected step, if the chain writes them.
RECORDED = (
    keys.ACTION,
    keys.BONUS,
    keys.BITS,
    keys.SEND_RATE,
    keys.IMPORTANCE,
    keys.SYNCHRONY,
    keys.TRUST,
    keys.LIAR,
)
# Below this share of living agents, skipping the dead saves more than gathering rows costs.
SPARSE_BELOW = 0.6
FIRST_ROW = (slice(None), 0)

State = dict[Key, Tensor]


class Policy(TensorDictModuleBase):
    """A team's policy: one chain of modules that serves both acting and learning.

    Called on a tensordict with batch shape `*B`, it is an ordinary TorchRL policy. It reads a
    task's keys and its recurrent state (zeros if absent), and writes `ACTION`, every other key
    that its parts write, and the new state under "next". `Parts.policy` and `api.load` make one.

    Args:
        *modules: The modules in the order that they run in a step. One may appear in each round.
        teams: The number of teams, if the modules hold separate weights for each.
    """

    def __init__(self, *modules: TensorDictModuleBase, teams: int = 1) -> None:
        super().__init__()
        self.teams, self.chain = teams, nn.ModuleList(dict.fromkeys(modules))
        self._order = list(map(list(self.chain).index, modules))
        self.places: dict[str, int] = {}  # where each field of `Parts` first runs
        self.parts: Any = None  # the method's `Parts`, before the link was added
        self.origin: Any = None  # the run that it was loaded from
        self.fusion: Any = None  # a `speed.fusion.Fusion`, if training runs compiled steps
        self.captures = False  # whether training runs as CUDA graphs
        self._asked: list[Key] = []
        self._draws: dict[nn.Module, bool] = {}  # for each part of a user's that has been tried
        self._wire()

    def _wire(self) -> None:
        self._layout = layout(self.chain)
        self.graph = graph = Graph(self.in_order, [m for m, draws in self._draws.items() if draws])
        self._state_keys = list(graph.carried.values())
        outputs = dict.fromkeys([*graph.written, *graph.stored])
        self._outputs = [key for key in outputs if key not in self._state_keys]
        self.in_keys = list(
            dict.fromkeys([*graph.inputs.values(), keys.IS_INIT, *self._state_keys])
        )
        self.out_keys = [*self._outputs, *map(keys.after, self._state_keys)]
        needed_to_act = [keys.ACTION, *graph.stored, *self._state_keys]
        self.acting = graph.sources(needed_to_act, replay=False, across_steps=False)
        self._usual = [key for key in outputs if key in RECORDED or key in graph.stored]
        self.keep()
        self._adaptive = [node for node in graph.nodes if hasattr(node.module, "adapt")]
        self._plans: dict[tuple[tuple[Key, ...], bool, bool], Unroll] = {}
        self._widest = products.widest(self)
        fresh = set(self.modules()) - self._draws.keys()
        learning = (node for node in graph.nodes if node.module in fresh and not node.replayed)
        self._untried = [node for node in learning if not is_ours(node.module)]

    def refresh(self, step: Any, index: Any = slice(None)) -> None:
        """Rebuild the graph if a part was replaced or hooked.

        `step[index]` is an example input with batch shape `[B]`, on which a user's new parts are
        run to see whether they draw random numbers.
        """
        if layout(self.chain) != self._layout:
            self._wire()
        if self._untried and self.training:
            values = self.example(step, index)
            with torch.no_grad(), same_draws(values[self.graph.alive].device):
                self._draws |= {node.module: _draws(node, values) for node in self._untried}
            self._wire()

    def example(self, step: Any, index: Any = slice(None)) -> dict[Key, Any]:
        """Every slot's value for the first environment of `step[index]`, with an empty memory."""
        read = [keys.IS_INIT, *self.graph.inputs.values()]
        with torch.inference_mode(False), torch.no_grad():
            first = {key: step.get(key)[index][:1].clone() for key in read}
            with same_draws(first[keys.IS_INIT].device):
                return self._step(self.graph.nodes, first, {})

    @property
    def in_order(self) -> list[TensorDictModuleBase]:
        """The modules in the order that they run, with one entry for each round."""
        return [self.chain[index] for index in self._order]

    def modules_of(self, field: str) -> set[nn.Module]:
        """All the modules in one field of `Parts`, such as "gate"."""
        return set(self.in_order[self.places[field]].modules()) if field in self.places else set()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, no part is `training`. Each gets its own mode back afterwards."""
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training

    @property
    def head(self) -> Key:
        """The key that the action is chosen from: `LOGITS`, `ACTION_MEAN` or `ACTION_VALUE`."""
        return next(filter(self.writes, (keys.LOGITS, keys.ACTION_MEAN)), keys.ACTION_VALUE)

    def writes(self, key: Key) -> bool:
        """Whether any part writes `key`."""
        return key in self.graph.written

    def require(self, key: Key, user: str, hint: str = "") -> None:
        """Raise an `InputError` that names `user`, unless some part writes `key`."""
        if not self.writes(key):
            missing = f"{keys.name(key)}, which no part of the policy writes"
            raise InputError(f"{user} needs {missing}{hint}")

    def keep(self, *wanted: Key) -> None:
        """Store these keys too with every step that is collected from now on."""
        self._asked = list(dict.fromkeys([*self._asked, *wanted]))
        self._kept = list(dict.fromkeys([*self._usual, *self._asked]))
        recording = self.graph.sources(self._kept, replay=False, across_steps=False)
        self._recording = [node for node in recording if node not in self.acting]
        late = {slot for node in self._recording for slot in node.writes}
        read = [slot for node in self._recording for slot in node.reads]
        self.held = [slot for slot in dict.fromkeys([*self._kept, *read]) if slot not in late]

    def primer(self, env: EnvBase) -> TensorDictPrimer:
        """The transform with which TorchRL's own collectors and rollouts carry the state."""
        shape = env.observation_spec[keys.ALIVE].shape[:-1]
        specs = Composite(shape=env.batch_size, device=env.device)
        specs[keys.AGENTS] = Composite(shape=shape, device=env.device)
        for slot, key in self.graph.carried.items():
            specs[key] = Unbounded((*shape, self.graph.widths[slot]), device=env.device)
        return TensorDictPrimer(specs, expand_specs=False)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Take one step, and write its outputs into `tensordict`."""
        self.refresh(tensordict, None if not tensordict.ndim else (0,) * (tensordict.ndim - 1))
        state = {key: tensordict[key] for key in self._state_keys if key in tensordict.keys(True)}
        values = self._step(self.graph.nodes, tensordict, state)
        for key in self._outputs:
            tensordict.set(key, values[key])
        for key in self._state_keys:
            tensordict.set(keys.after(key), values[key].contiguous())
        return tensordict

    def act(
        self, tensordict: Any, state: State, needed: Tensor | None = None
    ) -> tuple[dict[Key, Tensor], State]:
        """Take one step, running only what leads to the action and the next state.

        Args:
            tensordict: The task's keys, with batch shape `[B]`.
            state: The recurrent state by key, each `[B, N, width]`. A missing key counts as zeros.
            needed: `[B, 1]`, True for the environments whose result is used. Training passes it,
                which allows a compiled step; the other environments' results then mean nothing.

        Returns:
            The action with whatever else `record` needs, and the next state.
        """
        compiles = needed is not None and self.fusion and len(needed) > 1
        if compiles and (fused := self.fusion.acting(self, tensordict)):
            return fused(tensordict, state, needed)
        values = self._step(self.acting, tensordict, state)
        return {key: values[key] for key in self.held}, {k: values[k] for k in self._state_keys}

    def values(self, wanted: Sequence[Key], tensordict: TensorDictBase, state: State) -> State:
        """What a step would give for `wanted`, without taking it."""
        nodes = self.graph.sources(wanted, replay=False, across_steps=False)
        found = self._step(nodes, tensordict, state)
        return {key: found[key] for key in wanted}

    @torch.no_grad()
    def record(self, acted: dict[Key, Any], valid: Tensor) -> dict[Key, Tensor]:
        """From `act`'s outputs, stacked over time, to what learning and metrics need.

        `valid` is `[B, T, 1]`, and True on the real steps.
        """
        values = dict(acted)
        action = values[keys.ACTION]
        with products.for_size(action.numel() * self._widest, action.device):
            run(self._recording, values, valid)
        return {key: values[key] for key in self._kept}

    def unroll(
        self, episodes: TensorDictBase, wanted: Sequence[Key], cut_gradients: int | None = None
    ) -> dict[Key, Tensor]:
        """Recompute keys over collected episodes, with gradients and the draws made in acting.

        Args:
            episodes: A collected batch, `[B, T]`.
            wanted: The keys to compute. Those that no part writes are left out.
            cut_gradients: Detach the recurrent state every this many steps.

        Returns:
            Each key as `[B, T, N, ...]`. Its values for padding and dead agents mean nothing.
        """
        return dict(self.unroll_packed(Packing(episodes), wanted, cut_gradients))

    def packing(self, episodes: TensorDictBase) -> Packing:
        """Pack `episodes` for `unroll_packed`, in the sizes that a compiled step needs."""
        return Packing(episodes, rounded=self.fusion is not None and len(episodes) > 1)

    def unroll_packed(
        self, packing: Packing, wanted: Sequence[Key], cut_gradients: int | None = None
    ) -> Unrolled:
        """`unroll`, for packed episodes. Outputs are padded only as they are read."""
        self.refresh(packing.episodes, FIRST_ROW)
        wanted, plan = [key for key in wanted if self.writes(key)], None
        if packing.rounded and self.fusion:
            plan = self.fusion.unroll(self, wanted, packing)
        if not plan:
            alive = packing[keys.ALIVE]
            sparse = on_host(alive.device) and alive.float().mean().item() < SPARSE_BELOW
            plan = self._plan(wanted, replay=True, sparse=sparse)
        values = plan(packing, cut_gradients)
        return Unrolled({key: values[key] for key in wanted}, packing)

    @torch.no_grad()
    def adapt(self, episodes: TensorDictBase, only: Collection[nn.Module] | None = None) -> None:
        """Update thresholds and running statistics, from these episodes with current weights."""
        # Parts that read only the task go first, since they change what the others are given.
        nodes = self.adaptive(only)
        first = [node for node in nodes if self.graph.inputs.keys() >= set(node.reads)]
        for group in (first, [node for node in nodes if node not in first]):
            for module, inputs in self._adapting(episodes, group).items():
                module.adapt(*inputs)

    def adaptive(self, only: Collection[nn.Module] | None = None) -> list[Node]:
        """The calls of parts that have `adapt`, or of those among `only`."""
        nodes = self._adaptive
        return [n for n in nodes if only is None or any(m in only for m in n.module.modules())]

    def adapting(
        self, episodes: TensorDictBase, only: Collection[nn.Module] | None = None
    ) -> dict[Any, list[Tensor]]:
        """The arguments of each part's `adapt`, with the samples of all its rounds joined."""
        return self._adapting(episodes, self.adaptive(only))

    @torch.no_grad()
    def _adapting(self, episodes: TensorDictBase, nodes: list[Node]) -> dict[Any, list[Tensor]]:
        if not (nodes and (acted := acting_mask(episodes)).any()):
            return {}
        packing = Packing(episodes)
        living = packing.pack(acted).squeeze(-1)
        values = self._adapt_plan(nodes)(packing)
        calls, real = defaultdict(list), packing[keys.VALID].squeeze(-1)
        for node in nodes:
            rows = real if getattr(node.module, "adapts_to_steps", False) else living
            calls[node.module].append([values[slot][rows] for slot in node.reads])
        return {m: list(map(torch.cat, zip(*each, strict=True))) for m, each in calls.items()}

    def adapts_from(self) -> list[Key]:
        """The keys of an episode that `adapt` reads if they are there; none if no part adapts."""
        if not self._adaptive:
            return []
        plan = self._adapt_plan(self._adaptive)
        read = [keys.VALID, keys.ENDED, keys.ALIVE, keys.IS_INIT, *plan.given.values()]
        read += map(keys.at_start, plan.carried.values())
        return list(dict.fromkeys(read))

    def _adapt_plan(self, nodes: list[Node]) -> Unroll:
        return self._plan([slot for node in nodes for slot in node.reads], replay=False)

    def _plan(self, wanted: Sequence[Key], replay: bool, sparse: bool = False) -> Unroll:
        name = (tuple(wanted), replay, sparse)
        if name not in self._plans:
            graph = living_only(self.graph) if sparse else self.graph
            self._plans[name] = Unroll(graph, wanted, replay=replay)
        return self._plans[name]

    def _step(self, nodes: list[Node], tensordict: Any, state: State) -> dict[Key, Any]:
        values = {slot: tensordict[key] for slot, key in self.graph.inputs.items()}
        is_init = tensordict[keys.IS_INIT]
        restarts = not on_host(is_init.device) or bool(is_init.any())
        for slot, key in self.graph.carried.items():
            if key in state:
                clears = restarts and key not in self.graph.lasting
                values[slot] = state[key].masked_fill(is_init, 0) if clears else state[key]
            else:
                shape = (*is_init.shape[:-1], self.graph.widths[slot])
                values[slot] = torch.zeros(shape, device=is_init.device)
        with products.for_size(is_init.numel() * self._widest, is_init.device):
            run(nodes, values)
        return values


def _draws(node: Node, values: Mapping[Key, Any]) -> bool:
    """Whether it draws numbers that can be stored with each step."""
    inputs = [values[slot] for slot in node.reads]
    few, more = (sizes_drawn(node.function, inputs, steps) for steps in (5, 7))
    if any(one != other for one, other in zip(few, more, strict=False)):
        say_once(
            f"{name_of(node.module)} draws numbers that do not have the batch as their first axis, "
            "so learning draws them afresh"
        )
        return False
    return bool(few and more and node.writes)


def acting_mask(episodes: TensorDictBase) -> Tensor:
    """`[B, T, N, 1]`, True where a living agent took a real step."""
    return episodes[keys.ALIVE] & episodes[keys.VALID].unsqueeze(-1)
