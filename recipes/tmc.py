"""TMC: messages change slowly, are sent only when they have, and are kept by their receivers.

Zhang et al., "Succinct and robust multi-agent communication with temporal message control",
NeurIPS 2020.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from commrl.components import Chain, KeepLast, Loss, MeanInbox, Part, masked_mean
from commrl.core import keys
from commrl.core.settings import Settings, setting
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build

SMOOTH, LAST_SENT = ("agents", "smooth_message"), ("agents", "last_sent")
WAITED = ("agents", "steps_waited")
SMOOTHING = (1.5, 1.0, 0.5)  # for the messages of one, two and three steps ago


@dataclass(frozen=True, kw_only=True)
class Own(Settings):
    smoothness: float = setting(0.003, "weight of the loss on a message's change", 0, 100)
    # Off by default: where rewards are rare, it locks in an action before any is rewarded.
    confidence: float = setting(0.0, "weight of the loss on close best actions", 0, 100)
    threshold: float = setting(0.05, "squared change above which it is sent", 0, late=True)
    patience: int = setting(6, "silent steps after which it is sent anyway", 0, 10_000, late=True)
    keep: int = setting(12, "steps for which a receiver keeps it", 0, 10_000, late=True)


PAPER = {"learner": "qmix", "own": {"smoothness": 0.015, "confidence": 0.05}}


class SmoothMessage(Part):
    """The message is the state of a second GRU on the memory, with a value for each action."""

    per_agent = True

    def __init__(self, hidden: int, actions: int) -> None:
        super().__init__([keys.HIDDEN, SMOOTH], [keys.MESSAGE, SMOOTH], {SMOOTH: actions})
        self.project = nn.Sequential(nn.Linear(hidden, 64), nn.ReLU(), nn.Linear(64, 3 * actions))
        self.recur = nn.Linear(actions, 3 * actions)

    def compute(self, hidden: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        new, old = self.project(hidden).chunk(3, -1), self.recur(last).chunk(3, -1)
        reset, update = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        message = (new[2] + reset * old[2]).tanh().lerp(last, update)
        return message, message


class ChangeGate(Part):
    """In evaluation, send if the message has moved from the last one sent, or after a wait."""

    def __init__(self, actions: int, threshold: float, patience: int) -> None:
        state: dict[keys.Key, int] = {LAST_SENT: actions, WAITED: 1}
        super().__init__([keys.MESSAGE, *state], [keys.SENT, *state], state)
        self.threshold, self.patience = threshold, patience

    def compute(self, message: Tensor, last: Tensor, waited: Tensor) -> tuple[Tensor, ...]:
        moved = (message - last).square().sum(-1, keepdim=True) > self.threshold
        sent = moved | (waited >= (0 if self.training else self.patience))
        return sent, message.where(sent, last), (waited + 1) * ~sent


class Regularisers(Loss):
    """Messages should be like those of the last steps, and the best action should stand out."""

    def __init__(self, own: Own, values: keys.Key | None) -> None:
        super().__init__([keys.MESSAGE, keys.ACTING, keys.IS_INIT, *([values] if values else [])])
        self.smoothness, self.confidence = own.smoothness, own.confidence

    def compute(self, *inputs: Tensor) -> dict[str, Tensor]:
        message, acting, born, *values = inputs
        size, same_life = message.square().sum(-1, True) + 0.1, acting
        change = message.new_zeros(())
        for lag, weight in enumerate(SMOOTHING, 1):
            same_life = same_life[:, :-1] & (acting & ~born)[:, lag:]
            moved = (message[:, lag:] - message[:, :-lag]).square().sum(-1, True)
            change = change + weight * masked_mean(moved / size[:, lag:], same_life)
        terms = {"loss_smoothness": self.smoothness * change}
        if values:
            best, second = values[0].topk(2, -1).values.unbind(-1)
            terms["loss_confidence"] = self.confidence * torch.exp(-25 * (best - second))
        return terms


def parts(config: Config, env: TaskEnv) -> Parts:
    own, actions = config.own, env.n_actions
    values = keys.ACTION_VALUE if config.value_based and actions > 1 else None
    return Parts(
        encoder=Chain(build.encoder(config, env), build.memory(config, env)),
        speaker=SmoothMessage(config.model.width, actions),
        gate=ChangeGate(actions, own.threshold, own.patience),
        receiver=Chain(KeepLast(env.n_agents, actions, own.keep), MeanInbox()),
        head=build.head(config, env, adds=keys.INBOX),
        losses=Regularisers(own, values),
    )
