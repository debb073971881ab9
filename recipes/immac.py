"""IMMAC: novelty decides who speaks and who is heard.

Sun, Wu, Wang, Hu, Yang and Cong, "Intrinsic motivated multi-agent communication", AAMAS 2021.

At each step, agent i
1. updates its memory h_i, which is also its message;
2. takes as its importance v_i how far what it sees is from what its listeners expect
   (`NewsScorer`), or in the paper the error of predicting a frozen random network (`RNDScorer`);
3. sends h_i and v_i if v_i ≥ δ (`RateGate`, or the paper's `ThresholdGate`);
4. hears c = Σ softmax(v)_j h_j over those who sent (`ImportanceAttention`);
5. acts on h_i and c.

`build` makes those parts, or any others that `gate.kind` and `receiver.kind` ask for.

python recipes/immac.py [TASK] [--gate.rate 0.1 ...]
"""

from typing import Any

from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build
from commrl.recipes.cli.main import run_script

DEFAULTS: list[dict[str, Any]] = [
    {"gate.kind": "importance", "receiver.kind": "importance", "novelty.kind": "news"},
    # On most tasks, every agent that speaks must be heard about equally.
    {"receiver.temperature": 4},
    {"when": {"task": "beacon sensor switch hallway"}, "receiver.temperature": 1},
    # A gate usually reaches Blocker's optimum too, but not on every seed.
    {"when": {"task": "blocker"}, "gate.rate": 1, "message.remember": True},
    # Spread needs no messages, and its curiosity bonus has RND at hand.
    {"when": {"task": "spread"}, "gate.rate": 1, "novelty.kind": "rnd"},
]
PAPER = {
    "learner": "qmix",
    "model": {"memory": "gru", "embedding": 64},
    "message.remember": False,
    "gate.threshold": 0,
    "receiver": {"standardise": False, "count_silent": True},
    "novelty": {"kind": "rnd", "lr": 5e-4, "weight_decay": 0},
}


def parts(config: Config, env: TaskEnv) -> Parts:
    return build.team(
        config,
        env,
        scorer=build.scorer(config, env),
        gate=build.gate(config, env),
        receiver=build.receiver(config, env),
    )


if __name__ == "__main__":
    run_script(__file__, method="immac", task="blocker")
