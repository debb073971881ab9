"""The settings of what lies between a gate and its receivers. All can change in evaluation."""

from dataclasses import dataclass
from typing import Literal

from commrl.core.errors import InputError
from commrl.core.settings import Settings, setting

NAMES = ("channel", "liars", "faults", "defence")
CODINGS = ("bytes", "bits", "codebook")

FaultKind = Literal["stuck", "noisy", "blind", "dropout"]
LiarKind = Literal[
    "muted",
    "stuck",
    "random",
    "replaying",
    "echoing",
    "inverted",
    "inflating",
    "gradient",
    "learned",
]


@dataclass(frozen=True, kw_only=True)
class Channel(Settings):
    loss: float = setting(0.0, "share of packets lost on each link", 0, 1)
    burst: float | None = setting(None, "mean run of lost packets; none: independent", 1, 1e6)
    delay: int = setting(0, "steps that a packet takes", 0, 256)
    jitter: int = setting(0, "a packet takes up to this many steps more, at random", 0, 256)
    noise: float = setting(0.0, "deviation of Gaussian noise on each value", 0, 1e6)
    flips: float = setting(0.0, "chance that each bit of a coded packet is flipped", 0, 1)
    vary: float = setting(
        0.0, "training's episodes draw loss, delay and noise from up to this share lower", 0, 1
    )
    fade: float | None = setting(None, "distance at which half of the packets are lost", 1e-9, 1e18)
    range: float | None = setting(None, "farthest receiver, in the task's units", 0, 1e18)
    graph: str = setting("full", "who can hear whom: full, ring, line, star, or edges: '0-1 1>2'")
    bytes: int | None = setting(None, "most bytes in a packet; the coding follows", 1, 10**6)
    bits: int | None = setting(None, "bits per value; none: float32", 1, 16)
    codebook: int | None = setting(None, "bits per whole packet, in place of bits per value", 1, 12)
    budget: int | None = setting(None, "most senders in an exchange, by importance", 0, 10**6)
    bid_bits: int | None = setting(None, "bits in a bid under a budget; none: as in a value", 1, 16)
    teams: Literal["own", "shared"] = setting("own", "each team has a channel, or all hear all")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(codings := [x for x in CODINGS if getattr(self, x) is not None]) > 1:
            raise InputError(
                f"channel.{codings[-1]} replaces channel.{codings[0]}; set one of them to none"
            )
        if self.burst is not None and self.loss > self.burst / (1 + self.burst):
            raise InputError(
                f"runs of channel.burst {self.burst:g} can lose at most "
                f"{self.burst / (1 + self.burst):.3g} of the packets, not {self.loss:g}"
            )


@dataclass(frozen=True, kw_only=True)
class Liars(Settings):
    count: int = setting(0, "how many agents lie", 0, 1024)
    first: int | None = setting(
        None, "the first liar's index; none: they are the last agents", 0, 1023
    )
    kind: LiarKind = setting("learned", "how they lie")
    collude: bool = setting(False, "all send the same lie")
    inflate: bool = setting(False, "also claim top importance")
    lag: int = setting(4, "age in steps of a replaying liar's packets", 1, 256)
    strength: float = setting(1.0, "a gradient liar's step, as a share of a value's range", 0, 1)
    goal: Literal["harm", "own"] = setting(
        "harm", "a learned liar's reward: minus the honest agents', or its own"
    )
    greed: float = setting(0.0, "weight of GIN's payment in a learned liar's objective", 0, 1000)
    lr: float = setting(3e-3, "a learned liar's learning rate", 0, 1)
    stealth: float | None = setting(
        1.0, "against defence.reliability, a learned liar keeps within this many tolerances", 0, 100
    )
    frozen_team: bool = setting(False, "only the liars learn; set by `commrl attack`")

    @property
    def slots(self) -> slice:
        return (
            slice(-self.count, None)
            if self.first is None
            else slice(self.first, self.first + self.count)
        )

    @property
    def learn(self) -> bool:
        return self.count > 0 and self.kind == "learned"


@dataclass(frozen=True, kw_only=True)
class Faults(Settings):
    count: int = setting(0, "how many robots are faulty", 0, 1024)
    first: int | None = setting(None, "the first one's index; none: they are the last", 0, 1023)
    kind: FaultKind = setting("blind", "a stuck, noisy or dead sensor, or a robot that drops out")
    after: int = setting(0, "steps for which they are sound", 0, 10_000)
    noise: float = setting(0.5, "deviation on each value that a noisy sensor gives", 0, 1e6)


@dataclass(frozen=True, kw_only=True)
class Defence(Settings):
    reliability: bool = setting(False, "distrust senders whose record is unlike one's own")
    outliers: bool = setting(False, "move packets back to the region that honest ones fill")
    alike: bool = setting(False, "senders who keep saying the same share one vote")
    rate: float = setting(0.0007, "how fast a sender's record moves, per exchange", 1e-6, 1)
    tolerance: float = setting(0.08, "how far a record may differ from one's own", 1e-3, 100)
    warmup: int = setting(64, "episodes that fill the records before an evaluation", 0, 10_000)
    score: Literal["kernel", "rule"] = setting("kernel", "how a sender is judged; rule is GIN's")
    average: Literal["mean", "median", "trimmed"] = setting("mean", "what stands for the packets")
    trim: int = setting(1, "values that a trimmed mean leaves out at each end", 1, 512)
    clip: float | None = setting(None, "cap importance at this quantile of honest scores", 0, 1)

    @property
    def active(self) -> bool:
        chosen = self.reliability or self.outliers or self.alike
        return chosen or self.average != "mean" or self.clip is not None
