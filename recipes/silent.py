"""The same recurrent agent with no channel: the control for every other method."""

from commrl.components import Chain
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build

# With no messages, only an id lets agents take different roles.
DEFAULTS = {"when": {"task": "blocker"}, "model.agent_id": True}


def parts(config: Config, env: TaskEnv) -> Parts:
    return Parts(
        encoder=Chain(build.encoder(config, env), build.memory(config, env)),
        scorer=build.scorer(config, env) if config.novelty.bonus else None,
        head=build.head(config, env),
    )
