"""Every setting of a run, in one frozen object."""

from dataclasses import dataclass, field

from commrl.core.errors import InputError
from commrl.core.settings import Settings, setting
from commrl.pipelines.config import names, sections


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """Make one with `resolve`, which applies the defaults tuned for the task."""

    method: str
    task: str
    learner: str
    preset: str
    frames: int = setting(200_000, "budget, in steps of running episodes", 1, sections.MAX_FRAMES)
    seed: int = setting(0, "decides the weights, the episodes and every draw", 0, 2**32 - 1)
    device: str = setting("cpu", "cpu, cuda, cuda:1, ...")
    threads: int = setting(1, "CPU threads; these small networks rarely gain from more", 1, 256)
    env: Settings
    model: sections.Model = field(default_factory=sections.Model)
    message: sections.Message = field(default_factory=sections.Message)
    gate: sections.Gate = field(default_factory=sections.Gate)
    receiver: sections.Receiver = field(default_factory=sections.Receiver)
    novelty: sections.Novelty = field(default_factory=sections.Novelty)
    gin: sections.Gin = field(default_factory=sections.Gin)
    train: sections.Train = field(default_factory=sections.Train)
    optim: sections.Optim = field(default_factory=sections.Optim)
    q: sections.Q = field(default_factory=sections.Q)
    pg: sections.PolicyGradient = field(default_factory=sections.PolicyGradient)
    ppo: sections.PPO = field(default_factory=sections.PPO)
    eval: sections.Eval = field(default_factory=sections.Eval)
    log: sections.Log = field(default_factory=sections.Log)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method != "silent" and not self.source_width:
            raise InputError("message.source observation needs a model.embedding above 0")
        if self.method in names.SYNCHRONY_METHODS and self.message.source != "memory":
            raise InputError(f"{self.method} reports from its memory; message.source cannot change")
        if self.method in names.SYNCHRONY_METHODS and (
            self.value_based or self.pg.returns == "team"
        ):
            source = f"the {self.learner} learner" if self.value_based else "pg.returns team"
            raise InputError(
                f"{self.method} cannot learn under {source}: synchrony sums to zero, so it cancels "
                "in a team reward. Use --learner reinforce or mappo, with --pg.returns own."
            )

    @property
    def value_based(self) -> bool:
        return self.learner in names.VALUE_LEARNERS

    @property
    def source_width(self) -> int:
        return self.model.embedding if self.message.source == "observation" else self.model.width

    @property
    def message_width(self) -> int:
        return self.message.width or self.source_width

    @property
    def unused_sections(self) -> set[str]:
        """The sections that this method and learner never read."""
        unused = {"pg", "ppo"} if self.value_based else {"q"}
        unused |= {"ppo"} if self.learner == "reinforce" else set()
        unused |= {"receiver"} if self.method in names.SYNCHRONY_METHODS else {"gin"}
        return unused | ({"message", "gate", "receiver"} if self.method == "silent" else set())

    @property
    def schedule_frames(self) -> int:
        return self.train.schedule_frames or self.frames
