"""MASIA: all observations are broadcast, and each agent condenses them into a learned state.

Guan et al., "Efficient multi-agent communication via self-supervised information aggregation",
NeurIPS 2022. Each receiver keeps its own aggregator, since a lossy link makes them differ.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from commrl.components import Chain, Head, Loss, ObservationEncoder, OpenGate, Part, masked_mean
from commrl.core import keys
from commrl.core.compact import Observation, dense
from commrl.core.settings import Settings, setting
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build

ROWS, LATENT = ("agents", "aggregator_rows"), ("agents", "latent")
FOCUS, PROJECTED = ("agents", "focus"), ("agents", "projected_latent")
KEYS, VALUES, PROJECTION, ACTION = 16, 32, 32, 8


@dataclass(frozen=True, kw_only=True)
class Own(Settings):
    width: int = setting(8, "values for each agent in the learned state", 1, 256)
    steps: int = setting(2, "steps that the latent model looks ahead", 0, 16)
    weight: float = setting(0.02, "weight of the three self-supervised losses", 0, 100)


DEFAULTS = {"message.remember": True}
PAPER = {
    "learner": "qmix",
    "optim.kind": "adam",
    "train.normalise_rewards": True,
    "message.to_head": False,
    "own.weight": 1,
}


class RawObservation(Part):
    """Send the whole observation as the message."""

    def __init__(self, size: int) -> None:
        super().__init__([keys.OBSERVATION], [keys.MESSAGE])
        self.size = size

    def compute(self, observation: Observation) -> Tensor:
        return dense(observation, self.size)


class Aggregator(Part):
    """Self-attention over the senders, a GRU for each of its rows, and those joined into z."""

    def __init__(self, size: int, agents: int, width: int, gain: float) -> None:
        reads = [keys.received(keys.MESSAGE), keys.DELIVERED, ROWS]
        super().__init__(reads, [LATENT, ROWS], {ROWS: agents * VALUES})
        self.read, self.out = nn.Linear(size, 2 * KEYS + VALUES), nn.Linear(VALUES, width)
        self.read.weight.data *= gain
        self.identity = nn.Parameter(torch.randn(agents, 2 * KEYS + VALUES) / size**0.5)
        self.project, self.recur = nn.Linear(VALUES, 3 * VALUES), nn.Linear(VALUES, 3 * VALUES)

    def compute(self, seen: Tensor, delivered: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = (self.read(seen) + self.identity).split([KEYS, KEYS, VALUES], -1)
        match = (query @ key.mT / KEYS**0.5).where(delivered.unsqueeze(-2), -1e9)
        rows = rows.unflatten(-1, (-1, VALUES))
        attended = match.softmax(-1) @ value
        new, old = self.project(attended).chunk(3, -1), self.recur(rows).chunk(3, -1)
        reset, update = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        rows = (new[2] + reset * old[2]).tanh().lerp(rows, update)
        return self.out(rows).flatten(-2), rows.flatten(-2)


class Focus(Part):
    """σ(W o_i) ⊙ z: the part of the learned state z that this agent needs."""

    per_agent = True

    def __init__(self) -> None:
        super().__init__([FOCUS, LATENT], [keys.INBOX])

    def compute(self, focus: Tensor, latent: Tensor) -> Tensor:
        return focus.sigmoid() * latent


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


class SelfSupervision(Loss):
    """The three losses that train z: decoding the state, and predicting rewards and later z.

    A latent model rolls z forward under the team's actions. Its target is a lagged copy's
    projection of the z at that later step.
    """

    def __init__(self, env: TaskEnv, own: Own, projector: nn.Module) -> None:
        team = [LATENT, keys.lagged(PROJECTED), keys.TAKEN, keys.after(keys.REWARD), keys.ALIVE]
        super().__init__([*team, keys.STATE, keys.VALID])
        size, state = env.n_agents * own.width, env.observation_spec[keys.STATE].shape[-1]
        self.decoder, self.reward = nn.Linear(size, state), network(size, 1)
        self.projector, self.predictor = projector, network(PROJECTION, PROJECTION)
        self.action = nn.Linear(env.n_actions, ACTION)
        self.change = network(size + env.n_agents * ACTION, size)
        self.steps, self.weight, self.scale = own.steps, own.weight, env.task.state_high

    def compute(self, *inputs: Tensor) -> dict[str, Tensor]:
        latent, target, taken, reward, alive, state, valid = inputs
        # On a perfect link, all the living hold the same z.
        share = alive / alive.sum(-2, keepdim=True).clamp(min=1)
        latent, target = (latent * share).sum(-2), (target * share).sum(-2)
        actions, reward = self.action(taken * alive).flatten(-2), reward.mean(-2)
        decoding = masked_mean((self.decoder(latent) - state / self.scale).square(), valid)
        model = reward_error = torch.zeros_like(decoding)
        for _ in range(self.steps + 1):
            error = self.predictor(self.projector(latent)) - target
            model = model + masked_mean(error.square().sum(-1, True), valid)
            reward_error = reward_error + masked_mean(
                (self.reward(latent) - reward).square(), valid
            )
            latent = (latent + self.change(torch.cat([latent, actions], -1)))[:, :-1]
            target, actions, reward = target[:, 1:], actions[:, 1:], reward[:, 1:]
            valid = valid[:, :-1] & valid[:, 1:]
        terms = {"loss_decoding": decoding, "loss_latent": model, "loss_reward": reward_error}
        return {name: self.weight * term for name, term in terms.items()}


def parts(config: Config, env: TaskEnv) -> Parts:
    own, inbox, gain = config.own, env.n_agents * config.own.width, config.model.input_gain
    focus = ObservationEncoder(env.obs_size, inbox, relu=False, writes=FOCUS)
    projector = Head({LATENT: inbox}, PROJECTED, PROJECTION, hidden=64)
    return Parts(
        encoder=Chain(build.encoder(config, env), focus),
        speaker=RawObservation(env.obs_size),
        gate=OpenGate(),
        receiver=Chain(Aggregator(env.obs_size, env.n_agents, own.width, gain), Focus()),
        head=Chain(build.memory(config, env, inbox), build.head(config, env, inbox)),
        losses=Chain(projector, SelfSupervision(env, own, projector.net)),
    )
