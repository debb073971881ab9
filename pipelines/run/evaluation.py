"""Scores on fresh episodes, without disturbing training."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase

from commrl.pipelines.config import Config
from commrl.pipelines.learning.collector import Lasting, Watcher, play
from commrl.pipelines.policy.policy import Policy
from commrl.pipelines.run import seeding
from commrl.pipelines.run.metrics import Tally

BATCH = 256
REHEARSING = 32  # teams that fill a defence's records, which the rest then copy


def evaluate(
    policy: Policy, config: Config, episodes: int, seed: int, records: Lasting | None = None
) -> dict[str, float]:
    """Mean figures over exactly `episodes` episodes, at the end of any curriculum."""
    tally = Tally()
    for batch in fresh_episodes(policy, config, episodes, seed, records):
        tally.add_episodes(batch)
    return tally.means()


def fresh_episodes(
    policy: Policy,
    config: Config,
    episodes: int,
    seed: int,
    records: Lasting | None = None,
    watch: Watcher | None = None,
) -> Iterator[TensorDictBase]:
    """Batches of evaluation episodes. A defence starts from a copy of `records`, or a rehearsal.

    The task's draws depend on `seed` and `episodes` alone, so all methods meet the same episodes.
    """
    if records is None:
        records = Lasting()
        for index in range(config.defence.warmup if policy.graph.lasting else 0):
            play_apart(policy, config, REHEARSING, (seed, seeding.REHEARSAL, index), records)
    lasting = Lasting()
    lasting.state = {key: x[torch.arange(BATCH) % len(x)] for key, x in records.state.items()}
    for index, first in enumerate(range(0, episodes, BATCH)):
        stream = (seed, seeding.EVALUATION, index)
        yield play_apart(policy, config, min(BATCH, episodes - first), stream, lasting, watch)


def play_apart(
    policy: Policy,
    config: Config,
    count: int,
    stream: tuple[int, int, int],
    lasting: Lasting,
    watch: Watcher | None = None,
) -> TensorDictBase:
    """Play `count` episodes on a stream of their own: a seed, the stream's name and an index."""
    seed, name, index = stream
    with seeding.borrowed_generators():
        env = seeding.make_env(config, count)
        env.set_seed(seeding.derive(seed, name, index))
        seeding.seed_globally(seeding.derive(seed, name + 1, index))
        explore = not (config.value_based or config.eval.greedy)
        return play(env, policy, explore, lasting=lasting, watch=watch)
