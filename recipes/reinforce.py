"""REINFORCE: one gradient step on each batch of fresh episodes.

python recipes/reinforce.py [METHOD TASK] [--pg.returns team ...]
"""

from commrl.pipelines.learning import EpisodeCollector, ReinforceLoss, Updater, critic_for
from commrl.pipelines.run import Run
from commrl.recipes.cli.main import run_script


def train(run: Run) -> None:
    config = run.config
    collector = EpisodeCollector(run.env, run.policy, config.train.max_steps)
    loss = ReinforceLoss(run.policy, config.train, config.pg, critic_for(config, run.env))
    updater = Updater(loss, config.optim)

    for episodes in run.collections(collector, loss=loss, updater=updater):
        run.log(updater.update(episodes))


if __name__ == "__main__":
    run_script(__file__, method="gin", task="predator-prey/easy-competitive", learner="reinforce")
