"""What messages encode: speaker consistency, probes and a picture's coordinates."""

from typing import Any

import torch
from torch import Tensor

from commrl.components.coding import Codebook
from commrl.pipelines.messages.tapping import FACTS
from commrl.pipelines.messages.transcript import Transcript

SYMBOL_BITS = 4
SHUFFLES = 5
MAX_ROWS, MAX_FACTS, MAX_CLASSES, MAX_TARGETS = 16_384, 16, 64, 256
MAX_JOINED = 512  # values; a larger team's messages are averaged instead of joined
COMPONENTS, RANDOM_FEATURES = 96, 192
RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 1e3)  # for each row of training data
PICTURED = 1500


def speaker_consistency(said: Transcript, judged: Tensor) -> dict[str, float]:
    """Bits that a message, or silence, shares with its sender's action, less a shuffled control."""
    found, control, count = 0.0, 0.0, 0
    for agent in judged.nonzero()[:, 0].tolist() if said["sent"].any() else ():
        if len(rows := _sample_indices(said["acted"][:, :, agent])) < 2:
            continue
        message, sent, action = (
            said[name][:, :, agent][tuple(rows.T)] for name in ("message", "sent", "action")
        )
        symbol, action = (_symbols(message) + 1) * sent, _symbols(action)
        shuffled = [
            _information(symbol[torch.randperm(len(rows))], action) for _ in range(SHUFFLES)
        ]
        found += len(rows) * _information(symbol, action)
        control, count = control + len(rows) * sum(shuffled) / SHUFFLES, count + len(rows)
    count = count or 1
    return {"consistency": (found - control) / count, "consistency_control": control / count}


def _symbols(rows: Tensor) -> Tensor:
    """Whole numbers that stand for `rows`: exactly if they are choices, or else by k-means."""
    rows = rows.reshape(len(rows), -1)
    if not rows.is_floating_point():
        return rows.unique(dim=0, return_inverse=True)[1]
    code = Codebook(SYMBOL_BITS, rows.shape[1])
    code.fit(rows)
    return code.encode(rows)[:, 0]


def _information(one: Tensor, other: Tensor) -> float:
    def entropy(symbols: Tensor) -> float:
        shares = symbols.unique(return_counts=True)[1].double() / len(symbols)
        return float(-(shares * shares.log2()).sum())

    return entropy(one) + entropy(other) - entropy(one * (other.max() + 1) + other)


def probes(said: Transcript) -> dict[str, dict[str, Any]]:
    """Held-out scores in reading each fact and the state from the team's messages so far.

    The sender's next action is read from its one message.
    """
    if not said["sent"].any():
        return {}
    message = torch.cat([said["message"], said["sent"].unsqueeze(-1)], -1)
    now = message.flatten(2) if message[0, 0].numel() <= MAX_JOINED else message.mean(2)
    steps = _sample_indices(said["acted"].any(-1))
    at = tuple(steps.T)
    team = _features(torch.cat([now[at], now.cumsum(1)[at]], 1))
    facts = [name for name in said if name.startswith(FACTS)][:MAX_FACTS]
    found = {name.removeprefix(f"{FACTS}/"): _probe(team, said[name][at], steps) for name in facts}
    found["state"] = _probe(team, said["state"][at][:, :MAX_TARGETS], steps)
    spoken = _sample_indices(said["sent"])
    action = said["action"][tuple(spoken.T)]
    action = action if action.is_floating_point() else _symbols(action).float()
    found["next action"] = _probe(_features(said["message"][tuple(spoken.T)]), action, spoken)
    return {name: result for name, result in found.items() if result}


def _features(rows: Tensor) -> Tensor:
    """Principal components, with random rectified mixtures of them for what is not linear."""
    components = _components(
        (rows - rows.mean(0)) / rows.std(0, correction=0).clamp(min=1e-6), COMPONENTS
    )
    components = components / components.square().sum(1).mean().sqrt().clamp(min=1e-6)
    mixed = components @ torch.randn(components.shape[1], RANDOM_FEATURES) + torch.randn(
        RANDOM_FEATURES
    )
    return torch.cat([components * components.shape[1] ** 0.5, mixed.relu()], 1)


def _components(centred: Tensor, count: int) -> Tensor:
    directions = torch.linalg.eigh((centred.T @ centred).double())[1]
    return centred @ directions.flip(1)[:, :count].float()


def is_categorical(values: Tensor) -> bool:
    return (
        values.ndim == 1
        and bool((values == values.round()).all())
        and len(values.unique()) <= MAX_CLASSES
    )


def _probe(features: Tensor, target: Tensor, places: Tensor) -> dict[str, Any]:
    """Ridge regression, fitted on half of the episodes and scored on the rest.

    `places` has each row's episode and step. The control is fitted to shuffled targets.
    """
    known = target.reshape(len(target), -1).isfinite().all(1)
    features, target, (episode, step) = features[known].double(), target[known], places[known, :2].T
    fitted, checked, scored = episode % 8 < 3, episode % 8 == 3, episode % 8 > 3
    if not (fitted.any() and checked.any() and scored.any()):
        return {}
    if categorical := is_categorical(target):
        wanted = torch.nn.functional.one_hot(target.unique(return_inverse=True)[1]).double()
    else:
        wanted = target.reshape(len(target), -1).double()
        wanted = (wanted - wanted.mean(0))[:, (spread := wanted.std(0)) > 0] / spread[spread > 0]
    if wanted.shape[1] < (2 if categorical else 1):  # it never varies
        return {}
    features = features - features[fitted].mean(0)
    eigenvalues, directions = torch.linalg.eigh(features[fitted].T @ features[fitted])
    features = features @ directions

    def scores(targets: Tensor) -> Tensor:
        """For each scored row: whether it is right, or one less its squared error."""
        mean = targets[fitted].mean(0)
        moments, rows = features[fitted].T @ (targets[fitted] - mean), int(fitted.sum())
        fits = [moments / (eigenvalues + ridge * rows)[:, None] for ridge in RIDGES]
        best = min(
            fits,
            key=lambda x: float((features[checked] @ x + mean - targets[checked]).square().sum()),
        )
        guess, truth = features[scored] @ best + mean, wanted[scored]
        return (
            (guess.argmax(1) == truth.argmax(1)).double()
            if categorical
            else 1 - (guess - truth).square().mean(1)
        )

    each, control = scores(wanted), scores(wanted[torch.randperm(len(wanted))])
    totals, counts = step[scored].bincount(each), step[scored].bincount()
    return {
        "measure": "accuracy" if categorical else "R²",
        "score": float(each.mean()),
        "control": float(control.mean()),
        "by_step": [
            float(total / count) if count else None
            for total, count in zip(totals, counts, strict=True)
        ],
    }


def picture(
    said: Transcript, found: dict[str, dict[str, Any]]
) -> tuple[Tensor, Tensor, str] | None:
    """Some messages on their first two components, with the best read fact or their sender."""
    facts = {
        name: x
        for name, x in found.items()
        if f"{FACTS}/{name}" in said and x["measure"] == "accuracy"
    }
    name = max(facts, key=lambda name: facts[name]["score"] - facts[name]["control"], default=None)
    senders = torch.arange(said["sent"].shape[2]).float().expand_as(said["sent"])
    labels = said[f"{FACTS}/{name}"].unsqueeze(-1).expand_as(senders) if name else senders
    if len(rows := _sample_indices(said["sent"] & labels.isfinite(), PICTURED)) < 2:
        return None
    # A column of zeros gives even a message of one value two components.
    message = torch.nn.functional.pad(said["message"][tuple(rows.T)], [0, 1])
    return _components(message - message.mean(0), 2), labels[tuple(rows.T)], name or "sender"


def _sample_indices(chosen: Tensor, most: int = MAX_ROWS) -> Tensor:
    """The indices of at most so many of the True entries."""
    rows = chosen.nonzero()
    return rows[torch.randperm(len(rows))[:most]]
