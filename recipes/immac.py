"""IMMAC: novelty decides who speaks and who is heard.

python recipes/immac.py [TASK] [--gate.rate 0.1 ...]
"""

from typing import Any

from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build
from commrl.recipes.cli.main import run_script

_DENSE = "blocker spread predator-prey/* traffic-junction/* combat/* smac/* smacv2/*"

DEFAULTS: list[dict[str, Any]] = [
    {"gate.kind": "importance", "receiver.kind": "importance"},
    # On these, every agent must be heard from the first step, and about equally.
    {"when": {"task": _DENSE}, "receiver.temperature": 4},
    {"when": {"task": "blocker spread"}, "gate.rate": 1},
]
PAPER = {
    "learner": "qmix",
    "model": {"memory": "gru", "embedding": 64},
    "message.remember": False,
    "gate.threshold": 0,
    "receiver": {"standardise": False, "count_silent": True},
    "novelty": {"lr": 5e-4, "weight_decay": 0},
}


def parts(config: Config, env: TaskEnv) -> Parts:
    return build.team(
        config,
        env,
        # RNDScorer: importance is the error of predicting a frozen random network.
        scorer=build.scorer(config, env),
        # RateGate or ThresholdGate: send when importance is high.
        gate=build.gate(config, env),
        # ImportanceAttention: listen to the important.
        receiver=build.receiver(config, env),
    )


if __name__ == "__main__":
    run_script(__file__, method="immac", task="blocker")
