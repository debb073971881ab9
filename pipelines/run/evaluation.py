"""Scores on fresh episodes, without disturbing training."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import torch
from tensordict import TensorDictBase

from commrl.envs import TaskEnv
from commrl.envs.tasks.base import EVAL_BATCH as BATCH
from commrl.pipelines.config import Config
from commrl.pipelines.learning.collector import Lasting, Watcher, play
from commrl.pipelines.policy.policy import Policy
from commrl.pipelines.run import seeding
from commrl.pipelines.run.metrics import Tally

BATCH_BYTES = 2**31  # of what its episodes show, at most
REHEARSING = 32  # teams that fill a defence's records, which the rest then copy


def evaluate(
    policy: Policy,
    config: Config,
    episodes: int,
    seed: int,
    records: Lasting | None = None,
    env: TaskEnv | None = None,
) -> dict[str, float]:
    """Mean figures over exactly `episodes` episodes, at the end of any curriculum."""
    tally = Tally()
    for batch in fresh_episodes(policy, config, episodes, seed, records, env=env):
        tally.add_episodes(batch)
    return tally.means()


def fresh_episodes(
    policy: Policy,
    config: Config,
    episodes: int,
    seed: int,
    records: Lasting | None = None,
    watch: Watcher | None = None,
    env: TaskEnv | None = None,
) -> Iterator[TensorDictBase]:
    """Batches of evaluation episodes. A defence starts from a copy of `records`, or a rehearsal.

    The task's draws depend on `seed` and `episodes` alone, so all methods meet the same episodes.
    """
    with ExitStack() as stack:
        if env is None:
            with seeding.borrowed_generators():
                env = stack.enter_context(closing(seeding.make_env(config, 1)))
        if records is None:
            records = Lasting()
            for index in range(config.defence.warmup if policy.graph.lasting else 0):
                stream = (seed, seeding.REHEARSAL, index)
                play_apart(policy, config, env, REHEARSING, stream, records)
        lasting, index = Lasting(), 0
        lasting.state = {key: x[torch.arange(BATCH) % len(x)] for key, x in records.state.items()}
        while episodes:
            stream = (seed, seeding.EVALUATION, index)
            yield (batch := play_apart(policy, config, env, episodes, stream, lasting, watch))
            episodes, index = episodes - len(batch), index + 1


def play_apart(
    policy: Policy,
    config: Config,
    like: TaskEnv,
    most: int,
    stream: tuple[int, int, int],
    lasting: Lasting,
    watch: Watcher | None = None,
) -> TensorDictBase:
    """Play one batch on a stream of its own: a seed, the stream's name and an index.

    It has a new environment, but borrows the simulator of `like` if that is costly to start.
    """
    seed, name, index = stream
    fitting = max(1, BATCH_BYTES // (like.step_bytes * (like.horizon if like.task.limited else 1)))
    count = min(most, BATCH, fitting, like.task.eval_batch or config.train.envs)
    with seeding.borrowed_generators(), ExitStack() as stack:
        if like.task.lends:
            env = TaskEnv(like.task, count, 0)
        else:
            env = stack.enter_context(closing(seeding.make_env(config, count)))
        env.set_seed(seeding.derive(seed, name, index))
        seeding.seed_globally(seeding.derive(seed, name + 1, index))
        explore = not (config.value_based or config.eval.greedy)
        return play(env, policy, explore, lasting=lasting, watch=watch)
