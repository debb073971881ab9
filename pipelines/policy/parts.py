"""A method is a choice of parts. Swap one with `dataclasses.replace`."""

from collections.abc import Callable
from dataclasses import dataclass

from tensordict.nn import TensorDictModuleBase as Module

from commrl.components import BroadcastChannel
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.core.keys import Key
from commrl.pipelines.policy.policy import Policy


@dataclass(frozen=True, kw_only=True)
class Parts:
    """encoder → scorer → rounds × (speaker → gate → channel → receiver → listener) → head."""

    encoder: Module | None = None  # observation → embedding or hidden
    scorer: Module | None = None  # → importance
    speaker: Module | None = None  # → message
    gate: Module | None = None  # → sent
    channel: Module | None = None  # by default, a broadcast of just what the receiver reads
    receiver: Module | None = None  # → inbox
    listener: Module | None = None  # follows every round
    between_rounds: Module | None = None
    rounds: int = 1
    bits: int | None = None  # outside training, each value in [0, 1] is sent in this many
    head: Module  # → action
    losses: Module | None = None  # a `Loss`, or a chain of them with parts that only they read

    def policy(self, *extra: Module, kind: Callable[..., Policy] = Policy) -> Policy:
        """Chain the parts, then `extra`. A key that does not connect is an error that names it."""
        named = {name: part for name, part in vars(self).items() if part is not None}
        if self.channel is None and self.receiver is not None:
            named["channel"] = BroadcastChannel(self.payload())
        exchange = ["speaker", "gate", "channel", "receiver", "listener"]
        later = ["between_rounds", *exchange] * (self.rounds - 1)
        order = ["encoder", "scorer", *exchange, *later, "head", "losses"]
        order = [name for name in order if name in named]
        policy = kind(*(named[name] for name in order), *extra)
        policy.places = {name: order.index(name) for name in order}
        policy.require(keys.ACTION, "acting")
        return policy

    def payload(self) -> list[Key]:
        """What a message holds: the keys whose received form the receiver reads."""
        assert self.receiver is not None
        heard = [key for key in self.receiver.in_keys if key == keys.received(key)]
        payload: list[Key] = [(keys.AGENTS, key[-1]) for key in heard if key != keys.DELIVERED]
        if not payload:
            raise InputError(
                f"{type(self.receiver).__name__} reads nothing that a channel delivers, such as "
                f"{keys.name(keys.received(keys.MESSAGE))}"
            )
        return payload
