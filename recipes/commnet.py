"""CommNet: everyone hears the mean of the others.

Sukhbaatar, Szlam and Fergus, "Learning multiagent communication with backpropagation", NIPS 2016.
"""

from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build
from commrl.recipes import ic3net

DEFAULTS = {"gate.kind": "open"}
# The form that IC3Net's paper sets itself against, which learns from the team's return.
PAPER = [*ic3net.PAPER, {"pg.returns": "team"}]


def parts(config: Config, env: TaskEnv) -> Parts:
    return build.team(
        config,
        env,
        scorer=build.scorer_if_needed(config, env),
        gate=build.gate(config, env),  # OpenGate
        receiver=build.receiver(config, env),  # MeanInbox
    )
