"""Acting never makes the host wait for an accelerator.

Tensors on torch's `meta` device have no values, so any read of one raises.
"""

import pytest
import torch
from support import PAIRS, build, quick_options

from commrl.core import keys

TASKS = ["spread", "beacon", "predator-prey/easy", "traffic-junction/easy", "combat/MMM2"]
FIELD = ["sensor", "switch", "hallway/group", "foraging/8x8-2p-2f", "foraging/grid-1s-8x8-2p-2f"]
LINK = {"channel.loss": 0.2, "channel.burst": 2, "channel.budget": 2, "channel.bits": 4}


def without_values(value):
    if isinstance(value, torch.Tensor | torch.device):
        return value.to("meta") if isinstance(value, torch.Tensor) else torch.device("meta")
    if isinstance(value, dict):
        return {key: without_values(item) for key, item in value.items()}
    if isinstance(value, tuple) and value and isinstance(value[0], torch.Tensor):
        return type(value)(*map(without_values, value))
    return value


@pytest.mark.parametrize(
    ("method", "learner", "task", "settings"),
    [("immac", "qmix", task, {}) for task in [*TASKS, "blocker"]]
    + [("commnet", "qmix", task, {}) for task in FIELD]
    + [("tarmac", "mappo", "combat/zerg_5_vs_5", {"env.epo": 0.5})]
    + [(*pair, "beacon", LINK) for pair in PAIRS if pair[1] in ("vdn", "mappo")],
)
def test_a_step_reads_no_value(method, learner, task, settings):
    _, env, policy = build(method, task, {"learner": learner, "env": quick_options(task)}, settings)
    now, state = env.restart().to("meta"), {}
    vars(env.task).update(without_values(vars(env.task)))
    env.world, env.__dict__["_device"] = without_values(env.world), torch.device("meta")
    policy.to("meta")
    for _ in range(2):
        chosen, state = policy.act(now, state)
        now = env.advance(chosen[keys.ACTION], ~now[keys.DONE].squeeze(-1))
    assert now[keys.REWARD].is_meta and now[keys.REWARD].shape == (6, env.n_agents, 1)
