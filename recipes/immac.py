"""IMMAC: novelty decides who speaks and who is heard.

python recipes/immac.py [TASK] [--gate.rate 0.1 ...]
"""

from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build
from commrl.recipes.cli.main import run_script


def parts(config: Config, env: TaskEnv) -> Parts:
    return build.team(
        config,
        env,
        # RNDScorer: importance is the error of predicting a frozen random network.
        scorer=build.scorer(config, env),
        # RateGate or ThresholdGate: send when importance is high.
        gate=build.gate(config, env),
        # ImportanceAttention, or MixedAttention for immac-tarmac: listen to the important.
        receiver=build.receiver(config, env),
    )


if __name__ == "__main__":
    run_script(__file__, method="immac", task="blocker")
