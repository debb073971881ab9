"""What a user should know about a finished run, in a few plain sentences."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from commrl.components import RandomActor
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.messages.tapping import Tapped
from commrl.pipelines.policy import Policy
from commrl.pipelines.run.evaluation import WINDOW, fresh_episodes
from commrl.pipelines.run.metrics import returns
from commrl.pipelines.statistics import difference, mean_interval

FEWEST_EPISODES, EPISODES = 64, 128
FEWEST_POINTS = 9  # that a curve needs before its last third is tested for a rise
SMALL = 0.05  # a change below this share of the gain over random play is ignored
RARE = 0.01  # below this send rate, the gates count as closed


def findings(
    policy: Policy, config: Config, env: TaskEnv, rows: Sequence[Mapping[str, Any]]
) -> Iterator[str]:
    """Judge a run from its evaluations, `rows`. Runs with rivals or liars are not judged."""
    last, has_channel = rows[-1], bool(policy.modules_of("channel"))
    if config.eval.episodes < FEWEST_EPISODES or policy.teams > 1 or config.liars.count:
        return
    if next(policy.parameters(), None) is None:
        return

    def played(team: Any) -> Tensor:
        count = min(EPISODES, config.eval.episodes)
        batches = fresh_episodes(team, config, count, config.seed, env=env, window=WINDOW)
        return torch.cat(list(map(returns, batches))).cpu()

    chance = played(Policy(RandomActor(env.task.continuous, env.task.action_parts)))
    random, _, random_high = mean_interval(chance)
    gain = last["return"] - random
    if last["return"] <= random_high:
        yield f"The team does no better than random play, which earns {random:.3g}."
    elif (rise := _late_rise(rows)) > SMALL * gain:
        yield (
            f"The return was still rising, by {rise:.3g} over the last third. Try more --frames."
        )
    if not has_channel:
        return
    targeted = config.gate.rate is not None or config.gate.bits is not None
    if last["send_rate"] < RARE and not targeted:
        yield f"The gates have closed: the send rate is {last['send_rate']:.1%}."
    elif last["return"] > random_high and not policy.graph.lasting:
        everyone = torch.ones(env.n_agents, dtype=torch.bool, device=env.device)
        tapped = Tapped(copy.deepcopy(policy), everyone)
        intact = played(tapped)
        tapped.change = tapped.muting(everyone)
        muted = played(tapped)
        paired = env.task.repeatable and not env.task.drops and env.task.steps_kept() <= WINDOW
        if difference(intact, muted, paired)[0][2] < SMALL * gain:
            yield f"The messages are not used: with all of them muted, it earns {muted.mean():.3g}."


def _late_rise(rows: Sequence[Mapping[str, Any]]) -> float:
    """The gain of a line through the curve's last third, or 0 if that may be noise."""
    if len(rows) < FEWEST_POINTS:
        return 0.0
    late = rows[-max(4, len(rows) // 3) :]
    frames, scores = (np.array([row[name] for row in late], float) for name in ("frames", "return"))
    span = (frames - frames[0]) / (frames[-1] - frames[0])
    (rise, _), covariance = np.polyfit(span, scores, 1, cov=True)
    return float(rise) if rise > 2.5 * covariance[0, 0] ** 0.5 else 0.0
