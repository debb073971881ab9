"""IQL: QMIX's loop with no mixer. Each agent learns the value of its own reward.

python recipes/iql.py [METHOD TASK] [--q.batch 64 ...]
"""

from commrl.pipelines.learning import IndependentQLoss
from commrl.pipelines.run import Run
from commrl.recipes import qmix
from commrl.recipes.cli.main import run_script


def train(run: Run) -> None:
    qmix.replay(run, IndependentQLoss(run.policy, run.config.train, run.config.q))


if __name__ == "__main__":
    run_script(__file__, method="dial", task="switch", learner="iql")
