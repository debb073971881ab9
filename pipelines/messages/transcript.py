"""Episodes as plain arrays: who said what to whom, and what each saw and did."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from commrl.components import other_living
from commrl.components.aggregators import WEIGHTS
from commrl.components.channel import Meter
from commrl.core import compact, keys
from commrl.core.keys import Key
from commrl.pipelines.messages.tapping import FACTS
from commrl.pipelines.policy import Policy
from commrl.pipelines.policy.policy import acting_mask

# By name, each [episodes, steps, ...]; a fact is `facts/NAME`.
Transcript = dict[str, Tensor]


def on_air(policy: Policy) -> list[Sequence[Key]]:
    """For each round, the slots of the gate and of what went through it, after any coding."""
    meters = (node for node in policy.graph.nodes if isinstance(node.module, Meter))
    metered = [node.reads[-len(node.module.in_keys) :][node.module.on_air] for node in meters]
    if metered or not policy.modules_of("channel"):
        return list(metered)
    # A recipe's own channel may count its bits in some other way.
    carried = [(keys.AGENTS, key[-1]) for key in policy.graph.written if key == keys.received(key)]
    return [
        [keys.SENT if policy.writes(keys.SENT) else keys.ALIVE, *filter(policy.writes, carried)]
    ]


def slots_to_keep(policy: Policy) -> list[Key]:
    links = filter(policy.writes, (keys.DELIVERED, WEIGHTS))
    return [*(slot for slots in on_air(policy) for slot in slots), *links]


def attention(policy: Policy, episodes: TensorDictBase) -> Tensor:
    """`[B, T, N, N]`: a receiver's share of weight on each sender and itself, in the last round."""
    acted = acting_mask(episodes)
    weight = episodes.get(keys.DELIVERED, torch.zeros_like(acted)) * (acted & acted.mT)
    weight = weight * episodes.get(WEIGHTS, 1.0) * episodes.get(keys.TRUST, 1.0)
    if not all(getattr(module, "include_own", True) for module in policy.modules()):
        weight = weight * ~torch.eye(weight.shape[-1], dtype=torch.bool, device=weight.device)
    return weight / weight.sum(-1, keepdim=True).clamp(min=1e-9)


def transcribe(policy: Policy, episodes: TensorDictBase) -> Transcript:
    """All but the observations, which may be far larger than the rest."""
    episodes, rounds = episodes[:, :-1], on_air(policy)
    acted = acting_mask(episodes)
    gates = [_open(episodes[gate], acted) for gate, *_ in rounds]
    said = [
        (episodes[slot] * gate).flatten(3)
        for gate, (_, *slots) in zip(gates, rounds, strict=True)
        for slot in slots
    ]
    found = {
        "acted": acted[..., 0],
        "sent": torch.cat([torch.zeros_like(acted), *(x.flatten(3) for x in gates)], -1).any(-1),
        "message": torch.cat([torch.zeros_like(acted[..., :0]).float(), *said], -1),
        "weight": attention(policy, episodes),
        "action": episodes[keys.ACTION],
        "reward": episodes[keys.after(keys.REWARD)][..., 0],
        "state": episodes[keys.STATE],
    }
    for name, fact in episodes.get(FACTS, {}).items():
        found[f"{FACTS}/{name}"] = fact.where(episodes[keys.VALID], math.nan)[..., 0]
    return {name: value.cpu() for name, value in found.items()}


def _open(gate: Tensor, acted: Tensor) -> Tensor:
    """Addressed packets count on links to others, and lie side by side in the receivers' order."""
    return gate.bool() & (other_living(acted) if gate.ndim > acted.ndim else acted)


def observations(episodes: TensorDictBase, size: int) -> Tensor:
    return compact.dense(episodes[:, :-1][keys.OBSERVATION], size).cpu()


def joined(batches: Sequence[Transcript]) -> Transcript:
    """Concatenate them. Shorter batches are padded with zeros, and facts with NaN."""
    steps = max(batch["acted"].shape[1] for batch in batches)

    def padded(batch: Transcript, name: str) -> Tensor:
        value = batch.get(name, torch.empty(len(batch["acted"]), 0))
        shape = (len(value), steps - value.shape[1], *value.shape[2:])
        return torch.cat(
            [value, value.new_full(shape, math.nan if name.startswith(FACTS) else 0)], 1
        )

    names = dict.fromkeys(name for batch in batches for name in batch)
    return {name: torch.cat([padded(batch, name) for batch in batches]) for name in names}
