"""Run one exported agent. This file needs only NumPy and onnxruntime; every export has a copy.

```python
agent = Agent("export", index=0)
payload = agent.send(observation, alive)   # bytes, or None if it stays silent
...                                        # with more rounds: payload = agent.reply(inbox)
action = agent.act(inbox)                  # inbox: {sender's index: payload}
```

If messages are addressed, `send` and `reply` give `{receiver's index: bytes}` instead.
"""

import json
import math
import os
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports its use to Microsoft
import onnxruntime

FORMAT = 2
_POWERS = 1 << np.arange(16, dtype=np.int32)


class Agent:
    """One agent of an exported team. Call `reset` as each of its lives begins.

    A step is `send`, then `reply` for each round after the first, then `act`.

    Args:
        folder: The folder that `commrl export` wrote.
        index: Which of the team's agents this is.
        seed: Seeds its random draws, for sampled gates and actions.

    Attributes:
        manifest: The content of `manifest.json`.
        rounds: The number of exchanges in a step; 0 for a team that sends nothing.
        memory: Its recurrent state, as one float32 vector.
        spaces: Converts an outside task's own observations and actions.
    """

    def __init__(self, folder: str | Path, index: int = 0, seed: int | None = None) -> None:
        self.manifest = manifest = json.loads(Path(folder, "manifest.json").read_bytes())
        if manifest["format"] > FORMAT:
            raise ValueError(f"this export has format {manifest['format']}; use its own agent.py")
        if not 0 <= index < manifest["agents"]:
            raise ValueError(f"index must be from 0 to {manifest['agents'] - 1}, got {index}")
        self.tensors: dict[str, Any] = {}  # the stages' inputs and outputs, by name
        self._arrays: list[Any] = []  # older onnxruntimes do not keep what is bound alive
        stages = [Path(folder, manifest["models"][index], s["name"]) for s in manifest["stages"]]
        self._stages = list(map(self._load_stage, stages, manifest["stages"]))
        if "index" in self.tensors:
            self.tensors["index"][0] = index
        self._others = [other for other in range(manifest["agents"]) if other != index]
        channels = np.array(manifest["channels"])
        self._audible = channels[self._others] == channels[index]
        self._message, self.rounds = manifest["message"], len(stages) - 1
        self._stage, self._team = -1, set(range(manifest["agents"]))
        self.spaces = Spaces(manifest, index, self.tensors["action_mask"])
        self.generator = np.random.default_rng(seed)
        self.memory = np.zeros(manifest["memory"]["size"], np.float32)

    def _load_stage(self, model: Path, stage: Mapping[str, Any]) -> tuple[Any, Any]:
        """A session bound to fixed arrays. Passing new ones to each call would double its time."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.with_suffix(".onnx"), options)
        binding, values = session.io_binding(), self.tensors
        values["scratch"] = values.pop("next_scratch", None)
        sides = [("inputs", binding.bind_ortvalue_input), ("outputs", binding.bind_ortvalue_output)]
        for side, bind in sides:
            for name, form in stage[side].items():
                array = values.setdefault(name, np.zeros(form["shape"], form["type"]))
                self._arrays.append(array)
                bind(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
        return session, binding

    def reset(self) -> None:
        """Forget the episode, but not what a defence has learned about the other agents."""
        self.memory[: self.manifest["memory"]["cleared"]] = 0

    def send(self, observation: Any, alive: Any = None, action_mask: Any = None) -> Any:
        """Begin a step, and speak in its first round.

        Args:
            observation: This agent's flat observation, `[O]`.
            alive: `[N]`, True for each living agent of the team. By default, all are alive.
            action_mask: `[A]`, True where legal. By default, every action of this agent is.

        Returns:
            The payload as bytes, or None for silence. If messages are addressed, a dictionary of
                payloads by receiver's index.
        """
        values = self.tensors
        _fill(values["observation"], np.asarray(observation, np.float32), "observation")
        if not np.isfinite(values["observation"]).all():  # it would stay in the memory
            raise ValueError("observation must be finite")
        _fill(
            values["action_mask"],
            self.spaces.offered if action_mask is None else action_mask,
            "action_mask",
        )
        if alive is not None and (
            (alive := np.ravel(alive)).size != len(self._team) or alive.max() > 1
        ):
            raise ValueError(f"alive must hold true or false for each of {len(self._team)} agents")
        values["memory"][:] = self.memory
        if "uniform" in values:
            self.generator.random(dtype=np.float32, out=values["uniform"])
        self._stage = 0
        if not self.rounds:
            return None
        living = True if alive is None else alive[self._others]
        np.logical_and(self._audible, living, out=values["alive"])
        return self._speak()

    def reply(self, inbox: Mapping[int, bytes], denied: bool = False) -> Any:
        """Hear one round, as `act` does, and return the next round's payload, as `send` does."""
        if not 0 < self._stage < self.rounds:
            raise RuntimeError(f"a step is send, {max(0, self.rounds - 1)} × reply, and act")
        self._hear(inbox, denied)
        return self._speak()

    def act(self, inbox: Mapping[int, bytes], denied: bool = False) -> Any:
        """Hear the last round, choose an action and update the memory.

        `probabilities`, or for a continuous action `scale`, then holds the action's distribution.

        Args:
            inbox: The payloads that arrived, by sender's index. One that is missing, of the wrong
                size or not finite counts as lost.
            denied: True if a budget refused this agent's last payload.

        Returns:
            The action's index, or an array if it is multi-discrete or continuous.
        """
        if self._stage != self.rounds:
            raise RuntimeError(f"a step is send, {max(0, self.rounds - 1)} × reply, and act")
        if self.rounds:
            self._hear(inbox, denied)
        self._run()
        values, greedy = self.tensors, self.manifest["greedy"]
        self.memory, action = values["next_memory"].copy(), values["action"].copy()
        if "scale" in values:
            self.scale = values["scale"].copy()
            action = action if greedy else self.generator.normal(action, self.scale)
            return action.clip(-self.spaces.largest, self.spaces.largest)
        self.probabilities = chances = values["probabilities"].copy()
        if not greedy:
            action = (chances / self.generator.exponential(size=chances.shape)).argmax(-1)
        return action if chances.ndim > 1 else action.item()

    @property
    def bid(self) -> float:
        """Under a budget, the importance claimed for the last payload."""
        return float(self.tensors["bid"][0])

    @property
    def distrusted(self) -> list[int]:
        """The agents in whom a defence had under half of its trust, at the last `act`."""
        trust = self.tensors.get("trust", ())
        return [other for other, share in zip(self._others, trust, strict=False) if share < 0.5]

    def _run(self) -> None:
        session, binding = self._stages[self._stage]
        self._stage += 1
        session.run_with_iobinding(binding)

    def _speak(self) -> Any:
        self._run()
        packet, sent = self.tensors["packet"], self.tensors["sent"]
        if not self._message.get("addressed"):
            return pack(packet, self._message) if sent[0] else None
        living = zip(self._others, self.tensors["alive"], strict=True)
        return {
            to: pack(packet[to], self._message) for to, alive in living if alive and sent[to, 0]
        }

    def _hear(self, inbox: Mapping[int, bytes], denied: bool) -> None:
        """A payload that is missing, of the wrong size or not finite counts as lost."""
        if not inbox.keys() <= self._team:
            raise ValueError(f"inbox must have senders' indices as its keys, got {list(inbox)}")
        values, blank = self.tensors, bytes(self._message["bytes"])
        payloads = [inbox.get(other) or b"" for other in self._others]
        whole = [len(payload) == len(blank) for payload in payloads]
        joined = b"".join([p if ok else blank for p, ok in zip(payloads, whole, strict=True)])
        values["packets"][:], values["delivered"][:] = unpack(joined, self._message), whole
        if not np.isfinite(values["packets"]).all():
            values["delivered"] &= np.isfinite(values["packets"]).all(1)
        if "denied" in values:
            values["denied"][0] = denied


class Spaces:
    """Converts between an outside task's own observations and actions, and an `Agent`'s."""

    def __init__(self, manifest: Mapping[str, Any], index: int, legal: Any) -> None:
        self._legal = legal  # the agent's mask of this step
        self._own = own = (manifest.get("spaces") or {index: {}})[index]
        self._size = manifest["stages"][0]["inputs"]["observation"]["shape"]
        self.offered = np.array(own.get("offered", [True] * manifest["actions"]))
        self._low, self._high = np.array(own.get("bounds", [[], []]), np.float32)  # NaN: none
        self.largest = np.full(manifest["actions"], np.inf if own else 1, np.float32)
        self.largest[np.flatnonzero(np.isfinite(self._high - self._low))] = 1

    def observation(self, given: Any) -> Any:
        """Flatten a PettingZoo observation, of any structure but an image, for `send`."""
        if not self._own.get("fields"):
            raise ValueError("this task's observations must be given already flat")
        flat = np.zeros(self._size, np.float32)
        for field in self._own["fields"]:
            value = np.ravel(reduce(getitem, field["path"], given))
            if "counts" in field:
                choices = zip(value - field["firsts"], field["counts"], strict=True)
                value = np.hstack([np.arange(count) == chosen for chosen, count in choices])
                if value.sum() < len(field["counts"]):
                    raise ValueError(f"the observation at {field['path']} is not in its space")
            place = flat[field["start"] :][: field["size"]]
            _fill(place, value / field.get("divisor", 1), f"the observation at {field['path']}")
        return flat

    def action(self, chosen: Any) -> Any:
        """Convert `act`'s result to the task's own: a number, a flat array or nested arrays."""
        if not self._own:
            return chosen
        flat, nesting = self._flat_action(chosen), self._own.get("nesting")
        return flat if nesting is None else _nested(nesting, iter(np.ravel(flat)))

    def _flat_action(self, chosen: Any) -> Any:
        chosen, low, high, firsts = np.ravel(chosen), self._low, self._high, self._own["firsts"]
        if len(low):
            scaled = low + (chosen[: len(low)] + 1) / 2 * (high - low)
            return np.fmin(
                np.fmax(np.where(np.isnan(scaled), chosen[: len(low)], scaled), low), high
            )
        if chosen.dtype.kind == "f":  # a discrete agent in a continuous team scores each option
            scores = np.where(self._legal, chosen, -np.inf)[: len(firsts) * self._own["width"]]
            chosen = scores.reshape(len(firsts), -1).argmax(1)
        chosen = chosen[: len(firsts)] + firsts
        return chosen if len(firsts) > 1 else chosen.item()


def _nested(nesting: Any, values: Any) -> Any:
    """`nesting` is dictionaries and lists of shapes, each written as in "2 3"."""
    if isinstance(nesting, dict):
        return {key: _nested(part, values) for key, part in nesting.items()}
    if isinstance(nesting, list):
        return tuple(_nested(part, values) for part in nesting)
    shape = tuple(map(int, nesting.split()))
    array = np.array([next(values) for _ in range(math.prod(shape))]).reshape(shape)
    return array if shape else array.item()


def pack(packet: Any, message: Mapping[str, Any]) -> bytes:
    """The bytes of a `packet`, `[values]`, in the format of the manifest's `message`.

    That is little-endian float32, or each number's bits from the lowest, padded to a whole byte.
    """
    if message["coding"] == "float32":
        return bytes(packet.astype("<f4", copy=False).tobytes())
    bits = packet[:, None] & _POWERS[: message["bits_per_value"]]
    return np.packbits(bits, bitorder="little").tobytes()


def unpack(payloads: bytes, message: Mapping[str, Any]) -> Any:
    """The inverse of `pack`: from concatenated payloads to packets, `[senders, values]`."""
    values, width = message["values"], message["bits_per_value"]
    if message["coding"] == "float32":
        return np.frombuffer(payloads, "<f4").reshape(-1, values)
    rows = np.frombuffer(payloads, np.uint8).reshape(-1, message["bytes"])
    bits = np.unpackbits(rows, 1, values * width, bitorder="little").reshape(-1, values, width)
    return bits @ _POWERS[:width]


def _fill(array: Any, given: Any, name: str) -> None:
    if (given := np.asarray(given).ravel()).size != array.size:
        raise ValueError(f"{name} must have {array.size} values, got {given.size}")
    array[:] = given
