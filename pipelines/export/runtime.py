"""Run one exported agent. This file needs only NumPy and onnxruntime; every export has a copy.

agent = Agent("export", index=0)
payload = agent.send(observation, alive)   # bytes, or None if it stays silent
...                                        # with more rounds: payload = agent.reply(inbox)
action = agent.act(inbox)                  # inbox: {sender's index: payload}
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

FORMAT = 1
_DENIED = {False: np.array([False]), True: np.array([True])}
_POWERS = 1 << np.arange(16, dtype=np.int32)


class Agent:
    """Agent `index` of the team exported to `folder`. Call `reset` as each of its lives begins."""

    def __init__(self, folder: str | Path, index: int = 0, seed: int | None = None) -> None:
        self.manifest = manifest = json.loads(Path(folder, "manifest.json").read_bytes())
        if manifest["format"] > FORMAT:
            raise ValueError(f"this export has format {manifest['format']}; use its own agent.py")
        if not 0 <= index < manifest["agents"]:
            raise ValueError(f"index must be from 0 to {manifest['agents'] - 1}, got {index}")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._sessions = [
            onnxruntime.InferenceSession(
                Path(folder, manifest["models"][index], f"{stage['name']}.onnx"), options
            )
            for stage in manifest["stages"]
        ]
        self._others = [other for other in range(manifest["agents"]) if other != index]
        self._message, self.rounds = manifest["message"], len(self._sessions) - 1
        self._names = [(list(s["inputs"]), list(s["outputs"])) for s in manifest["stages"]]
        self._everyone = np.ones(len(self._others), bool)
        self._anything = np.ones(manifest["actions"], bool)
        self._values: dict[str, Any] = {}
        self._stage = 0
        self.generator = np.random.default_rng(seed)
        self.memory = np.zeros(manifest["memory"]["size"], np.float32)

    def reset(self) -> None:
        """Forget the episode, but not what a defence has learned about the other agents."""
        self.memory[: self.manifest["memory"]["cleared"]] = 0

    def send(self, observation: Any, alive: Any = None, action_mask: Any = None) -> bytes | None:
        """Begin a step. `alive` covers the whole team; by default all live, and all is legal."""
        self._stage = 0
        self._values = {
            "observation": np.asarray(observation, np.float32),
            "alive": self._everyone if alive is None else _flags(alive)[self._others],
            "action_mask": self._anything if action_mask is None else _flags(action_mask),
            "memory": self.memory,
            "uniform": self.generator.random(self.manifest["draws"], np.float32),
        }
        return self._speak() if self.rounds else None

    def reply(self, inbox: Mapping[int, bytes], denied: bool = False) -> bytes | None:
        """Hear one round and speak in the next. `denied`: a budget refused the last payload."""
        if not 0 < self._stage < self.rounds:
            raise RuntimeError(f"a step is send, {max(0, self.rounds - 1)} × reply, and act")
        self._hear(inbox, denied)
        return self._speak()

    def act(self, inbox: Mapping[int, bytes], denied: bool = False) -> int:
        """Hear the last round and choose. `probabilities` then holds the action distribution."""
        if self._stage != self.rounds or not self._values:
            raise RuntimeError(f"a step is send, {max(0, self.rounds - 1)} × reply, and act")
        if self.rounds:
            self._hear(inbox, denied)
        self.probabilities, action, self.memory = self._run()
        if self.manifest["greedy"]:
            return int(action[0])
        chances = self.probabilities.astype(float)
        return int(self.generator.choice(len(chances), p=chances / chances.sum()))

    @property
    def bid(self) -> float:
        """Under a budget, the importance claimed for the last payload."""
        return float(self._values["bid"][0])

    def _run(self) -> list[Any]:
        (inputs, outputs), session = self._names[self._stage], self._sessions[self._stage]
        self._stage += 1
        return session.run(outputs, {name: self._values[name] for name in inputs})

    def _speak(self) -> bytes | None:
        self._values.update(zip(self._names[self._stage][1], self._run(), strict=True))
        self._values["scratch"] = self._values["next_scratch"]
        return pack(self._values["packet"], self._message) if self._values["sent"][0] else None

    def _hear(self, inbox: Mapping[int, bytes], denied: bool) -> None:
        """A payload that is missing, of the wrong size or not finite counts as lost."""
        blank = bytes(self._message["bytes"])
        payloads = [inbox.get(other) or b"" for other in self._others]
        whole = [len(payload) == len(blank) for payload in payloads]
        joined = b"".join(p if ok else blank for p, ok in zip(payloads, whole, strict=True))
        packets = unpack(joined, self._message)
        delivered = np.array(whole, bool)
        if packets.dtype.kind == "f" and not np.isfinite(packets).all():
            delivered &= np.isfinite(packets).all(1)
        self._values.update(packets=packets, delivered=delivered, denied=_DENIED[bool(denied)])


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


def _flags(given: Any) -> Any:
    return np.asarray(given, bool).ravel()
