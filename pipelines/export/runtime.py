"""Run one exported agent. This file needs only NumPy and onnxruntime; every export has a copy.

agent = Agent("export", index=0)
payload = agent.send(observation, alive)   # bytes, or None if it stays silent
...                                        # with more rounds: payload = agent.reply(inbox)
action = agent.act(inbox)                  # inbox: {sender's index: payload}
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports its use to Microsoft
import onnxruntime

FORMAT = 1
_POWERS = 1 << np.arange(16, dtype=np.int32)


class Agent:
    """Agent `index` of the team exported to `folder`. Call `reset` as each of its lives begins."""

    def __init__(self, folder: str | Path, index: int = 0, seed: int | None = None) -> None:
        self.manifest = manifest = json.loads(Path(folder, "manifest.json").read_bytes())
        if manifest["format"] > FORMAT:
            raise ValueError(f"this export has format {manifest['format']}; use its own agent.py")
        if not 0 <= index < manifest["agents"]:
            raise ValueError(f"index must be from 0 to {manifest['agents'] - 1}, got {index}")
        self._values: dict[str, Any] = {}
        self._arrays: list[Any] = []  # older onnxruntimes do not keep what is bound alive
        stages = [Path(folder, manifest["models"][index], s["name"]) for s in manifest["stages"]]
        self._stages = list(map(self._bound, stages, manifest["stages"]))
        self._others = [other for other in range(manifest["agents"]) if other != index]
        channels = np.array(manifest["channels"])
        self._audible = channels[self._others] == channels[index]
        self._message, self.rounds = manifest["message"], len(stages) - 1
        self._stage, unbounded = -1, manifest.get("unbounded")
        self._largest = np.where(unbounded[index] if unbounded else False, np.inf, 1).astype("f4")
        self.generator = np.random.default_rng(seed)
        self.memory = np.zeros(manifest["memory"]["size"], np.float32)

    def _bound(self, model: Path, stage: Mapping[str, Any]) -> tuple[Any, Any]:
        """A session that works on fixed arrays: handing them over anew would double its time."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.with_suffix(".onnx"), options)
        binding, values = session.io_binding(), self._values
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

    def send(self, observation: Any, alive: Any = None, action_mask: Any = None) -> bytes | None:
        """Begin a step. `alive` covers the whole team; by default all live, and all is legal."""
        values = self._values
        _fill(values["observation"], np.asarray(observation, np.float32), "observation")
        _fill(values["action_mask"], action_mask, "action_mask")
        values["memory"][:] = self.memory
        if "uniform" in values:
            self.generator.random(dtype=np.float32, out=values["uniform"])
        self._stage = 0
        if not self.rounds:
            return None
        living = True if alive is None else np.ravel(alive)[self._others]
        np.logical_and(self._audible, living, out=values["alive"])
        return self._speak()

    def reply(self, inbox: Mapping[int, bytes], denied: bool = False) -> bytes | None:
        """Hear one round and speak in the next. `denied`: a budget refused the last payload."""
        if not 0 < self._stage < self.rounds:
            raise RuntimeError(f"a step is send, {max(0, self.rounds - 1)} × reply, and act")
        self._hear(inbox, denied)
        return self._speak()

    def act(self, inbox: Mapping[int, bytes], denied: bool = False) -> Any:
        """Hear the last round and choose: an index, or an array if the action has several values.

        `probabilities`, or for a continuous action `scale`, then holds its distribution.
        """
        if self._stage != self.rounds:
            raise RuntimeError(f"a step is send, {max(0, self.rounds - 1)} × reply, and act")
        if self.rounds:
            self._hear(inbox, denied)
        self._run()
        values, greedy = self._values, self.manifest["greedy"]
        self.memory, action = values["next_memory"].copy(), values["action"].copy()
        if "scale" in values:
            self.scale = values["scale"].copy()
            action = action if greedy else self.generator.normal(action, self.scale)
            return action.clip(-self._largest, self._largest)
        self.probabilities = chances = values["probabilities"].copy()
        if not greedy:
            action = (chances / self.generator.exponential(size=chances.shape)).argmax(-1)
        return action if chances.ndim > 1 else action.item()

    @property
    def bid(self) -> float:
        """Under a budget, the importance claimed for the last payload."""
        return float(self._values["bid"][0])

    def _run(self) -> None:
        session, binding = self._stages[self._stage]
        self._stage += 1
        session.run_with_iobinding(binding)

    def _speak(self) -> bytes | None:
        self._run()
        return pack(self._values["packet"], self._message) if self._values["sent"][0] else None

    def _hear(self, inbox: Mapping[int, bytes], denied: bool) -> None:
        """A payload that is missing, of the wrong size or not finite counts as lost."""
        values, blank = self._values, bytes(self._message["bytes"])
        payloads = [inbox.get(other) or b"" for other in self._others]
        whole = [len(payload) == len(blank) for payload in payloads]
        joined = b"".join([p if ok else blank for p, ok in zip(payloads, whole, strict=True)])
        values["packets"][:], values["delivered"][:] = unpack(joined, self._message), whole
        if not np.isfinite(values["packets"]).all():
            values["delivered"] &= np.isfinite(values["packets"]).all(1)
        if "denied" in values:
            values["denied"][0] = denied


def pack(packet: Any, message: Mapping[str, Any]) -> bytes:
    """Little-endian float32, or each number's bits from the lowest, padded to a whole byte."""
    if message["coding"] == "float32":
        return bytes(packet.astype("<f4", copy=False).tobytes())
    bits = packet[:, None] & _POWERS[: message["bits_per_value"]]
    return np.packbits(bits, bitorder="little").tobytes()


def unpack(payloads: bytes, message: Mapping[str, Any]) -> Any:
    """The packets [senders, values] in some payloads laid end to end."""
    values, width = message["values"], message["bits_per_value"]
    if message["coding"] == "float32":
        return np.frombuffer(payloads, "<f4").reshape(-1, values)
    rows = np.frombuffer(payloads, np.uint8).reshape(-1, message["bytes"])
    bits = np.unpackbits(rows, 1, values * width, bitorder="little").reshape(-1, values, width)
    return bits @ _POWERS[:width]


def _fill(array: Any, given: Any, name: str) -> None:
    """With ones, if nothing is given."""
    if given is not None and (given := np.asarray(given).ravel()).size != array.size:
        raise ValueError(f"{name} must have {array.size} values, got {given.size}")
    array[:] = 1 if given is None else given
