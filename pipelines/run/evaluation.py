"""Scores on fresh episodes, without disturbing training."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase

from commrl.envs import TaskEnv
from commrl.envs.tasks.base import EVAL_BATCH as BATCH
from commrl.pipelines.config import Config
from commrl.pipelines.learning.playing import Lasting, Watcher, play, play_in_windows
from commrl.pipelines.learning.sizing import envs_for
from commrl.pipelines.policy.policy import Policy
from commrl.pipelines.run import seeding
from commrl.pipelines.run.metrics import Tally, earnings, returns
from commrl.pipelines.statistics import mean_interval

BATCH_BYTES = 2**31  # the most that a batch's observations and states may take
WINDOW = 512  # steps of a longer episode that scoring holds at once
WARM_UP_ENVS = 32  # environments in a defence's warm-up; the rest copy their records


def evaluate(
    policy: Policy,
    config: Config,
    episodes: int,
    seed: int,
    records: Lasting | None = None,
    env: TaskEnv | None = None,
    stream: int = seeding.EVALUATION,
) -> dict[str, Any]:
    """Score a policy on fresh episodes, at the end of any curriculum.

    The policy and the global random generators are left as they were.

    Args:
        policy: The team.
        config: Gives the task, and whether actions are greedy.
        episodes: The exact number of episodes.
        seed: With `episodes`, it decides the task's draws.
        records: What a defence already knows of the senders; by default, it first warms up.
        env: An open environment of this task, whose simulator may then be reused.
        stream: Which of the seed's random streams to use.

    Returns:
        The means of `return`, `success`, `length`, `send_rate`, `bits_per_step` and the task's
            own figures, with `greedy` and `agent_returns`. `return_interval` is the 95% t
            interval over the episodes, or None for a single one.
    """
    tally, each, by_agent = Tally(), [], torch.zeros((), dtype=torch.double)
    for batch in fresh_episodes(policy, config, episodes, seed, records, None, env, stream, WINDOW):
        tally.add_episodes(batch)
        each += returns(batch).tolist()
        by_agent = by_agent + earnings(batch).sum(0).flatten().cpu()
    scores, (_, low, high) = tally.means(), mean_interval(each)
    interval = [float(low), float(high)] if len(each) > 1 else None
    first = {"return": scores["return"], "return_interval": interval}
    return (
        first | scores | {"greedy": config.greedy, "agent_returns": (by_agent / len(each)).tolist()}
    )


def fresh_episodes(
    policy: Policy,
    config: Config,
    episodes: int,
    seed: int,
    records: Lasting | None = None,
    watch: Watcher | None = None,
    env: TaskEnv | None = None,
    stream: int = seeding.EVALUATION,
    window: int | None = None,
) -> Iterator[TensorDictBase]:
    """Batches of evaluation episodes. A defence starts from a copy of `records`, or warms up.

    The task's draws depend on `seed` and `episodes` alone, so all methods meet the same episodes.
    Those longer than a `window` come in pieces.
    """
    with ExitStack() as stack:
        if env is None:
            with seeding.borrowed_generators():
                env = stack.enter_context(closing(seeding.make_env(config, 1)))
        if (task := env.task.for_evaluation()) is not env.task:
            env = stack.enter_context(closing(TaskEnv(task, 1, 0, fault=env.fault)))
        if records is None:
            records = warm_up_defences(policy, config, env, seed, seeding.REHEARSAL)
        lasting, index = Lasting(), 0
        lasting.state = {key: x[torch.arange(BATCH) % len(x)] for key, x in records.state.items()}
        cut = window and env.task.steps_kept() > window + 1 and not env.task.drops
        while episodes:
            with _separate_env(policy, config, env, episodes, (seed, stream, index)) as own:
                if window and cut:
                    count = own.batch_size[0]
                    yield from play_in_windows(own, policy, not config.greedy, lasting, window)
                else:
                    batch = play(own, policy, not config.greedy, lasting=lasting, watch=watch)
            if not cut:
                count = len(batch)
                yield batch
            episodes, index = episodes - count, index + 1


def warm_up_defences(
    policy: Policy, config: Config, env: TaskEnv, seed: int, stream: int
) -> Lasting:
    """The records that a defence has after its warm-up."""
    records = Lasting()
    for index in range(config.defence.warmup if policy.graph.lasting else 0):
        play_apart(policy, config, env, WARM_UP_ENVS, (seed, stream, index), records)
    return records


def play_apart(
    policy: Policy,
    config: Config,
    like: TaskEnv,
    most: int,
    stream: tuple[int, int, int],
    lasting: Lasting,
) -> TensorDictBase:
    """Play one batch on a stream of its own: a seed, the stream's name and an index."""
    with _separate_env(policy, config, like, most, stream) as env:
        return play(env, policy, not config.greedy, lasting=lasting)


@contextmanager
def _separate_env(
    policy: Policy, config: Config, like: TaskEnv, most: int, stream: tuple[int, int, int]
) -> Iterator[TaskEnv]:
    """A new environment, which borrows the simulator of `like` if that is costly to start."""
    seed, name, index = stream
    fitting = max(1, BATCH_BYTES // (like.step_bytes * like.task.steps_kept()))
    count = min(most, BATCH, fitting, like.task.eval_batch or envs_for(config, like.task))
    with seeding.borrowed_generators(), policy.evaluating(), ExitStack() as stack:
        if like.task.reused_in_evaluation:
            env = TaskEnv(like.task.idle_instance(), count, 0, fault=like.fault)
        else:
            env = stack.enter_context(closing(seeding.make_env(config, count)))
        env.set_seed(seeding.derive(seed, name, index))
        seeding.seed_globally(seeding.derive(seed, name + 1, index))
        yield env
