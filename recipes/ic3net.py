"""IC3Net: CommNet with a learned gate, and each agent's own return.

Singh, Jain and Sukhbaatar, "Learning when to communicate at scale in multiagent cooperative and
competitive tasks", ICLR 2019.
"""

from typing import Any

from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build

DEFAULTS = [
    {"gate.kind": "learned"},
    {"when": {"task": "predator-prey/*"}, "pg.returns": "own"},
]
# As in its code, which takes about 8,000 frames for each update.
PAPER: list[dict[str, Any]] = [
    {"learner": "reinforce", "receiver.kind": "ic3net"},
    {"message": {"source": "last-memory", "to_head": False}},
    {"when": {"learner": "reinforce", "task": "*/easy*"}, "train.envs": 400},
    {"when": {"learner": "reinforce", "task": "*/medium*"}, "train.envs": 200},
    {"when": {"learner": "reinforce", "task": "*/hard*"}, "train.envs": 100},
    {"when": {"task": "predator-prey/*"}, "frames": 80_000_000},
    {"when": {"task": "traffic-junction/*"}, "frames": 160_000_000, "gate.kind": "open"},
]


def parts(config: Config, env: TaskEnv) -> Parts:
    return build.team(
        config,
        env,
        scorer=build.scorer_if_needed(config, env),
        gate=build.gate(config, env),  # LearnedGate
        receiver=build.receiver(config, env),  # MeanInbox, or the preset's IC3NetInbox
    )
