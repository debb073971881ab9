"""The methods that IMMAC and GIN are measured against."""

from commrl.components import Chain
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build


def silent(config: Config, env: TaskEnv) -> Parts:
    return Parts(
        encoder=Chain(build.senses(config, env), build.memory(config, env)),
        scorer=build.scorer(config, env) if config.novelty.bonus else None,
        head=build.head(config, env),
    )


def talking(config: Config, env: TaskEnv) -> Parts:
    """CommNet, IC3Net and TarMAC, which differ in their `gate.kind` and `receiver.kind`."""
    return build.team(
        config,
        env,
        scorer=build.scorer_if_needed(config, env),
        gate=build.gate(config, env),
        receiver=build.receiver(config, env),
    )
