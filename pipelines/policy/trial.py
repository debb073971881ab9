"""One step of a new policy, which finds a user's faulty part and names it before any training."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from commrl.components.part import as_tuple
from commrl.core import keys
from commrl.core.devices import same_draws
from commrl.core.errors import InputError
from commrl.core.keys import Key
from commrl.envs import TaskEnv
from commrl.pipelines.policy.graph import Graph, Node, is_ours, name_of, run

EPISODES = 3
_SCALARS = (keys.SENT, keys.IMPORTANCE, keys.SALIENCE, keys.VALUE, *keys.SUMMED, *keys.AVERAGED)


@torch.no_grad()
def try_step(
    graph: Graph,
    env: TaskEnv,
    channel: Collection[nn.Module] = (),
    nodes: Sequence[Node] | None = None,
) -> dict[Key, Any]:
    """What these `nodes`, or all, give on a blank observation. Only a `channel` may mix agents."""
    nodes = graph.nodes if nodes is None else nodes
    own = [node for node in nodes if not is_ours(node.module)]
    rows = (EPISODES if own else 1, env.n_agents)
    now = env.observation_spec[:1].zero().expand(rows[0]).clone()
    for key in (keys.ALIVE, keys.ACTION_MASK):
        now[key].fill_(True)
    values = {slot: now[key] for slot, key in graph.inputs.items()}
    values |= {s: torch.zeros(*rows, width, device=env.device) for s, width in graph.widths.items()}
    acting = graph.sources([keys.ACTION], replay=False, across_steps=True)
    widths = {key: graph.widths[slot] for slot, key in graph.carried.items()}
    with same_draws(env.device):
        for node in nodes:
            if node not in own:
                _run_after(own, node, values)
                continue
            _check_shapes(node, values, rows, dict.fromkeys(_SCALARS, 1) | widths)
            acts, broken = node in acting and node.module not in channel, ""
            with suppress(RuntimeError, ValueError, IndexError):  # it may refuse made-up inputs
                broken = _broken_rule(node, values, env.device, acts)
            if broken:
                raise InputError(f"{name_of(node.module)} {broken}")
    return values


def _check_shapes(
    node: Node, values: dict[Key, Any], rows: tuple[int, int], widths: dict[Key, int]
) -> None:
    outputs, written = as_tuple(node.function(*map(values.get, node.reads))), node.module.out_keys
    if len(outputs) != len(written) or any(value is None for value in outputs):
        names = ", ".join(map(keys.name, written))
        raise InputError(
            f"{name_of(node.module)} must return one tensor for each key that it writes: {names}"
        )
    for key, value in zip(written, outputs, strict=True):
        shape, width = tuple(value.shape), widths.get(key)
        fits = shape == (*rows, width) if width else shape[:2] == rows
        fits = fits or (key == keys.SENT and shape == (*rows, rows[1], 1))
        if not fits and (width or key in (keys.INBOX, keys.MESSAGE)):
            one_row = shape[:2] == (rows[0], 1)
            hint = "; `to_agents` gives each agent a shared row" if one_row else ""
            raise InputError(
                f"{name_of(node.module)} wrote {keys.name(key)} as {list(shape)} for {rows[0]} "
                f"episodes of {rows[1]} agents, and it must be [{rows[0]}, {rows[1]}, "
                f"{width or 'width'}]{hint}"
            )
    values.update(zip(node.writes, outputs, strict=True))


def _broken_rule(node: Node, values: dict[Key, Any], device: torch.device, acts: bool) -> str:
    """Describe a rule that the part breaks on made-up inputs, or return "" if it breaks none."""

    def outputs(inputs: Sequence[Any]) -> tuple[Sequence[Any], float]:
        """The outputs, and the next random number, which shows whether two calls drew alike."""
        with same_draws(device):
            results = as_tuple(node.function(*(value.clone() for value in inputs)))
            return results, torch.rand((), device=device).item()

    def leaks_along(axis: int) -> bool:
        """Whether entry 0 on this axis changes when the other entries' inputs are rescaled."""
        (small, then), (large, now) = (
            outputs([_scaled(value, axis, by) for value in given]) for by in (0.01, 10)
        )
        return then == now and not _same_at_first(small, large, axis)

    real = [values[slot] for slot in node.reads]
    if keys.SENT in node.module.out_keys:
        place = node.module.out_keys.index(keys.SENT)
        coins = [_floats(value, lambda x: torch.rand_like(x).round()) for value in real]
        sent = (
            torch.cat([values[node.writes[place]], outputs(coins)[0][place]]).float().nan_to_num()
        )
        if not torch.allclose(sent, sent.bool().float()):
            return f"must write {keys.name(keys.SENT)} as 0 or 1"
    given = [_floats(value, lambda x: (1 + torch.rand_like(x)) / 20) for value in real]
    if not _same_at_first(outputs(given)[0], outputs(given)[0], 0):
        return ""  # it draws from a generator of its own
    may_pool = getattr(node.module, "pools_steps", False) and not acts
    if not may_pool and leaks_along(0):
        return "mixes episodes; keep statistics in `adapt` instead"
    crosses = acts and leaks_along(1)
    return "lets one agent read another's values without the channel" if crosses else ""


def _run_after(own: list[Node], node: Node, values: dict[Key, Any]) -> None:
    """Run a built-in part, which can fail only on what the user's `own` have written."""
    try:
        run([node], values)
    except RuntimeError as error:
        written = [
            f"{name_of(other.module)} wrote {keys.name(slot)} as {value.dtype} {list(value.shape)}"
            for other in own
            for slot in other.writes
            if (value := values.get(slot)) is not None
        ]
        if not written:
            raise
        raise InputError(
            f"{name_of(node.module)} failed ({error}) after {'; '.join(written)}"
        ) from None


def _floats(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if not isinstance(value, Tensor):
        return value.apply(lambda leaf: _floats(leaf, change))
    return change(value) if value.is_floating_point() else value


def _scaled(value: Any, axis: int, factor: float) -> Any:
    def scale(x: Tensor) -> Tensor:
        first, others = x.tensor_split([1], axis)
        return torch.cat([first, factor * others], axis)

    return _floats(value, lambda x: scale(x) if x.ndim > axis else x)


def _same_at_first(one: Sequence[Any], other: Sequence[Any], axis: int) -> bool:
    return all(
        torch.allclose(a.select(axis, 0).float(), b.select(axis, 0).float(), 1e-4, 1e-5, True)
        for a, b in zip(one, other, strict=True)
        if isinstance(a, Tensor) and a.ndim > axis
    )
