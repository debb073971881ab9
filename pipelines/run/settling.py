"""Choosing a team's mode and fitting its defences, on episodes that are not scored."""

import math

import torch

from commrl.components.trust import Verdict
from commrl.core.settings import override
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.learning.playing import Lasting
from commrl.pipelines.policy import Policy
from commrl.pipelines.run import seeding
from commrl.pipelines.run.evaluation import BATCH, evaluate, warm_up_defences
from commrl.pipelines.run.metrics import judged_return

FEWEST_EPISODES, FEWEST_LONG_EPISODES = 32, 4
ENOUGH_STEPS = 8192  # beyond these, episodes count as long


def with_mode(config: Config, greedy: bool) -> Config:
    return override(config, {"eval.greedy": greedy})


def prefers_greedy(policy: Policy, config: Config, env: TaskEnv, episodes: int) -> bool:
    """Whether the likeliest action does as well as sampling. It can trap a team in a loop."""
    fewest = min(FEWEST_EPISODES, ENOUGH_STEPS // env.task.steps_kept())
    count = min(max(episodes, fewest, FEWEST_LONG_EPISODES), BATCH)
    greedy, sampled = (
        judged_return(
            evaluate(
                policy, with_mode(config, mode), count, config.seed, Lasting(), env, seeding.MODE
            )
        )
        for mode in (True, False)
    )
    return greedy >= sampled or math.isclose(greedy, sampled, rel_tol=1e-5, abs_tol=1e-7)


def verdicts(policy: Policy) -> list[Verdict]:
    return [module for module in policy.modules() if isinstance(module, Verdict)]


def healthy_records(policy: Policy, config: Config, env: TaskEnv) -> Lasting:
    """What a defence records of a team with no fault, while it trusts everyone."""
    for verdict in verdicts(policy):
        verdict.lenient = True
    try:
        return warm_up_defences(policy, config, env, config.seed, seeding.HEALTHY)
    finally:
        for verdict in verdicts(policy):
            verdict.lenient = False


@torch.no_grad()
def fit_defences(policy: Policy, healthy: Lasting) -> None:
    for verdict in verdicts(policy):
        if verdict.record in healthy.state:
            verdict.fit(healthy.state[verdict.record])
