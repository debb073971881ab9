"""IMMAC: novelty decides who speaks and who is heard.

python recipes/immac.py [TASK] [--gate.rate 0.1 ...]
"""

from commrl.components import Chain, ImportanceAttention, MeanInbox, Salience
from commrl.core import keys
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build
from commrl.recipes.cli.main import run_script


def parts(config: Config, env: TaskEnv) -> Parts:
    attention, width = config.attention, config.message_width
    scorer = build.scorer(config, env)
    if attention.kind == "mean":
        receiver = MeanInbox(include_own=True)
    elif attention.standardise:
        scorer = Chain(scorer, Salience(attention.temperature))
        receiver = ImportanceAttention(keys.SALIENCE, attention.count_silent)
    else:
        receiver = ImportanceAttention(keys.IMPORTANCE, attention.count_silent)
    return Parts(
        encoder=build.encoder(config, env, inbox=width),
        scorer=scorer,
        speaker=build.speaker(config, env),
        gate=build.gate(config, env),
        receiver=receiver,
        head=build.head(config, env, inbox=width),
    )


if __name__ == "__main__":
    run_script(__file__, method="immac", task="blocker")
