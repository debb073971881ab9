"""QMIX: replay episodes, and mix the agents' values into the team's.

python recipes/qmix.py [METHOD TASK] [--q.batch 64 ...]
"""

from torch import nn

from commrl.pipelines.learning import (
    EpisodeBuffer,
    EpisodeCollector,
    EpisodeQLoss,
    ScaledQMixer,
    Updater,
)
from commrl.pipelines.run import Run
from commrl.recipes.cli.main import run_script


def train(run: Run, mixer: nn.Module | None = None) -> None:
    """Train with QMIX's mixer, or with another `mixer`."""
    config = run.config
    mixer = mixer or ScaledQMixer(run.env, config.q.mixer, config.model.standardise)
    replay(run, EpisodeQLoss(run.policy, mixer, config.train, config.q))


def replay(run: Run, loss: EpisodeQLoss) -> None:
    """The off-policy loop: collect episodes, store them, and update on samples."""
    config, env, policy = run.config, run.env, run.policy
    buffer = EpisodeBuffer(env, config.q.buffer, config.q.batch, config.train.max_steps)
    collector = EpisodeCollector(env, policy, config.train.max_steps)
    updater = Updater(loss, config.optim)

    for episodes in run.collections(collector, buffer=buffer, loss=loss, updater=updater):
        buffer.extend(episodes)
        for _ in range(config.q.updates):
            run.log(updater.update(buffer.sample()))
            loss.step_target()


if __name__ == "__main__":
    run_script(__file__, method="immac", task="blocker", learner="qmix")
