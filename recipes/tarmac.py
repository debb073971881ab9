"""TarMAC: receivers weigh messages by matching a query to their keys.

Das et al., "TarMAC: Targeted multi-agent communication", ICML 2019.
"""

from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build

DEFAULTS = {"gate.kind": "open", "receiver.kind": "tarmac", "message.width": 32}
PAPER = {
    "learner": "reinforce",
    "model": {"memory": "gru", "embedding": 128},
    "message.to_head": False,  # the inbox feeds only the next recurrent step
}


def parts(config: Config, env: TaskEnv) -> Parts:
    return build.team(
        config,
        env,
        scorer=build.scorer_if_needed(config, env),
        gate=build.gate(config, env),  # OpenGate
        receiver=build.receiver(config, env),  # TarMACAttention
    )
