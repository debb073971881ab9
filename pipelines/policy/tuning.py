"""Whether a run compiles its policy's step, and what that step may take as fixed."""

import torch
from torch import Tensor

from commrl.components.products import has_bfloat16
from commrl.core import keys
from commrl.core.compiling import has_compiler
from commrl.core.errors import say_once
from commrl.core.keys import Key
from commrl.core.reading import unrecorded
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config, names
from commrl.pipelines.policy.fusion import Fusion
from commrl.pipelines.policy.graph import run
from commrl.pipelines.policy.policy import Policy

# Agents' steps that a run learns from, at which compiling saves about the time that it takes.
LONG = 5_000_000
MANY = 128  # agents, beyond which tracing takes more memory than training
WIDE = 128  # below this width of memory, bfloat16 is no faster


def fusion_for(policy: Policy, config: Config, env: TaskEnv) -> Fusion | None:
    """It follows from the settings and the machine, never from what is cached."""
    wanted = config.train.compile
    if wanted is None:
        steps = config.schedule_frames * env.n_agents * _passes(config)
        wanted = steps >= LONG and env.n_agents <= MANY
    # Liars switch their gradients on and off as they train.
    if not wanted or env.device.type != "cpu" or config.liars.count:
        return None
    precision = config.train.precision
    if not has_compiler():
        say_once("Running uncompiled, which is slower: there is no C++ compiler")
        return None
    halved = precision == "bfloat16" or (precision == "auto" and config.model.width >= WIDE)
    observation = env.observation_spec[keys.OBSERVATION].zero()
    return Fusion(
        dtype=torch.bfloat16 if halved and has_bfloat16() else torch.float32,
        agents=env.n_agents,
        obs_size=env.obs_size,
        compact=not isinstance(observation, Tensor),
        deaths=env.task.deaths,
        births=env.task.births,
        shared=frozenset() if env.task.births else _shared(policy, env),
    )


@unrecorded()
def _passes(config: Config) -> float:
    """How often a frame is learned from."""
    if config.value_based:
        return config.q.updates * config.q.batch / config.train.envs
    return config.ppo.epochs if config.learner in names.PPO_LEARNERS.values() else 1


def _shared(policy: Policy, env: TaskEnv) -> frozenset[Key]:
    """The carried slots that one step leaves as a single row, expanded over the agents."""
    graph, now = policy.graph, env.observation_spec.zero()[:2]
    values = {slot: now[key] for slot, key in graph.inputs.items()}
    values |= {s: torch.zeros(len(now), env.n_agents, width) for s, width in graph.widths.items()}
    with torch.no_grad(), torch.random.fork_rng([]):
        run(graph.nodes, values)
    return frozenset(slot for slot, key in graph.carried.items() if values[key].stride(1) == 0)
