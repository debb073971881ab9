"""The stages that a packet passes through, as a run's settings and its method call for them."""

from collections.abc import Iterator

from tensordict.nn import TensorDictModuleBase as Module

from commrl.components import (
    Chain,
    Consensus,
    Copy,
    ReportGenerator,
    addressed,
    coding,
    defences,
    distortion,
    liars,
    links,
    trust,
)
from commrl.components.channel import BITS_PER_VALUE, ON_AIR, Link, Meter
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
from commrl.components.payment import Payment
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.core.keys import Key
from commrl.core.reading import unrecorded
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import build
from commrl.pipelines.policy.graph import is_chain, members
from commrl.pipelines.policy.parts import Parts
from commrl.pipelines.policy.trial import try_step

# A small packet is shared evenly among the values if each then gets `FEWEST_BITS` or more. If not,
# a one-byte packet holds a codebook index, and a larger one holds principal components.
FEWEST_BITS, MOST_BITS, CODEBOOK_BITS, TRANSFORM_BITS = 3, 16, 8, 4
MAX_AGENTS_FOR_ALIKE = 64  # each receiver keeps a record of every pair of senders

LINKED_BEFORE = (keys.AGENTS, "linked_before")

Stages = Iterator[tuple[str, Module]]


def _makes_reports(parts: Parts) -> bool:
    """Whether its messages are GIN's: chances, of which ½ says nothing."""
    exchange = filter(None, (parts.speaker, parts.receiver, parts.listener))
    kinds = ReportGenerator | Consensus | Payment
    return any(isinstance(module, kinds) for part in exchange for module in part.modules())


def value_bits(parts: Parts, config: Config) -> int | None:
    """Bits per value sent, if values are rounded."""
    discrete = _makes_reports(parts) and config.gin.reports == "discrete"
    if discrete and config.channel.codebook:
        raise InputError("channel.codebook replaces the bits of gin.reports discrete")
    return config.channel.bits or (
        1 if discrete else None if config.channel.codebook else parts.bits
    )


class LinkBuilder:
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
        self.reports, self.bits = _makes_reports(parts), value_bits(parts, config)
        self.bounds = (0.0, 1.0) if self.reports or parts.bits else None
        self.coder = self._coder(parts)
        coded = self.coder and self.coder[1].numbers * self.coder[1].bits
        self.packet_bits = coded or BITS_PER_VALUE * self.layout.size
        with unrecorded():
            by_rule = config.defence.score == "rule"
        if by_rule and not self.reports:
            raise InputError(f"defence.score rule needs GIN's reports, which {config.method} lacks")
        assert parts.receiver is not None
        self.include_own = all(getattr(x, "include_own", True) for x in parts.receiver.modules())
        self.bids = config.channel.budget is not None
        self.probes = config.liars.count > 0 and config.liars.kind == "gradient"

    def _coder(self, parts: Parts) -> tuple[str, coding.Coder] | None:
        """The stage that codes a packet, by name, if it is not sent as float32."""
        channel, bits, size = self.config.channel, self.bits, self.layout.size
        words, room = channel.codebook, 8 * (channel.bytes or 0)
        if room and room < (bits or BITS_PER_VALUE) * size:
            bits = min(room // size, MOST_BITS)
            if bits < FEWEST_BITS and room <= CODEBOOK_BITS:
                words = room
            elif bits < FEWEST_BITS:
                count = room // TRANSFORM_BITS
                return f"transform_{count}", coding.TransformCode(count, TRANSFORM_BITS, size)
        if words:
            return f"codebook_{words}", coding.Codebook(words, size)
        if bits and parts.bits:
            return f"quantiser_{bits}", coding.LateQuantiser(bits, size)
        discrete = self.reports and self.config.gin.reports == "discrete"
        fixed = self.bounds if discrete else None
        return (f"quantiser_{bits}", coding.Quantiser(bits, size, fixed)) if bits else None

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
        return kind(
            stage, self.agents, (keys.ALIVE, keys.HIDDEN, links.DENIED, distortion.SEVERITY)
        )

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
            case "echoing":
                return liars.EchoingLiar(chosen.slots, self.layout)
            case "gradient":
                return liars.GradientLiar(*common, chosen.strength)
            case "learned":
                return liars.LearnedLiar(*common, self.hidden, chosen.collude)
        lag = chosen.lag * self.rounds if chosen.kind == "replaying" else None
        return liars.ReplayingLiar(chosen.slots, self.layout, lag)

    def _sending(self) -> Stages:
        channel, bits, each = self.config.channel, self.bits, self._on_each_link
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
        if self.coder:
            name, coder = self.coder
            if channel.flips:
                yield "flips", each(coding.FlipDraw(channel.flips, coder.numbers, coder.bits))
            yield name, each(coder.flipping() if channel.flips else coder)
        yield "gate", self._link(ON_AIR)
        if self.addressed:
            yield "meter", addressed.AddressedMeter(self.packet_bits)
        else:
            yield "meter", Meter([PACKET], self.packet_bits)
        if self.reports:  # synchrony scores what was really sent
            yield "as_sent", Unpack(self.layout, [keys.MESSAGE], reads=PACKET)

    def _travelling(self, to_self: bool) -> Stages:
        channel, size, each = self.config.channel, self.layout.size, self._on_each_link
        varies = bool((channel.loss or channel.delay or channel.noise) and channel.vary)
        if varies:
            yield "severity", distortion.Severity(channel.vary)
        if channel.noise:
            yield "noise", each(distortion.Noise(channel.noise, size, varies))
        fixed = self.medium.delay - self.waited if self.medium else 0
        exchanges = (fixed + channel.delay + channel.jitter) * self.rounds
        if channel.jitter or (varies and channel.delay):
            lags = distortion.LagDraw(fixed, channel.delay, channel.jitter, self.rounds, varies)
            yield "lag", each(Chain(lags, distortion.Lag(size, exchanges)))
        elif exchanges:
            yield "delay", each(distortion.Delay(PACKET, size, exchanges))
            yield "delayed_gate", each(distortion.Delay(ON_AIR, 1, exchanges))
        masks: dict[str, Module] = {}
        if channel.loss and channel.burst:
            masks["loss"] = links.BurstLoss(channel.loss, channel.burst, self.agents, varies)
        elif channel.loss:
            masks["loss"] = links.PacketLoss(channel.loss, varies)
        if channel.fade is not None:
            masks["fading"] = links.Fading(channel.fade)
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
                rule = self.config.gin.rule
                scorer = trust.RuleScore(message, "log" if rule == "peer" else rule)
            else:
                scorer = trust.KernelScore(message, layout.widths.get(keys.MESSAGE, layout.size))
            weights = trust.Reliability(self.agents, scorer, chosen.rate, chosen.tolerance)
            yield "reliability", weights
        if chosen.outliers:  # after the records, which must see a lie at its full size
            yield "outliers", defences.ClipOutliers(layout.size)
        if chosen.alike or chosen.reliability:
            yield "weigh", defences.Weigh(0.5 if self.reports else None)
        if chosen.average != "mean":
            trim = chosen.trim if chosen.average == "trimmed" else None
            yield "average", defences.TrimmedMean(trim, self.include_own)
