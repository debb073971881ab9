"""VDN: QMIX's loop, with the team's value a plain sum.

python recipes/vdn.py [METHOD TASK] [--q.batch 64 ...]
"""

from torchrl.modules import VDNMixer

from commrl.pipelines.run import Run
from commrl.recipes import qmix
from commrl.recipes.cli.main import run_script


def train(run: Run) -> None:
    qmix.train(run, VDNMixer(run.env.n_agents, run.env.device))


if __name__ == "__main__":
    run_script(__file__, method="immac", task="beacon", learner="vdn")
