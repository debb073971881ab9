"""The channel, liars and defences that a run's settings ask for, around any method's parts."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tensordict.nn import TensorDictModuleBase as Module

from commrl.components import (
    Chain,
    Consensus,
    Copy,
    ReportGenerator,
    Synchrony,
    addressed,
    coding,
    defences,
    distortion,
    liars,
    links,
    trust,
)
from commrl.components.channel import BITS_PER_VALUE, ON_AIR, Link, Meter
from commrl.components.gates import Allowance, OpenGate
from commrl.components.packets import (
    BID,
    OWN_OPEN,
    PACKET,
    Deliver,
    Layout,
    Overhear,
    Pack,
    Reach,
    Unpack,
)
from commrl.core import keys
from commrl.core.errors import InputError, say_once
from commrl.core.keys import Key
from commrl.core.reading import overruled, unrecorded
from commrl.envs import TaskEnv
from commrl.envs.tasks.base import Medium
from commrl.pipelines.config import Config, link_sections, names
from commrl.pipelines.policy import build
from commrl.pipelines.policy.graph import is_chain, is_ours, leaves, members
from commrl.pipelines.policy.parts import Parts
from commrl.pipelines.policy.policy import Policy
from commrl.pipelines.policy.probing import ProbingPolicy
from commrl.pipelines.policy.teams import by_team
from commrl.pipelines.policy.trial import try_step

MAX_AGENTS_FOR_ALIKE = 64  # each receiver keeps a record of every pair of senders
RARE = 0.01
# Marks the stages' weights in a checkpoint. A stage's name also holds what its weights depend on.
STAGE = "stage_"
_PERFECT = {"pack", "own_gate", "gate", "meter", "as_sent", "reach", "deliver", "unpack"}

LINKED_BEFORE = (keys.AGENTS, "linked_before")

Stages = Iterator[tuple[str, Module]]


def connect(parts: Parts, config: Config, env: TaskEnv, *, packets: bool = False) -> Policy:
    """The policy of `parts` over the run's link.

    A perfect link adds nothing to `parts.policy()`, unless it is asked to carry `packets`.
    """
    if not isinstance(parts, Parts):
        raise InputError(f"parts(config, env) must return a Parts, not {type(parts).__name__}")
    policy = _connected(parts, config, env, packets).to(env.device)
    policy.parts = parts
    _require_own_returns(policy, config)
    if not all(is_ours(node.module) for node in policy.graph.nodes):
        try_step(policy.graph, env, list(leaves([parts.channel])) if parts.channel else ())
    with unrecorded():
        kept = parts.rounds == config.message.rounds
    if not kept:
        overruled("message.rounds")
    return policy


@unrecorded()
def _require_own_returns(policy: Policy, config: Config) -> None:
    mixes = config.learner in names.MIXING_LEARNERS
    shares = mixes or (config.pg.returns == "team" and not config.value_based)
    if shares and policy.writes(keys.SYNCHRONY):
        source = f"the {config.learner} learner" if mixes else "pg.returns team"
        raise InputError(
            f"{config.method} cannot learn under {source}: synchrony sums to zero, so it cancels "
            "in a team reward. Use --learner iql, or a policy gradient with --pg.returns own."
        )


def _connected(parts: Parts, config: Config, env: TaskEnv, packets: bool) -> Policy:
    count = config.liars.count
    if count >= env.n_agents:
        raise InputError(f"liars.count must be below the {env.n_agents} agents, got {count}")
    if count and (config.liars.first or 0) + count > env.n_agents:
        raise InputError(
            f"with {count} of {env.n_agents} lying, liars.first is at most {env.n_agents - count}"
        )
    if count and config.liars.kind == "gradient" and not has_one_choice(env):
        raise InputError(f"a gradient liar needs one discrete action, which {config.task} lacks")
    teams = max(env.teams) + 1
    if count and teams > 1:
        raise InputError(f"liars need a task with one team, and {config.task} has {teams}")

    def for_teams(*modules: Module) -> Policy:
        return Policy(*by_team(modules, teams, config.channel.teams == "own"), teams=teams)

    kind: Callable[..., Policy] = for_teams if teams > 1 else Policy
    roster = [liars.Roster(config.liars.slots)] if count else []
    if parts.receiver is None:
        return parts.policy(*roster, kind=kind)
    if parts.channel is not None:
        if env.task.medium:
            raise InputError(
                f"{config.task} has a channel of its own, so a recipe may not bring one"
            )
        with unrecorded():
            faulty = config.channel != link_sections.Channel() or config.defence.active
            if faulty or count or packets or teams > 1 or _value_bits(parts, config):
                raise InputError(
                    "this recipe has its own channel, so no link settings, teams or export"
                )
        return parts.policy()
    allowance = Allowance(0, env.n_agents)
    with unrecorded():  # it is the gate that gives this effect, or does not
        bits = config.gate.bits
    if bits is not None:
        parts = replace(parts, gate=Chain(allowance, parts.gate))
    builder = _Builder(parts, config, env)
    if medium := env.task.medium:
        _require_fit(parts, builder, medium, config.task)
    allowance.messages = (bits or 0) / (builder.packet_bits * parts.rounds * builder.copies)
    if 0 < allowance.messages < RARE * env.n_agents:
        say_once(
            f"A packet has {builder.packet_bits:,} bits, so gate.bits allows under {RARE:.0%} of "
            "the chances to send; channel.codebook makes packets small"
        )
    stages = dict(builder.stages())
    needed = packets or bits is not None or teams > 1 or builder.addressed
    if needed or not stages.keys() <= _PERFECT:
        parts = replace(parts, channel=Chain({STAGE + name: s for name, s in stages.items()}))
    return parts.policy(*roster, kind=ProbingPolicy if builder.probes else kind)


def _require_fit(parts: Parts, builder: "_Builder", medium: Medium, task: str) -> None:
    """A wider channel would make an easier task under the same name."""
    if builder.addressed:
        raise InputError(f"{task} has one channel for all, so messages cannot be addressed")
    if (bits := builder.packet_bits * parts.rounds) > medium.bits:
        raise InputError(
            f"{task} carries {medium.bits} bit a step, and this team sends {bits:,}; use one "
            f"round and channel.codebook {medium.bits}"
        )
    if not isinstance(parts.gate, OpenGate):
        raise InputError(f"on {task}, silence would be one more symbol; use gate.kind open")


def has_one_choice(env: TaskEnv) -> bool:
    return not (env.task.continuous or env.task.action_parts)


def _makes_reports(parts: Parts) -> bool:
    """Whether its messages are GIN's: chances, of which ½ says nothing."""
    exchange = filter(None, (parts.speaker, parts.receiver, parts.listener))
    kinds = ReportGenerator | Consensus | Synchrony
    return any(isinstance(module, kinds) for part in exchange for module in part.modules())


def _value_bits(parts: Parts, config: Config) -> int | None:
    """Bits per value sent, if values are rounded."""
    discrete = _makes_reports(parts) and config.gin.reports == "discrete"
    if discrete and config.channel.codebook:
        raise InputError("channel.codebook replaces the bits of gin.reports discrete")
    return config.channel.bits or (
        1 if discrete else None if config.channel.codebook else parts.bits
    )


class _Builder:
    def __init__(self, parts: Parts, config: Config, env: TaskEnv) -> None:
        self.config, self.agents, self.rounds = config, env.n_agents, parts.rounds
        self.obs_size, self.has_teams, self.medium = env.obs_size, any(env.teams), env.task.medium
        graph, payload = parts.policy().to(env.device).graph, parts.payload()
        # The first round's meter reads the payload, after the link has read the gate.
        link, meter = (
            next(node for node in graph.nodes if isinstance(node.module, kind))
            for kind in (Link, Meter)
        )
        spoken = [link.reads[0], *meter.reads[1:]]
        values = try_step(graph, env, nodes=graph.nodes[: graph.nodes.index(link)])
        self.addressed = any(values[slot].ndim > 3 for slot in spoken)
        self.copies = max(1, env.n_agents - 1) if self.addressed else 1
        widths = [values[slot].shape[-1] for slot in spoken[1:]]
        self.layout = Layout(dict(zip(payload, widths, strict=True)))
        # A message made of the last step's memory alone has already spent a step of any delay.
        made_by = graph.sources(spoken[1:], replay=False, across_steps=False)
        current = {slot for slot, key in graph.inputs.items() if key != keys.ALIVE}
        stale = current.isdisjoint(slot for node in made_by for slot in node.reads)
        self.waited = int(stale and bool(self.medium and self.medium.delay))
        self.scored = keys.IMPORTANCE in graph.written
        memory = (s for s in values if keys.name(s).partition(".")[0] == keys.name(keys.HIDDEN))
        self.hidden = next((values[slot].shape[-1] for slot in memory), 0)
        self.bits, self.late = _value_bits(parts, config), parts.bits is not None
        self.packet_bits = config.channel.codebook or (self.bits or BITS_PER_VALUE) * sum(widths)
        self.reports = _makes_reports(parts)
        with unrecorded():
            by_rule = config.defence.score == "rule"
        if by_rule and not self.reports:
            raise InputError(f"defence.score rule needs GIN's reports, which {config.method} lacks")
        self.bounds = (0.0, 1.0) if self.reports or self.late else None
        assert parts.receiver is not None
        self.include_own = all(getattr(x, "include_own", True) for x in parts.receiver.modules())
        self.bids = config.channel.budget is not None
        self.probes = config.liars.count > 0 and config.liars.kind == "gradient"

    def stages(self) -> Stages:
        each, agents = self._on_each_link, self.agents
        yield (
            "pack",
            addressed.AddressedPack(self.layout, agents) if self.addressed else Pack(self.layout),
        )
        if self.waited:
            yield (
                "linked_before",
                Chain(Copy(keys.LINKED, LINKED_BEFORE), distortion.Delay(LINKED_BEFORE, 1, 1)),
            )
        if self.medium:
            yield "linked_senders", self._linked_senders()
        yield "own_gate", self._link(OWN_OPEN)
        if self.bids and not self.scored:
            yield "scorer", build.novelty(self.config, self.obs_size)
        if self.bids:
            yield "bid", Copy(keys.IMPORTANCE, BID)
        if self.config.liars.count:
            yield from ((name, each(stage)) for name, stage in self._lying())
        yield from self._sending()
        defences = dict(self._defending())
        # Where nothing reads an agent's own packet, a broadcast can stay linear in the agents.
        yield from self._travelling(to_self=self.include_own or bool(defences))
        yield from defences.items()
        yield "unpack", Unpack(self.layout)

    def _linked_senders(self) -> Module:
        return links.LinkedSenders().remap({keys.LINKED: LINKED_BEFORE} if self.waited else {})

    def _link(self, writes: Key) -> Module:
        return addressed.AddressedLink(writes) if self.addressed else Link().remap({ON_AIR: writes})

    def _on_each_link(self, stage: Module) -> Module:
        """A stage of the sender's, for this method's kind of packet."""
        if not self.addressed or BID in stage.out_keys:
            return stage
        if is_chain(stage):
            return Chain(*map(self._on_each_link, members(stage)))
        kind = addressed.AdaptingEachLink if hasattr(stage, "adapt") else addressed.EachLink
        return kind(stage, self.agents, (keys.ALIVE, keys.HIDDEN, links.DENIED))

    def _lying(self) -> Stages:
        chosen, slots = self.config.liars, self.config.liars.slots
        yield "forced_gate", liars.ForceGate(slots, opened=chosen.kind != "muted")
        if self.medium:
            yield "linked_liars", self._linked_senders()
        if chosen.kind not in ("muted", "inflating"):
            learned = f"learned_liar_{chosen.count}_{chosen.collude}"
            learned += "" if chosen.first is None else f"_from_{chosen.first}"
            yield learned if chosen.learn else "liar", self._liar()
            yield "forge", liars.Forge(slots, chosen.collude)
        if chosen.kind == "inflating" or (
            (self.bids or self.layout.scores().any()) and chosen.inflate
        ):
            yield "inflate", liars.Inflate(slots, self.layout)
            if self.bids:
                yield "inflate_bid", liars.Inflate(slots)

    def _liar(self) -> Module:
        chosen = self.config.liars
        common = (chosen.slots, self.layout, self.bounds)
        match chosen.kind:
            case "random":
                return liars.RandomLiar(*common)
            case "inverted":
                return liars.InvertingLiar(*common)
            case "gradient":
                return liars.GradientLiar(*common, chosen.strength)
            case "learned":
                return liars.LearnedLiar(*common, self.hidden, chosen.collude)
        lag = chosen.lag * self.rounds if chosen.kind == "replaying" else None
        return liars.ReplayingLiar(chosen.slots, self.layout, lag)

    def _sending(self) -> Stages:
        channel, bits, size, each = (
            self.config.channel,
            self.bits,
            self.layout.size,
            self._on_each_link,
        )
        bid_bits = (channel.bid_bits or bits) if self.bids else None
        asking: dict[Key, Key] = (
            {keys.SENT: addressed.ASKS, OWN_OPEN: addressed.ASKS} if self.addressed else {}
        )
        if self.bids and self.addressed:
            yield "asks", addressed.AnyLink()
        if bid_bits:
            rounding = coding.Quantiser(bid_bits, 1, key=BID, honest=keys.IMPORTANCE)
            yield f"bid_quantiser_{bid_bits}", rounding.remap(asking)
        if channel.budget is not None:
            cost, arbiter = links.BidCost(bid_bits or BITS_PER_VALUE), links.Arbiter(channel.budget)
            yield "budget", Chain(cost.remap(asking), arbiter.remap(asking), each(links.Silence()))
        if bits and self.late:
            yield f"quantiser_{bits}", each(coding.LateQuantiser(bits, size))
        elif bits:
            fixed = self.bounds if self.reports and self.config.gin.reports == "discrete" else None
            yield f"quantiser_{bits}", each(coding.Quantiser(bits, size, fixed))
        if bits := channel.codebook:
            yield f"codebook_{bits}", each(coding.Codebook(bits, size))
        yield "gate", self._link(ON_AIR)
        if self.addressed:
            yield "meter", addressed.AddressedMeter(self.packet_bits)
        else:
            yield "meter", Meter([PACKET], self.packet_bits)
        if self.reports:  # synchrony scores what was really sent
            yield "as_sent", Unpack(self.layout, [keys.MESSAGE], reads=PACKET)

    def _travelling(self, to_self: bool) -> Stages:
        channel, size, each = self.config.channel, self.layout.size, self._on_each_link
        if channel.noise:
            yield "noise", each(distortion.Noise(channel.noise, size))
        if (
            exchanges := (channel.delay + (self.medium.delay - self.waited if self.medium else 0))
            * self.rounds
        ):
            yield "delay", each(distortion.Delay(PACKET, size, exchanges))
            yield "delayed_gate", each(distortion.Delay(ON_AIR, 1, exchanges))
        masks: dict[str, Module] = {}
        if channel.loss and channel.burst:
            masks["loss"] = links.BurstLoss(channel.loss, channel.burst, self.agents)
        elif channel.loss:
            masks["loss"] = links.PacketLoss(channel.loss)
        if channel.range is not None:
            masks["range"] = links.Range(channel.range)
        if channel.graph != "full":
            masks["graph"] = links.Wiring(links.adjacency(channel.graph, self.agents))
        if self.medium:
            masks["linked_receivers"] = links.LinkedReceivers()
        yield from masks.items()
        reach, deliver = (
            (addressed.AddressedReach, addressed.AddressedDeliver)
            if self.addressed
            else (Reach, Deliver)
        )
        yield "reach", reach([mask.out_keys[0] for mask in masks.values()], to_self)
        yield "deliver", deliver(to_self)
        if self.has_teams and channel.teams == "shared":
            yield "overhear", Overhear()

    def _defending(self) -> Stages:
        chosen, layout = self.config.defence, self.layout
        message = layout.columns.get(keys.MESSAGE, slice(None))
        if layout.scores().any() and chosen.clip is not None:
            name = f"clip_{chosen.clip}".replace(".", "_")
            yield name, defences.ClipImportance(layout, chosen.clip)
        if chosen.alike or chosen.reliability:
            yield "trust", trust.FullTrust()
        if chosen.alike:
            if self.agents > MAX_AGENTS_FOR_ALIKE:
                raise InputError(f"defence.alike allows at most {MAX_AGENTS_FOR_ALIKE} agents")
            yield "alike", trust.AlikeDiscount(self.agents, message, chosen.rate)
        if chosen.reliability:
            scorer: trust.LeaveOneOut
            if chosen.score == "rule":
                scorer = trust.RuleScore(message, self.config.gin.rule)
            else:
                scorer = trust.KernelScore(message, layout.widths.get(keys.MESSAGE, layout.size))
            weights = trust.Reliability(self.agents, scorer, chosen.rate, chosen.tolerance)
            yield "reliability", weights
        if chosen.alike or chosen.reliability:
            yield "weigh", defences.Weigh(0.5 if self.reports else None)
        if chosen.average != "mean":
            trim = chosen.trim if chosen.average == "trimmed" else None
            yield "average", defences.TrimmedMean(trim, self.include_own)
