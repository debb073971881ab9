"""A method is a choice of parts. Swap one with `dataclasses.replace`."""

from collections.abc import Callable
from dataclasses import dataclass

from tensordict.nn import TensorDictModuleBase as Module

from commrl.components import BroadcastChannel
from commrl.components.gates import Spoke
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.core.keys import Key
from commrl.pipelines.policy.graph import leaves
from commrl.pipelines.policy.policy import Policy


@dataclass(frozen=True, kw_only=True)
class Parts:
    """A method, as the modules that fill each place in an agent's step.

    ```text
    encoder → scorer → rounds × (speaker → gate → channel → receiver → listener) → head → losses
    ```

    Only `head` is required. Change a field with `dataclasses.replace`. Shapes are in
    `commrl.core.keys`.

    Attributes:
        encoder: Reads the observation, and writes what later parts need, such as `HIDDEN`.
        scorer: Writes `IMPORTANCE`, `[*B, N, 1]`.
        speaker: Writes `MESSAGE`: `[*B, N, D]`, or if addressed `[*B, N, N, D]`, sender by
            receiver.
        gate: Writes `SENT`: `[*B, N, 1]` or `[*B, N, N, 1]`, True or 1 where the message is sent.
        channel: The only part that may pass values between agents. Leave it None to get the link
            that the run's settings describe, which carries just what the receiver reads.
        receiver: Reads `keys.received(MESSAGE)`, `[*B, R, N, D]`, and writes `INBOX`.
        listener: Runs after the receiver in every round.
        between_rounds: Runs before every round but the first.
        rounds: The number of exchanges in a step. All use the same modules.
        bits: If set, a message's values lie in `[0, 1]`, and outside training each is rounded to
            this many bits.
        head: Writes `ACTION`, and what the learner trains, as `build.head` does.
        losses: A `Loss`, or a `Chain` of them with any parts that only they read.
    """

    encoder: Module | None = None
    scorer: Module | None = None
    speaker: Module | None = None
    gate: Module | None = None
    channel: Module | None = None
    receiver: Module | None = None
    listener: Module | None = None
    between_rounds: Module | None = None
    rounds: int = 1
    bits: int | None = None
    head: Module
    losses: Module | None = None

    def policy(self, *extra: Module, kind: Callable[..., Policy] = Policy) -> Policy:
        """Chain the parts, then `extra`, into a `Policy`. With no `channel`, the link is perfect.

        Raises:
            InputError: If a part reads a key that nothing writes, or none writes `ACTION`.
        """
        numbers = ("rounds", "bits")
        named = {k: part for k, part in vars(self).items() if part is not None and k not in numbers}
        if self.channel is None and self.receiver is not None:
            named["channel"] = BroadcastChannel(self.payload())
        exchange = ["speaker", "gate", "channel", "receiver", "listener"]
        later = ["between_rounds", *exchange] * (self.rounds - 1)
        if any(keys.SPOKE in getattr(part, "carries", ()) for part in leaves(named.values())):
            named["spoke"] = Spoke()
        order = ["encoder", "scorer", *exchange, *later, "spoke", "head", "losses"]
        order = [name for name in order if name in named]
        policy = kind(*(named[name] for name in order), *extra)
        policy.places = {name: order.index(name) for name in order}
        policy.require(keys.ACTION, "acting")
        return policy

    def payload(self) -> list[Key]:
        """What a message holds: the keys whose received form the receiver reads."""
        assert self.receiver is not None
        received_keys = [key for key in self.receiver.in_keys if key == keys.received(key)]
        payload: list[Key] = [
            (keys.AGENTS, key[-1]) for key in received_keys if key != keys.DELIVERED
        ]
        if not payload:
            raise InputError(
                f"{type(self.receiver).__name__} reads nothing that a channel delivers, such as "
                f"{keys.name(keys.received(keys.MESSAGE))}"
            )
        return payload
