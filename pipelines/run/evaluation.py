"""Scores on fresh episodes, without disturbing training."""

from commrl.pipelines.config import Config
from commrl.pipelines.learning.collector import play
from commrl.pipelines.policy import Policy
from commrl.pipelines.run import seeding
from commrl.pipelines.run.metrics import Tally

BATCH = 256


def evaluate(policy: Policy, config: Config, episodes: int, seed: int) -> dict[str, float]:
    """Mean figures over exactly `episodes` episodes, at the end of any curriculum.

    The task's draws depend on `seed` and `episodes` alone, so all methods meet the same episodes.
    """
    explore = not (config.value_based or config.eval.greedy)
    tally = Tally()
    with seeding.borrowed_generators():
        for index, first in enumerate(range(0, episodes, BATCH)):
            env = seeding.make_env(config, min(BATCH, episodes - first))
            env.set_seed(seeding.derive(seed, seeding.EVALUATION_ENV, index))
            seeding.seed_globally(seeding.derive(seed, seeding.EVALUATION_POLICY, index))
            tally.add_episodes(play(env, policy, explore))
    return tally.means()
