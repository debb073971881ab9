"""A team's graph, cut at the channel into the stages that one agent runs.

The agent is the only receiver, and the first of the senders. A part that reads the channel sees
all N senders, and any other sees this agent alone. If that changes the result of a user's part,
the part runs on a whole team of copies of this agent, and the agent's own row is kept.
"""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from commrl.components import ActionScale, ObservationEncoder
from commrl.components.addressed import AddressedMeter
from commrl.components.channel import Meter
from commrl.components.coding import Coder
from commrl.components.layers import AgentLinear
from commrl.components.links import Arbiter
from commrl.components.packets import PACKET, Deliver, Overhear, Reach
from commrl.components.part import as_tuple
from commrl.components.trust import Verdict
from commrl.core import choices, keys
from commrl.core.errors import InputError
from commrl.core.keys import Key
from commrl.envs import TaskEnv
from commrl.pipelines.export.booleans import SelectAsLogic
from commrl.pipelines.export.draws import Draws
from commrl.pipelines.policy import Policy
from commrl.pipelines.policy.graph import Node, is_ours
from commrl.pipelines.policy.teams import one_team

MAX_DRAWS = 1 << 16
Values = dict[Key, Tensor]


def tells_agents_apart(policy: Policy) -> bool:
    """Whether agents differ in weights or in a defence's statistics, and so in models."""
    usual = (x for m in policy.modules() if isinstance(m, Verdict) for x in m.buffers())
    return any(map(_has_own_weights, policy.modules())) or any(x.any() for x in usual)


def _has_own_weights(module: nn.Module) -> bool:
    if isinstance(module, ObservationEncoder):
        return module.identity is not None
    return isinstance(module, AgentLinear | ActionScale) and module.agents is not None


def only_agent(policy: Policy, agent: int, team: int) -> Policy:
    """A copy that has this agent's weights alone."""
    if policy.teams > 1:
        policy = Policy(
            *(m for m in one_team(policy.in_order, team) if not isinstance(m, Overhear))
        )
    policy = copy.deepcopy(policy)
    for module in filter(_has_own_weights, policy.modules()):
        if isinstance(module, AgentLinear):
            module.agents = None
        for name, weights in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(weights[agent].clone()))
    for verdict in (module for module in policy.modules() if isinstance(module, Verdict)):
        for name, usual in list(verdict.named_buffers()):
            senders = [agent, *(other for other in range(len(usual)) if other != agent)]
            setattr(verdict, name, usual[agent, senders][None])
    return policy.requires_grad_(False).eval()


class Agent:
    """One agent's nodes by stage (a `send` for each round, then `act`), with example inputs."""

    def __init__(self, policy: Policy, env: TaskEnv) -> None:
        self.policy, self.agents, graph = policy, env.n_agents, policy.graph
        self.parts = env.task.action_parts
        self.heads = [policy.head, *([keys.ACTION_SCALE] if env.task.continuous else [])]
        # What outlives an episode comes last, so that the rest can be cleared as one slice.
        slots = sorted(graph.carried, key=lambda slot: graph.carried[slot] in graph.lasting)
        self.memory = {slot: graph.widths[slot] for slot in slots}
        self.lasting = sum(w for s, w in self.memory.items() if graph.carried[s] in graph.lasting)
        coders = (m for m in policy.modules() if isinstance(m, Coder) and PACKET in m.out_keys)
        self.coder = next(coders, None)

        def each(kind: type) -> list[Node]:
            return [node for node in graph.nodes if isinstance(node.module, kind)]

        self.meters, self.reaches, self.deliveries = each(Meter), each(Reach), each(Deliver)
        self.arbiters, self.addressed = each(Arbiter), bool(each(AddressedMeter))
        self.in_team: dict[Node, bool] = {}
        # The link itself, and a budget's arbiter, are outside the agent.
        outside = [*self.reaches, *self.deliveries, *self.arbiters]
        inside = copy.copy(graph)
        inside.nodes = [node for node in graph.nodes if node not in outside]
        self.spoken = [self._spoken(index) for index in range(len(self.meters))]
        self.trust = [keys.TRUST] if policy.writes(keys.TRUST) else []
        self.results = [*self.heads, *(graph.carried[slot] for slot in self.memory)]
        wanted = [
            [*spoken.values(), self.deliveries[i].reads[1]] for i, spoken in enumerate(self.spoken)
        ]
        done: list[Node] = []
        self.nodes: list[list[Node]] = []
        for slots in [*wanted, self.results + self.trust]:
            needed = inside.sources(slots, replay=False, across_steps=False)
            self.nodes.append([node for node in needed if node not in done])
            done += self.nodes[-1]
        self._trace(env.obs_size, env.n_actions)

    def _spoken(self, index: int) -> dict[str, Key]:
        spoken = {"packet": self.meters[index].reads[1], "sent": self.reaches[index].reads[1]}
        return spoken | ({"bid": self.arbiters[index].reads[2]} if self.arbiters else {})

    def _trace(self, obs_size: int, actions: int) -> None:
        """Run a step once, to find what each stage hands on and which draws each node takes."""
        graph, rounds, others = self.policy.graph, len(self.meters), self.agents - 1
        self.first_draw: dict[Node, int] = {}
        self.draws = 0
        self.examples: list[dict[str, Tensor]] = []
        self.handed: list[Values] = []
        values: Values = {}
        extra = {"uniform": torch.zeros(MAX_DRAWS), "index": torch.tensor([others])}
        for index in range(rounds + 1):
            example = {"alive": torch.ones(others, dtype=torch.bool)} if rounds else {}
            if index == 0:
                example["observation"] = torch.zeros(obs_size)
                example["action_mask"] = torch.ones(actions, dtype=torch.bool)
                example["memory"] = torch.zeros(sum(self.memory.values()))
            else:
                packet = self.outputs(index - 1, values)["packet"]
                example["packets"] = packet.new_zeros(others, packet.shape[-1])
                example["delivered"] = torch.ones(others, dtype=torch.bool)
                if self.arbiters:
                    example["denied"] = torch.zeros(1, dtype=torch.bool)
            self.examples.append(example)
            self.run(index, values, example | extra)
            later = [slot for nodes in self.nodes[index + 1 :] for n in nodes for slot in n.reads]
            later += [
                s
                for node in self.reaches[index:] + self.deliveries[index:]
                for s in node.reads[1:2]
            ]
            needed = {*later, *self.results, *self.trust} - {graph.alive}
            self.handed.append({slot: value for slot, value in values.items() if slot in needed})
        for index, example in enumerate(self.examples):
            if index:
                example["scratch"] = _joined(self.handed[index - 1].values())
            if self.draws:
                example["uniform"] = torch.zeros(self.draws)
            if self.addressed or any(self.in_team.values()):
                example["index"] = extra["index"].clone()

    def run(self, index: int, values: Values, inputs: dict[str, Tensor]) -> None:
        """Add stage `index`'s results to `values`, which holds what the stage before handed on."""
        graph, me = self.policy.graph, torch.ones(1, 1, dtype=torch.bool)
        everyone = torch.cat([me, inputs["alive"][:, None]]) if "alive" in inputs else me
        if index == 0:
            named = {keys.OBSERVATION: "observation", keys.ACTION_MASK: "action_mask"}
            values |= {s: inputs[named[k]][None] for s, k in graph.inputs.items() if k in named}
            pieces = inputs["memory"][None].split(list(self.memory.values()), -1)
            values |= dict(zip(self.memory, pieces, strict=True))
        else:
            self._receive(index - 1, values, inputs, everyone)
        for node in self.nodes[index]:
            hears = any(map(_is_heard, node.reads))
            values[graph.alive] = everyone if hears else me
            if absent := [slot for slot in node.reads if slot not in values]:
                name = type(node.module).__name__
                raise InputError(f"cannot export {name}, which reads {keys.name(absent[0])}")
            given, first = (
                [values[slot] for slot in node.reads],
                self.first_draw.setdefault(node, self.draws),
            )
            if node not in self.in_team:
                self.in_team[node] = not is_ours(node.module) and self._needs_team(node, given)
            with Draws(inputs.get("uniform", me)[None], first) as draws:
                if self.in_team[node]:
                    results = self._in_team(node, given, everyone, inputs["index"])
                else:
                    results = _alone(node, given)
            self.draws = max(self.draws, draws.used)
            values |= zip(node.writes, results, strict=True)

    def _in_team(
        self, node: Node, given: list[Tensor], alive: Tensor, index: Tensor
    ) -> list[Tensor]:
        slots = torch.arange(self.agents)
        # The exported agent is sender 0. `places` maps team order to that, and `senders` back.
        places = (slots + (slots < index)) * (slots != index)
        senders = torch.cat([index, slots[:-1] + (slots[:-1] >= index)])

        def spread(slot: Key, value: Tensor) -> Tensor:
            if slot == self.policy.graph.alive:
                return alive.expand(self.agents, 1).index_select(0, places)
            if _is_heard(slot):
                return value.index_select(1, places)
            return value.expand(self.agents, *value.shape[1:])

        results = as_tuple(node.function(*map(spread, node.reads, given, strict=True)))
        own = (x if len(x) == 1 else x.index_select(0, index) for x in results)
        pairs = zip(node.writes, own, strict=True)
        return [x.index_select(1, senders) if _is_heard(slot) else x for slot, x in pairs]

    def _needs_team(self, node: Node, given: list[Tensor]) -> bool:
        """Whether the last agent gets something else alone than in a team, on made-up inputs."""
        generator, alive = torch.Generator().manual_seed(0), torch.ones(self.agents, 1) > 0
        made = [
            torch.rand(x.shape, generator=generator) if x.is_floating_point() else x for x in given
        ]
        uniform = torch.rand(1, MAX_DRAWS, generator=generator)
        with Draws(uniform):
            right = self._in_team(node, made, alive, torch.tensor([self.agents - 1]))
        with Draws(uniform), suppress(RuntimeError, IndexError, ValueError):
            return not all(
                a.shape == b.shape and torch.allclose(a.float(), b.float(), 1e-4, 1e-6, True)
                for a, b in zip(_alone(node, made), right, strict=True)
            )
        return True

    def _receive(
        self, index: int, values: Values, inputs: dict[str, Tensor], alive: Tensor
    ) -> None:
        reach, deliver, packets = self.reaches[index], self.deliveries[index], inputs["packets"]
        if self.coder is not None:
            packets = self.coder.decode(packets.float())
        opened, own = values[reach.reads[1]].bool(), values[deliver.reads[1]]
        if self.addressed:
            opened, own = alive[:1], own[0].index_select(0, inputs["index"])
        heard = torch.cat([opened, inputs["delivered"][:, None]]) & alive
        arrived = torch.cat([own, packets]).where(heard, 0)
        values[reach.writes[1]], values[deliver.writes[0]] = heard.T, arrived[None]
        if self.arbiters:
            values[self.arbiters[index].writes[0]] = inputs["denied"][None]

    def outputs(self, index: int, values: Values) -> dict[str, Tensor]:
        """All of a stage's outputs but `scratch`."""
        if index == len(self.spoken):
            memory = _joined(values[slot] for slot in self.results[len(self.heads) :])
            choice = self._choice(*(values[key] for key in self.heads)) | {"next_memory": memory}
            return choice | ({"trust": values[keys.TRUST][0, 1:].clone()} if self.trust else {})
        spoken = {name: values[slot][0] for name, slot in self.spoken[index].items()}
        if self.coder is not None:
            spoken["packet"] = self.coder.encode(spoken["packet"]).int()
        return spoken | {"sent": spoken["sent"] > 0}

    def _choice(self, scores: Tensor, scale: Tensor | None = None) -> dict[str, Tensor]:
        if scale is not None:
            return {"scale": scale[0].clone(), "action": scores[0]}
        scores = choices.split(scores[0], self.parts)
        action = scores.argmax(-1, keepdim=True)
        chosen = (torch.arange(scores.shape[-1]) == action).float()
        chances = scores.softmax(-1) if self.heads[0] == keys.LOGITS else chosen
        return {"probabilities": chances, "action": action.flatten()}


class Stage(nn.Module):
    """One of an agent's stages, as a function of the tensors named in `inputs`."""

    def __init__(self, agent: Agent, index: int) -> None:
        super().__init__()
        self.weights, self._agent, self._index = agent.policy, agent, index
        self.inputs = agent.examples[index]
        self.outputs = self._named(self.inputs)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with SelectAsLogic():
            return tuple(self._named(dict(zip(self.inputs, inputs, strict=True))).values())

    def _named(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        agent, index = self._agent, self._index
        values = _split_like(inputs["scratch"], agent.handed[index - 1]) if index else {}
        agent.run(index, values, inputs)
        outputs = agent.outputs(index, values)
        if index < len(agent.spoken):
            outputs["next_scratch"] = _joined(values[slot] for slot in agent.handed[index])
        return outputs


def _is_heard(slot: Key) -> bool:
    return keys.path(slot)[0] == "channel"


def _alone(node: Node, given: list[Tensor]) -> list[Tensor]:
    return [x if len(x) == 1 else x[:1] for x in as_tuple(node.function(*given))]


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in tensors])


def _split_like(joined: Tensor, like: Values) -> Values:
    pieces = joined.split([value.numel() for value in like.values()])
    pairs = zip(like.items(), pieces, strict=True)
    return {slot: piece.view(value.shape).to(value.dtype) for (slot, value), piece in pairs}
