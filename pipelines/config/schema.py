"""Every setting of a run, in one frozen object."""

from dataclasses import dataclass, field
from typing import Any, Self

from commrl.core.errors import InputError
from commrl.core.settings import OpenSettings, Settings, override, setting
from commrl.pipelines.config import link_sections, names, sections


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """Make one with `resolve`, which applies the defaults tuned for the task."""

    method: str
    task: str
    learner: str
    preset: str
    frames: int = setting(200_000, "budget, in steps of running episodes", 1, sections.MAX_FRAMES)
    max_frames: int | None = setting(
        None,
        "the budget grows up to this while the return rises; giving frames unsets it",
        1,
        sections.MAX_FRAMES,
    )
    seed: int = setting(0, "decides the weights, the episodes and every draw", 0, 2**32 - 1)
    device: str = setting("cpu", "cpu, cuda, cuda:1, ...")
    threads: int = setting(1, "CPU threads; these small networks rarely gain from more", 1, 256)
    init: str | None = setting(None, "a run folder whose trained team this run starts from")
    env: Settings
    model: sections.Model = field(default_factory=sections.Model)
    message: sections.Message = field(default_factory=sections.Message)
    gate: sections.Gate = field(default_factory=sections.Gate)
    receiver: sections.Receiver = field(default_factory=sections.Receiver)
    channel: link_sections.Channel = field(default_factory=link_sections.Channel)
    liars: link_sections.Liars = field(default_factory=link_sections.Liars)
    faults: link_sections.Faults = field(default_factory=link_sections.Faults)
    defence: link_sections.Defence = field(default_factory=link_sections.Defence)
    novelty: sections.Novelty = field(default_factory=sections.Novelty)
    gin: sections.Gin = field(default_factory=sections.Gin)
    train: sections.Train = field(default_factory=sections.Train)
    optim: sections.Optim = field(default_factory=sections.Optim)
    q: sections.Q = field(default_factory=sections.Q)
    pg: sections.PolicyGradient = field(default_factory=sections.PolicyGradient)
    ppo: sections.PPO = field(default_factory=sections.PPO)
    eval: sections.Eval = field(default_factory=sections.Eval)
    log: sections.Log = field(default_factory=sections.Log)
    own: Any = field(default_factory=OpenSettings)  # the method's or the recipe's own

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.liars.count and self.liars.kind == "gradient" and not self.hears_at_once:
            raise InputError("a gradient liar needs messages that reach the same step's action")
        if self.max_frames is not None and self.max_frames < self.frames:
            raise InputError(f"max_frames is below frames, {self.frames:,}; give frames instead")
        if self.gate.bits is not None and self.channel.budget is not None:
            raise InputError("give gate.bits or channel.budget, not both")

    def with_budget(self, frames: int) -> Self:
        """A copy that ends at exactly these `frames`."""
        return override(self, {"frames": frames, "max_frames": None})

    @property
    def hears_at_once(self) -> bool:
        """Whether a message can change the action of the step in which it is sent."""
        reaches_memory = self.message.remember and self.message.source != "memory"
        return not self.channel.delay and (self.message.to_head or reaches_memory)

    @property
    def value_based(self) -> bool:
        return self.learner in names.VALUE_LEARNERS

    @property
    def greedy(self) -> bool:
        """Whether evaluation takes the likeliest action, as it does until a mode is chosen."""
        return self.value_based or self.eval.greedy is not False

    @property
    def source_width(self) -> int:
        return self.model.embedding if self.message.source == "observation" else self.model.width

    @property
    def message_width(self) -> int:
        return self.message.width or self.source_width

    @property
    def schedule_frames(self) -> int:
        return self.train.schedule_frames or self.frames
