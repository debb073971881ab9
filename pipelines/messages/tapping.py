"""A trained policy whose agents hear something other than what was sent, or are another run's.

It acts where the channel's outputs reach the other parts, so it serves any method and channel.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from commrl.components.packets import is_own
from commrl.components.part import as_tuple
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.core.keys import Key
from commrl.envs import TaskEnv
from commrl.pipelines.policy import Policy
from commrl.pipelines.policy.graph import Node
from commrl.pipelines.policy.policy import State
from commrl.pipelines.policy.teams import merged

FACTS = "facts"

# From a slot and what the channel put there, [B, R, N, ...], to what is heard in its place.
Change = Callable[[Key, Tensor], Tensor]


class Tapped:
    """Stands in for `policy` in evaluation, and changes what the `judged` agents, `[N]`, hear.

    It rewires `policy` permanently. An agent always hears its own message as it was.
    """

    def __init__(self, policy: Policy, judged: Tensor) -> None:
        self.policy, self.judged = policy, judged
        self.change: Change | None = None
        self.from_partner: Tensor | None = None  # [B, N], True for the partner's agents
        self.before_step: Callable[[Any, State], None] | None = None
        self.running = torch.ones(0, dtype=torch.bool)
        self._facts: list[dict[str, Tensor]] = []
        channel = policy.modules_of("channel")
        self._inside = [n for n in policy.acting if not channel.isdisjoint(n.module.modules())]
        delivered = {
            s for node in self._inside for s in node.writes if keys.path(s)[0] == "channel"
        }
        self._outside = [node for node in policy.acting if node not in self._inside]
        self.heard = {slot for node in self._outside for slot in node.reads} & delivered
        if self._inside and not self.heard:
            raise InputError("this recipe's channel delivers nothing under the group `channel`")
        self._own = {node: node.function for node in self._outside}
        self._partners: dict[Node, Node] = {}
        for node in self._outside:
            node.function = self._wrapped(node)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.policy, name)

    def mix_with(self, partner: Policy) -> None:
        """Give the agents in `from_partner` the weights of `partner`. The link stays this run's."""
        if _wiring(partner) != _wiring(self.policy):
            raise InputError("cross-play needs two runs with the same parts, sizes and channel")
        pairs = zip(self.policy.acting, partner.acting, strict=True)
        self._partners = {ours: theirs for ours, theirs in pairs if ours.module.state_dict()}

    def _wrapped(self, node: Node) -> Callable[..., Any]:
        def function(*inputs: Any) -> Any:
            inputs = tuple(map(self._as_heard, node.reads, inputs, strict=True))
            results = self._own[node](*inputs)
            if self.from_partner is None or node not in self._partners:
                return results
            theirs = self._partners[node].function(*inputs)
            return tuple(
                merged(self.from_partner, pair)
                for pair in zip(as_tuple(results), as_tuple(theirs), strict=True)
            )

        return function

    def _as_heard(self, slot: Key, value: Any) -> Any:
        if self.change is None or slot not in self.heard:
            return value
        agents = len(self.judged)
        others = self.judged[:, None] & ~is_own(self.judged.expand(agents, agents))
        return self.change(slot, value).where(
            others.view(agents, agents, *[1] * (value.ndim - 3)), value
        )

    def watch(self, env: TaskEnv, action: Tensor | None) -> None:
        if action is None:
            self._facts = []
        self._facts.append(env.task.facts(env.world))

    def act(self, now: Any, state: State, needed: Tensor | None = None) -> Any:
        self.running = ~now[keys.DONE][:, 0]
        if self.before_step:
            self.before_step(now, state)
        return self.policy.act(now, state)

    def record(self, acted: dict[Key, Any], valid: Tensor) -> dict[Key, Tensor]:
        """With the task's facts at each step, `[B, T, 1]`, if `watch` has been called."""
        steps, self._facts = self._facts, []
        unknown = torch.full(self.running.shape, torch.nan, device=self.running.device)
        facts: dict[Key, Tensor] = {
            (FACTS, name): torch.stack([step.get(name, unknown).float() for step in steps], 1)[
                ..., None
            ]
            for name in dict.fromkeys(name for step in steps for name in step)
        }
        return self.policy.record(acted, valid) | facts

    def muting(self, senders: Tensor) -> Change:
        """Nothing arrives from `senders`, `[N]`."""

        def change(slot: Key, value: Tensor) -> Tensor:
            return value.masked_fill(senders.view(-1, *[1] * (value.ndim - 3)), 0)

        return change

    def shuffling(self, slot: Key, value: Tensor) -> Tensor:
        """Each episode hears the next one that is still running, or any next if none is."""
        donors, running = (
            torch.arange(len(value), device=value.device).roll(-1),
            self.running.nonzero()[:, 0],
        )
        if len(running) > 1:
            donors[running] = running.roll(-1)
        return value[donors]


def _wiring(policy: Policy) -> list[Any]:
    def shapes(node: Node) -> Iterator[Any]:
        return ((name, value.shape) for name, value in node.module.state_dict().items())

    return [(type(n.module).__name__, n.reads, n.writes, *shapes(n)) for n in policy.acting]
