"""All the measures of one trained team."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from commrl.core import keys
from commrl.core.errors import InputError
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.messages import content, transcript
from commrl.pipelines.messages.influence import Influence
from commrl.pipelines.messages.tapping import Tapped
from commrl.pipelines.messages.transcript import Transcript
from commrl.pipelines.policy import Policy
from commrl.pipelines.run import seeding
from commrl.pipelines.run.evaluation import fresh_episodes, warm_up_defences
from commrl.pipelines.statistics import Estimate, difference, mean_interval

SENDER_EPISODES, FEWEST_SENDER_EPISODES = 1024, 32  # for all senders together, and for each
STUDIED_VALUES = 2**24  # of a transcript, after which no batch is added
DUMPED_VALUES = 2**23


class Findings(NamedTuple):
    figures: dict[str, Any]  # as `analysis.json` has them
    dump: Transcript  # the first episodes, with their observations
    picture: tuple[Tensor, Tensor, str] | None


def measure(
    policy: Policy,
    config: Config,
    env: TaskEnv,
    episodes: int,
    seed: int,
    team: int = 0,
    partner: Policy | None = None,
) -> Findings:
    """Take every measure. Only the honest agents of `team` are scored or hear any change."""
    if team not in env.teams:
        raise InputError(f"the teams are 0 to {max(env.teams)}, so there is no team {team}")
    judged = torch.tensor(env.teams, device=env.device) == team
    if config.liars.count:
        judged[config.liars.slots] = False
    trials = _Trials(Tapped(policy, judged), config, env, seed)
    if partner is not None:
        trials.mix_with(partner)
    with seeding.borrowed_generators():
        seeding.seed_globally(seed)
        intact, said, dump, figures = trials.intact(episodes)
        figures = _named("intact", mean_interval(intact)) | trials.ablations(intact) | figures
        if partner is not None:
            figures |= trials.against("cross_play", trials.mixed(episodes), intact)
        figures |= content.speaker_consistency(said, judged.cpu())
        figures["probes"] = content.probes(said)
        acted = said["acted"]
        figures["send_rate_by_step"] = _listed(said["sent"].sum(0) / acted.sum(0))
        figures["attention"] = _listed(said["weight"].sum((0, 1)) / acted.sum((0, 1))[:, None])
        return Findings(
            figures | {"episodes": episodes}, dump, content.picture(said, figures["probes"])
        )


class _Trials:
    """The same episodes, played in several ways."""

    def __init__(self, tapped: Tapped, config: Config, env: TaskEnv, seed: int) -> None:
        self._tapped, self._config, self._env, self._seed = tapped, config, env, seed
        self._records = warm_up_defences(tapped.policy, config, env, seed, seeding.REHEARSAL)

    def mix_with(self, partner: Policy) -> None:
        if self._tapped.judged.sum() < 2:
            raise InputError("cross-play needs a team of two or more")
        self._tapped.mix_with(partner)

    def _batches(
        self, episodes: int, watch: Callable[..., None] | None = None
    ) -> Iterator[TensorDictBase]:
        policy = cast(Policy, self._tapped)
        return fresh_episodes(
            policy, self._config, episodes, self._seed, self._records, watch, self._env
        )

    def _returns(self, batch: TensorDictBase) -> Tensor:
        earned = batch[keys.after(keys.REWARD)][:, :, self._tapped.judged].mean(2)
        return (earned * batch[keys.VALID]).sum((1, 2)).cpu()

    def _played(self, episodes: int, change: Any = None) -> Tensor:
        self._tapped.change = change
        each = []
        for batch in self._batches(episodes):
            alone = change == self._tapped.shuffling and len(batch) == 1  # with none to swap with
            each.append(self._returns(batch) * (math.nan if alone else 1))
        self._tapped.change = None
        return torch.cat(each)

    def intact(self, episodes: int) -> tuple[Tensor, Transcript, Transcript, dict[str, Any]]:
        tapped, task, policy = self._tapped, self._env.task, self._tapped.policy
        policy.keep(*transcript.slots_to_keep(policy))
        influence = Influence(tapped, task.action_parts, task.steps_kept() - 1, self._seed)
        tapped.before_step = influence
        each, said, studied, dumped = [], [], 0, 0
        dump: list[Transcript] = []
        for batch in self._batches(episodes, tapped.watch):
            influence.next_batch()
            each.append(self._returns(batch))
            if studied >= STUDIED_VALUES:
                continue
            said.append(transcript.transcribe(policy, batch))
            size = sum(value[0].numel() for value in said[-1].values())
            studied, size = (
                studied + size * len(batch),
                size + batch.shape[1] * task.n_agents * task.obs_size,
            )
            if (count := min(len(batch), max((DUMPED_VALUES - dumped) // size, int(not dump)))) > 0:
                seen = {"observation": transcript.observations(batch[:count], task.obs_size)}
                dump.append({name: value[:count] for name, value in said[-1].items()} | seen)
                dumped += size * count
        tapped.before_step = None
        return torch.cat(each), transcript.joined(said), transcript.joined(dump), influence.result()

    def ablations(self, intact: Tensor) -> dict[str, Any]:
        tapped, agents = self._tapped, self._env.n_agents

        def played(episodes: int, change: Any, usual: Tensor) -> Tensor:
            return self._played(episodes, change) if tapped.heard else usual

        senders = torch.eye(agents, dtype=torch.bool, device=self._env.device)
        figures = self.against(
            "muted", played(len(intact), tapped.muting(senders.any(0)), intact), intact
        )
        figures |= self.against("shuffled", played(len(intact), tapped.shuffling, intact), intact)
        count = min(len(intact), max(SENDER_EPISODES // agents, FEWEST_SENDER_EPISODES))
        # Which episodes are drawn depends on how many there are.
        usual = intact if count == len(intact) else played(count, None, intact[:count])
        each = [
            self.against("return", played(count, tapped.muting(one), usual), usual)
            for one in senders
        ]
        return figures | {"muted_sender": each}

    def mixed(self, episodes: int) -> Tensor:
        """In each episode, a random half of the team is the partner's."""
        tapped, generator = self._tapped, torch.Generator().manual_seed(self._seed)

        def watch(env: TaskEnv, action: Tensor | None) -> None:
            if action is None:
                judged = tapped.judged.cpu()
                draws = torch.rand(env.batch_size[0], len(judged), generator=generator) + ~judged
                odd = torch.rand(len(draws), 1, generator=generator) < 0.5
                tapped.from_partner = (draws.argsort(1).argsort(1) < (judged.sum() + odd) // 2).to(
                    env.device
                )

        returns = torch.cat(list(map(self._returns, self._batches(episodes, watch))))
        tapped.from_partner = None
        return returns

    def against(self, name: str, returns: Tensor, intact: Tensor) -> dict[str, Any]:
        """Their mean, and its change from `intact`, paired if the episodes are the same."""
        if not (known := returns.isfinite()).any():
            return _named(name, None) | _named(f"{name}_change", None)
        paired = self._env.task.repeatable and not self._env.task.drops
        change = difference(returns[known], intact[known] if paired else intact, paired)[0]
        return _named(name, mean_interval(returns[known])) | _named(f"{name}_change", change)


def _named(name: str, estimate: Estimate | None) -> dict[str, Any]:
    value, low, high = map(float, estimate or [math.nan] * 3)
    return {
        name: None if math.isnan(value) else value,
        f"{name}_interval": None if math.isnan(low) else [low, high],
    }


def _listed(values: Tensor) -> list[Any]:
    """For JSON, which has no NaN."""
    rounded = values.double().numpy().round(4)
    return np.where(np.isnan(rounded), None, rounded).tolist()  # type: ignore[call-overload]
