"""The sections of a run's settings. `defaults.toml` tunes these values per task and method."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from commrl.components.actors import SCALES
from commrl.core.errors import InputError
from commrl.core.settings import Settings, setting

MAX_WIDTH = 4096
MAX_FRAMES = 10**12
RND_SETTINGS = ("novelty.width", "novelty.lr", "novelty.weight_decay", "gate.threshold")
GATE_TARGETS = ("rate", "bits", "threshold")


@dataclass(frozen=True, kw_only=True)
class Model(Settings):
    memory: Literal["gru", "lstm"] = setting("gru", "the recurrent cell")
    width: int = setting(64, "size of the memory", 1, MAX_WIDTH)
    embedding: int = setting(64, "size of the layer before the memory; 0: none", 0, MAX_WIDTH)
    head: int = setting(0, "size of the heads' hidden layer; 0: linear heads", 0, MAX_WIDTH)
    input_gain: float = setting(1.0, "scale of the first layer's initial weights", 0, 1000)
    keep_bias: float = setting(0.0, "above 0, the memory starts out slower to forget", -10, 10)
    standardise: bool = setting(False, "standardise observations and states as training sees them")
    agent_id: bool = setting(False, "append a one-hot agent id to the observation")
    shared: bool = setting(True, "all agents use the same weights")


@dataclass(frozen=True, kw_only=True)
class Message(Settings):
    source: Literal["memory", "observation", "last-memory"] = setting(
        "memory", "what an agent speaks from"
    )
    width: int | None = setting(None, "values in a message; none: the source itself", 1, MAX_WIDTH)
    rounds: int = setting(1, "exchanges per step", 1, 16)
    remember: bool = setting(True, "the inbox feeds the memory")
    to_head: bool = setting(True, "the inbox feeds the head")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.remember or self.to_head):
            raise InputError("with message.remember and message.to_head off, no message is read")


@dataclass(frozen=True, kw_only=True)
class Gate(Settings):
    kind: Literal["importance", "learned", "random", "open"] = setting("importance", "who speaks")
    rate: float | None = setting(None, "target send rate; none: 0.5, or free if learned", 0, 1)
    bits: float | None = setting(None, "the team's target bits per step, in place of a rate", 0)
    threshold: float | None = setting(None, "a fixed δ on importance, in place of a rate", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [f"gate.{name}" for name in GATE_TARGETS if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(f"give {given[0]} or {given[1]}, not both")
        if self.threshold is not None and self.kind != "importance":
            raise InputError(f"gate.threshold needs gate.kind importance, not {self.kind}")
        if given and self.kind == "open":
            raise InputError(f"{given[0]} needs gate.kind importance, learned or random, not open")

    @property
    def target_rate(self) -> float | None:
        """None where it follows from `bits`."""
        return 0.5 if self.rate is None and self.bits is None else self.rate


def contradicted(layer: Mapping[str, Any]) -> list[str]:
    """The settings of earlier layers that this layer's choice of gate leaves no room for."""
    kind, targets = layer.get("gate.kind"), [f"gate.{name}" for name in GATE_TARGETS]
    if kind == "open" or any(name in layer for name in targets):
        return targets
    return ["gate.threshold"] if kind in ("random", "learned") else []


@dataclass(frozen=True, kw_only=True)
class Receiver(Settings):
    kind: Literal["importance", "mean", "mean-of-others", "ic3net", "tarmac", "mixed"] = setting(
        "mean-of-others", "how messages are weighed"
    )
    standardise: bool = setting(True, "standardise importance before the softmax")
    temperature: float = setting(1.0, "divides standardised importance", 1e-3, 1e6)
    count_silent: bool = setting(False, "silent agents stay in the softmax, with a score of 0")
    keep: int = setting(
        0,
        "exchanges for which importance attention still hears a silent sender's last message, "
        "in a team of at most 16",
        0,
        10_000,
    )
    signature: int = setting(16, "size of TarMAC's keys and queries", 1, MAX_WIDTH)
    importance_share: float = setting(0.4, "importance's share beside TarMAC, if mixed", 0, 1)
    mix: Literal["weights", "scores"] = setting("weights", "what is mixed")

    @property
    def weighs_importance(self) -> bool:
        return self.kind in ("importance", "mixed")


@dataclass(frozen=True, kw_only=True)
class Novelty(Settings):
    kind: Literal["rnd", "news"] = setting(
        "rnd", "importance is the novelty of an observation, or what listeners could not foresee"
    )
    width: int = setting(32, "size of RND's layers", 1, MAX_WIDTH)
    lr: float = setting(1e-3, "the predictor's learning rate", 0, 1)
    weight_decay: float = setting(1.0, "makes the predictor forget rare events", 0, 1000)
    bonus: float = setting(0.0, "size of a curiosity reward for importance", 0, 1000)


@dataclass(frozen=True, kw_only=True)
class Gin(Settings):
    eta: float = setting(0.15, "weight of synchrony in an agent's reward", -1000, 1000)
    rule: Literal["peer", "log", "quadratic", "spherical"] = setting(
        "peer", "what a report is paid: by peer prediction, or by this score against the consensus"
    )
    reports: Literal["bernoulli", "gaussian", "discrete"] = setting(
        "bernoulli", "what a report holds: chances, means with precisions, or bits"
    )
    centred: bool = setting(True, "agents read the consensus minus ½")
    gain: float = setting(4.0, "the inbox is gain × living agents × centred consensus", 0, 1000)
    update_each_round: bool = setting(False, "update the memory in every round, not once a step")
    spread: float = setting(0.0, "above 0, reports are actions sampled with this spread", 0, 100)


@dataclass(frozen=True, kw_only=True)
class Train(Settings):
    envs: int | Literal["auto"] = setting(
        32, "episodes, or windows, per collection; auto: from the task's size", 1, 65536
    )
    window: int | Literal["auto"] | None = setting(
        None, "steps per collection; none: whole episodes; auto: 64 if those are long", 1, 10_000
    )
    gamma: float = setting(0.99, "discount", 0, 1)
    td_lambda: float = setting(0.9, "λ of the returns: 0 is one-step, 1 Monte Carlo", 0, 1)
    reward_scale: float = setting(1.0, "multiplies rewards in the loss, not in metrics", 0)
    normalise_rewards: bool = setting(False, "first divide them by the returns' running size")
    curiosity: float = setting(
        0.0, "size of a bonus for new observations, while next to no reward is found", 0, 1000
    )
    bootstrap: bool = setting(True, "value continues past a time limit; false: it ends there")
    guess_state: float = setting(
        0.0, "weight of a loss for guessing the global state from memory and inbox", 0, 1000
    )
    guess_observations: float = setting(
        0.0, "weight of a loss for guessing what the other agents observe", 0, 1000
    )
    task_weight: float = setting(1.0, "multiplies the task's reward alone; 0: learn without it", 0)
    max_steps: int | None = setting(
        None, "cut training episodes here, as at a time limit; evaluation never is", 1
    )
    cut_gradients: int | None = setting(
        None, "stop gradients through the memory every this many steps", 1
    )
    compile: bool | None = setting(
        None,
        "compile the policy's step; none: if a CPU's run is long; false: no CUDA graphs either",
    )
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "of a compiled step's products; auto: bfloat16 from a width of 128"
    )
    schedule_frames: int | None = setting(
        None, "frames that schedules and curricula span; none: the first budget", 1, MAX_FRAMES
    )


@dataclass(frozen=True, kw_only=True)
class Optim(Settings):
    kind: Literal["adam", "muon", "soap", "rmsprop"] = setting("adam", "the optimiser")
    lr: float = setting(2e-3, "learning rate", 0)
    final_lr_share: float = setting(
        0.1, "lr falls to this share in the schedule's second half", 0, 1
    )
    clip: float = setting(10.0, "largest gradient norm", 1e-6)
    weight_decay: float = setting(0.0, "decay of the matrices that Muon or SOAP trains", 0, 10)
    smoothing: float = setting(0.99, "RMSprop's α", 0, 0.999999)
    eps: float = setting(1e-8, "added to the optimiser's denominator", 1e-16, 1)


@dataclass(frozen=True, kw_only=True)
class Q(Settings):
    buffer: int = setting(2048, "episodes kept for replay", 1, 10**8)
    batch: int = setting(32, "episodes per update", 1, 65536)
    updates: int = setting(4, "updates per collection", 1, 10_000)
    target_every: int = setting(10, "updates between copies to the target network", 1, 10**9)
    double: bool = setting(True, "the online network picks the target's action")
    mixer: int = setting(32, "size of QMIX's mixing layer", 1, MAX_WIDTH)
    epsilon_start: float = setting(1.0, "first chance of a random action", 0, 1)
    epsilon_end: float = setting(0.05, "last chance of a random action", 0, 1)
    epsilon_share: float = setting(0.3, "share of the schedule over which it falls", 0, 1)


@dataclass(frozen=True, kw_only=True)
class PolicyGradient(Settings):
    returns: Literal["own", "team"] = setting("own", "whose reward an agent learns from")
    entropy: float = setting(0.01, "first weight of the entropy bonus", 0, 100)
    gaussian_entropy: float = setting(0.002, "the same, for continuous actions", 0, 100)
    gate_entropy: float = setting(
        0.1, "a learned gate's entropy counts as this share of that", 0, 100
    )
    final_entropy_share: float = setting(1.0, "that weight ends the schedule at this share", 0, 1)
    entropy_floor: float = setting(
        0.0, "the bonus grows below this share of the most entropy, which falls to 0", 0, 1
    )
    gaussian_floor: float = setting(
        0.0, "the same, for continuous actions' deviation, which falls to a fifth", 0, SCALES[1]
    )
    barrier: bool = setting(False, "that bonus is for the mean log-probability, not the entropy")
    action_scale: float = setting(0.8, "first deviation of continuous actions in [-1, 1]", *SCALES)
    value_weight: float = setting(0.5, "weight of the baseline's loss", 0, 100)
    critic: Literal["local", "central"] = setting(
        "local", "central also reads the global state; it makes ippo mappo"
    )
    refit_baseline: bool = setting(False, "correct the baseline by a fit to the last rewards")
    normalise: bool = setting(True, "standardise advantages over living agents' steps")


@dataclass(frozen=True, kw_only=True)
class PPO(Settings):
    epochs: int = setting(2, "passes over each collection", 1, 1000)
    minibatches: int = setting(4, "updates per pass, each on whole episodes or windows", 1, 65536)
    clip: float = setting(0.2, "how far the probability ratio may move", 0, 1000)


@dataclass(frozen=True, kw_only=True)
class Eval(Settings):
    episodes: int = setting(2000, "episodes in the last evaluation", 1, 10**7)
    curve_episodes: int = setting(128, "episodes in each earlier one", 1, 10**7)
    points: int = setting(20, "evaluations per schedule", 1, 10_000)
    greedy: bool | None = setting(
        None, "take the likeliest action, or sample; none: whichever does better on other episodes"
    )


@dataclass(frozen=True, kw_only=True)
class Log(Settings):
    tensorboard: bool = setting(False, "also log to tensorboard/ in the run folder")
    wandb: Literal["off", "offline", "online"] = setting("off", "also log to Weights & Biases")
    project: str = setting("commrl", "the W&B project")
    checkpoint_seconds: float = setting(30.0, "wall time between checkpoints", 0)
