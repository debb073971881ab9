"""GIN: agents report to a validator, which pays a zero-sum reward for honest reports.

"Generative integration networks", submitted to ICLR 2020. In each round, agent i
1. makes a report m_i in (0, 1)^D from its memory and the last consensus (`ReportGenerator`);
2. sends it, or stays silent, by a learned gate;
3. hears the mean of all reports (`Consensus`);
4. is paid for how its reports go with its peers' (`PeerPayment`), or in the paper for confident
   agreement with the consensus (`Synchrony`).

python recipes/gin.py [TASK] [--gin.eta 0.3 ...]
"""

from typing import Any

from commrl.components import (
    Chain,
    Consensus,
    GaussianConsensus,
    PeerPayment,
    ReportGenerator,
    Synchrony,
)
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Parts, build
from commrl.recipes.cli.main import run_script

DEFAULTS: list[dict[str, Any]] = [
    {"message": {"source": "memory", "width": 12, "rounds": 2}, "gate.kind": "learned"},
    {"gin.gain": 3, "pg.returns": "own"},
    {"when": {"task": "spread blocker beacon"}, "learner": "reinforce"},
    {"when": {"task": "combat/* smac/* smacv2/*"}, "learner": "mappo"},
    # A car's report must tell its route and place, and many cars' reports add up.
    {
        "when": {"task": "traffic-junction/*", "learner": "mappo ippo"},
        "message": {"source": "observation", "width": 32, "rounds": 1},
        "gin.gain": 1,
    },
]
PAPER = {
    "model.shared": False,
    "message": {"width": 16, "rounds": 2},
    "gin": {"rule": "log", "centred": False, "update_each_round": True},
}


def parts(config: Config, env: TaskEnv) -> Parts:
    gin, width, rounds = config.gin, config.message_width, config.message.rounds
    encoder, memory = build.encoder(config, env), build.memory(config, env, inbox=width)
    agents, gaussian = build.weight_sets(config, env), gin.reports == "gaussian"
    if gaussian and width % 2:
        raise InputError("gin.reports gaussian needs an even message.width")
    source, source_width = build.source(config)
    speaker = ReportGenerator(
        source_width, width, agents, centred=gin.centred, spread=gin.spread
    ).remap({keys.HIDDEN: source})
    head = build.head(config, env, inbox=width)
    if config.message.source != "memory":
        head = Chain(memory, head)
    elif gin.update_each_round:
        speaker = Chain(memory, speaker)
    else:
        encoder = Chain(encoder, memory)
    eta = gin.eta / rounds
    return Parts(
        encoder=encoder,
        scorer=build.scorer_if_needed(config, env),
        speaker=speaker,
        gate=build.gate(config, env),
        receiver=(GaussianConsensus if gaussian else Consensus)(gin.gain, gin.centred),
        listener=PeerPayment(eta) if gin.rule == "peer" else Synchrony(eta, gin.rule, gaussian),
        rounds=rounds,
        head=head,
    )


if __name__ == "__main__":
    run_script(__file__, method="gin", task="predator-prey/easy-competitive")
