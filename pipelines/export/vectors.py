"""Test vectors: a few steps of an exported agent, against which any port of it can be checked."""

from pathlib import Path
from typing import Any

import numpy as np

STEPS, LIFE = 8, 5
_KEPT = ("uniform", "probabilities", "scale", "action")


def vectors_of(runtime: Any, folder: Path, index: int) -> dict[str, Any]:
    """Record a few steps on made-up observations, with its own earlier payloads as the inbox."""
    agent, generator = runtime.Agent(folder, index, seed=0), np.random.default_rng(0)
    count, size = agent.manifest["agents"], agent.manifest["stages"][0]["inputs"]["observation"]
    earlier: list[bytes] = []
    steps = []
    for step in range(STEPS):
        observation = (
            generator.random(size["shape"]) * (generator.random(size["shape"]) < 0.3)
        ).round(2)
        alive = (generator.random(count) < 0.9) | (np.arange(count) == index)
        if born := step % LIFE == 0:
            agent.reset()
        said, rounds, inbox = agent.send(observation, alive), [], dict[int, bytes]()
        for exchange in range(agent.rounds):
            said = agent.reply(inbox) if exchange else said
            earlier += list(said.values()) if isinstance(said, dict) else [said] if said else []
            senders = [
                other for other in range(count) if other != index and generator.random() < 0.7
            ]
            inbox = {
                other: earlier[generator.integers(len(earlier))] for other in senders if earlier
            }
            rounds.append({"outbox": _as_text(said), "inbox": _as_text(inbox)})
        agent.act(inbox)
        given = {"born": born, "observation": observation.tolist(), "alive": alive.tolist()}
        given["action_mask"] = agent.spaces.offered.tolist()
        tensors = {name: agent.tensors[name].tolist() for name in _KEPT if name in agent.tensors}
        steps.append(given | {"rounds": rounds} | tensors)
    return {"index": index, "steps": steps}


def _as_text(payloads: Any) -> Any:
    if isinstance(payloads, dict):
        return {str(agent): payload.hex() for agent, payload in payloads.items()}
    return payloads and payloads.hex()
