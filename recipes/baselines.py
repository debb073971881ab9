"""The methods that IMMAC and GIN are measured against."""

from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build


def silent(config: Config, env: TaskEnv) -> Parts:
    return Parts(encoder=build.encoder(config, env), head=build.head(config, env))
