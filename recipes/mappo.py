"""MAPPO and IPPO: a few passes of clipped updates over each batch of fresh episodes.

python recipes/mappo.py [METHOD TASK] [--learner ippo ...]
"""

from commrl.pipelines.learning import EpisodeCollector, MAPPOLoss, Updater, critic_for, minibatches
from commrl.pipelines.run import Run
from commrl.recipes.cli.main import run_script


def train(run: Run) -> None:
    config, env, policy = run.config, run.env, run.policy
    collector = EpisodeCollector(env, policy, config.train.max_steps)
    loss = MAPPOLoss(policy, config.train, config.pg, config.ppo.clip, critic_for(config, env))
    updater = Updater(loss, config.optim)

    for episodes in run.collections(collector, loss=loss, updater=updater):
        prepared = loss.prepare(episodes)
        for _ in range(config.ppo.epochs):
            for batch in minibatches(prepared, config.ppo.minibatches):
                run.log(updater.update(batch))


if __name__ == "__main__":
    run_script(__file__, method="commnet", task="predator-prey/easy", learner="mappo")
