"""A yardstick: every agent takes any legal action, at random."""

from commrl.components import RandomActor
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts


def parts(config: Config, env: TaskEnv) -> Parts:
    return Parts(head=RandomActor(env.task.continuous, env.task.action_parts))
