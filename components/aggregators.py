"""Who is heard. Each aggregator turns what was received into an inbox `[*B, N, D]`."""

import torch
from torch import Tensor

from commrl.components.channel import own, to_agents
from commrl.components.part import Chain, Part
from commrl.core import keys
from commrl.core.keys import Key

WEIGHTS = ("channel", "weights")  # [*B, R, N]
RECEIVED = keys.received(keys.MESSAGE)


def mean_inbox(received: Tensor, delivered: Tensor, include_own: bool) -> Tensor:
    """Average what arrived; zero if nothing did. Linear in N on a broadcast channel.

    received `[*B, R, N, D]`, delivered `[*B, R, N]`, True where it arrived -> `[*B, N, D]`
    """
    heard = delivered.unsqueeze(-1).float()
    total, count = received.sum(-2), heard.sum(-2)
    if not include_own:
        total, count = total - own(received), count - own(heard)
    return to_agents(total / count.clamp(min=1), received.shape[-2])


def delivered_softmax(score: Tensor, delivered: Tensor) -> Tensor:
    """A softmax over the senders that were delivered; score and delivered are [*B, R, N].

    A sender that was not delivered gets the weight 1 / N rather than 0. Its message is all zeros,
    so the inbox is the same, but a closed straight-through gate then still receives a gradient.
    """
    weights = score.masked_fill(~delivered, torch.finfo(score.dtype).min).softmax(-1)
    return weights.where(delivered, 1 / delivered.shape[-1])


class MeanInbox(Part):
    """Write `inbox` `[*B, N, D]`: the mean of the messages that arrived, or zeros if none did.

    It reads the received `message` `[*B, R, N, D]` and `delivered` `[*B, R, N]`. An agent's own
    message counts only with `include_own`.
    """

    def __init__(self, include_own: bool = False) -> None:
        super().__init__([RECEIVED, keys.DELIVERED], [keys.INBOX])
        self.include_own = include_own

    def compute(self, received: Tensor, delivered: Tensor) -> Tensor:
        return mean_inbox(received, delivered, self.include_own)


class IC3NetInbox(Part):
    """Write `inbox` `[*B, N, D]` as IC3Net's code does, from the received `message`.

    That is the sum of the others' messages, divided by the number of other living agents. An agent
    whose own gate is shut hears nothing.
    """

    include_own = False

    def __init__(self) -> None:
        super().__init__([RECEIVED, keys.SENT, keys.ALIVE], [keys.INBOX])

    def compute(self, received: Tensor, sent: Tensor, alive: Tensor) -> Tensor:
        others = (alive.sum(-2, keepdim=True) - 1).clamp(min=1)
        return (received.sum(-2) - own(received)) * (sent / others)


class ImportanceWeights(Part):
    """Write `weights` `[*B, R, N]`: a softmax of the received `score` over the senders delivered.

    With `count_silent` it runs over all living agents as in the paper, a missing score being 0.
    """

    def __init__(self, score: Key = keys.SALIENCE, count_silent: bool = False) -> None:
        super().__init__([keys.received(score), keys.DELIVERED, keys.ALIVE], [WEIGHTS])
        self.count_silent = count_silent

    def compute(self, score: Tensor, delivered: Tensor, alive: Tensor) -> Tensor:
        return delivered_softmax(score.squeeze(-1), alive.mT if self.count_silent else delivered)


class WeightedSum(Part):
    """Write `inbox` `[*B, N, D]`: the received messages, summed by `weights` `[*B, R, N]`."""

    def __init__(self) -> None:
        super().__init__([RECEIVED, WEIGHTS], [keys.INBOX])

    def compute(self, received: Tensor, weights: Tensor) -> Tensor:
        if weights.shape[-2] > received.shape[-3]:
            return weights @ received.squeeze(-3)
        return to_agents((weights.unsqueeze(-1) * received).sum(-2), received.shape[-2])


class ImportanceAttention(Chain):
    """Write `inbox` `[*B, N, D]`: IMMAC's `c = Σ α_i · sent_i · h_i`, one's own term included.

    α is `ImportanceWeights`, which takes the arguments. Each message carries its `score`.
    """

    def __init__(self, score: Key = keys.SALIENCE, count_silent: bool = False) -> None:
        super().__init__(ImportanceWeights(score, count_silent), WeightedSum())


class KeepLast(Part):
    """Use each sender's last message in place of one that does not arrive.

    It rewrites the received `key` `[*B, R, N, width]` and `delivered`, so any aggregator can follow
    it. It also writes `age` `[*B, N, N]`, receiver by sender: the exchanges since each message
    arrived, and 0 where there is none.

    Args:
        agents: N.
        width: The size of a message.
        most: A message is dropped after this many exchanges.
        key: The sender's key, such as `MESSAGE`.
    """

    def __init__(self, agents: int, width: int, most: int, key: Key = keys.MESSAGE) -> None:
        kept = (keys.AGENTS, f"kept_{keys.path(key)[-1]}")
        heard = [keys.received(key), keys.DELIVERED]
        super().__init__([*heard, kept], [*heard, keys.AGE, kept], {kept: agents * (width + 1)})
        self.most = most

    def compute(self, received: Tensor, delivered: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
        # Each kept message ends with its age plus one, so the zeroed state means "no message".
        kept = kept.unflatten(-1, (delivered.shape[-1], -1))
        older = kept[..., -1] > 0
        known = delivered | (older & (kept[..., -1] <= self.most))
        age = kept[..., -1] * (known & ~delivered)
        message = received.where(delivered.unsqueeze(-1), kept[..., :-1] * known.unsqueeze(-1))
        count = ((age + 1) * known).unsqueeze(-1)
        return message, known, age, torch.cat([message, count], -1).flatten(-2)
