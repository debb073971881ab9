"""A yardstick: the `HeuristicPolicy` that comes with a VMAS scenario."""

from commrl.components import Scripted
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts


def parts(config: Config, env: TaskEnv) -> Parts:
    return Parts(head=Scripted(env.task.heuristic(), env.obs_size))
