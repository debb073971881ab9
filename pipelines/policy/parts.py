"""A method is a choice of parts. Swap one with `dataclasses.replace`."""

from dataclasses import dataclass

from tensordict.nn import TensorDictModuleBase as Module

from commrl.components import BroadcastChannel
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.pipelines.policy.policy import Policy


@dataclass(frozen=True, kw_only=True)
class Parts:
    """encoder → scorer → rounds × (speaker → gate → channel → receiver → listener) → head."""

    encoder: Module  # observation → embedding or hidden
    scorer: Module | None = None  # → importance
    speaker: Module | None = None  # → message
    gate: Module | None = None  # → sent
    channel: Module | None = None  # by default, a broadcast of just what the receiver reads
    receiver: Module | None = None  # → inbox
    listener: Module | None = None  # follows every round
    between_rounds: Module | None = None
    rounds: int = 1
    head: Module  # → action

    def policy(self) -> Policy:
        """Chain the parts. A key that does not connect is an error that names it."""
        exchange = [self.speaker, self.gate, self._channel(), self.receiver, self.listener]
        later = [self.between_rounds, *exchange] * (self.rounds - 1)
        chain = [self.encoder, self.scorer, *exchange, *later, self.head]
        policy = Policy(*(module for module in chain if module is not None))
        policy.require(keys.ACTION, "acting")
        return policy

    def _channel(self) -> Module | None:
        if self.channel is not None or self.receiver is None:
            return self.channel
        heard = [key for key in self.receiver.in_keys if key == keys.received(key)]
        payload = [(keys.AGENTS, key[-1]) for key in heard if key != keys.DELIVERED]
        if not payload:
            raise InputError(
                f"{type(self.receiver).__name__} reads nothing that a channel delivers, such as "
                f"{keys.name(keys.received(keys.MESSAGE))}"
            )
        return BroadcastChannel(payload)
