"""Whether a run compiles its policy's step, and what that step may take as fixed."""

import torch
from torch import Tensor

from commrl.core import keys
from commrl.core.compiling import has_compiler
from commrl.core.devices import on_host
from commrl.core.errors import say_once
from commrl.core.keys import Key
from commrl.core.products import has_bfloat16, widest
from commrl.core.reading import unrecorded
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config, names
from commrl.pipelines.policy.policy import Policy
from commrl.pipelines.policy.probing import ProbingPolicy
from commrl.pipelines.speed.fusion import Facts, Fusion

# Agents' steps that a run learns from, at which compiling saves about the time that it takes.
LONG = 5_000_000
MANY = 128  # agents, beyond which tracing takes more memory than training
WIDE = 128  # below this width of memory, bfloat16 is no faster


def fusion_for(policy: Policy, config: Config, env: TaskEnv) -> Fusion | None:
    """The run's compiled steps, or None. Settings and machine decide, never the cache."""
    wanted, cpu = config.train.compile, env.device.type == "cpu"
    if wanted is None:
        steps = config.schedule_frames * env.n_agents * _passes(config, env)
        wanted = cpu and steps >= LONG and env.n_agents <= MANY
    # A gradient liar differentiates each step before it is taken.
    if not wanted or not widest(policy) or isinstance(policy, ProbingPolicy):
        return None
    precision = config.train.precision
    if not has_compiler():
        say_once("Running uncompiled, which is slower: there is no C++ compiler")
        return None
    wants_bfloat16 = precision == "bfloat16" or (precision == "auto" and config.model.width >= WIDE)
    observation = env.observation_spec[keys.OBSERVATION].zero()
    facts = Facts(
        dtype=torch.bfloat16 if cpu and wants_bfloat16 and has_bfloat16() else torch.float32,
        agents=env.n_agents,
        obs_size=env.obs_size,
        compact=not isinstance(observation, Tensor),
        deaths=env.task.deaths and on_host(env.device),
        births=env.task.births or env.window is not None,
        shared=frozenset() if env.task.births else _shared(policy, env),
    )
    return Fusion(facts)


def captures(config: Config, env: TaskEnv) -> bool:
    """Whether training runs as CUDA graphs."""
    return (
        not on_host(env.device)
        and env.device.type in ("cuda", "cpu")
        and config.train.compile is not False
    )


@unrecorded()
def _passes(config: Config, env: TaskEnv) -> float:
    """How often a frame is learned from."""
    if config.value_based:
        return config.q.updates * config.q.batch / env.batch_size[0]
    return config.ppo.epochs if config.learner in names.PPO_LEARNERS.values() else 1


def _shared(policy: Policy, env: TaskEnv) -> frozenset[Key]:
    """The carried slots that one step leaves as a single row, expanded over the agents."""
    values = policy.example(env.outputs())
    return frozenset(s for s, key in policy.graph.carried.items() if values[key].stride(1) == 0)
