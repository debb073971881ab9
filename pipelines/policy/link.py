"""The channel, liars and defences that a run's settings ask for, around any method's parts."""

from collections.abc import Callable
from dataclasses import replace

from tensordict.nn import TensorDictModuleBase as Module

from commrl.components import (
    Chain,
    liars,
)
from commrl.components.gates import Allowance, OpenGate
from commrl.core import keys
from commrl.core.errors import InputError, say_once
from commrl.core.reading import mark_unread, unrecorded
from commrl.envs import TaskEnv
from commrl.envs.tasks.base import Medium
from commrl.pipelines.config import Config, link_sections, names
from commrl.pipelines.policy.graph import is_ours, leaves
from commrl.pipelines.policy.parts import Parts
from commrl.pipelines.policy.policy import Policy
from commrl.pipelines.policy.probing import ProbingPolicy
from commrl.pipelines.policy.stages import LinkBuilder, value_bits
from commrl.pipelines.policy.teams import by_team
from commrl.pipelines.policy.trial import try_step

RARE = 0.01
# Marks the stages' weights in a checkpoint. A stage's name also holds what its weights depend on.
STAGE = "stage_"
_PERFECT = {"pack", "own_gate", "gate", "meter", "as_sent", "reach", "deliver", "unpack"}


def connect(parts: Parts, config: Config, env: TaskEnv, *, packets: bool = False) -> Policy:
    """The policy of `parts` over the run's link.

    A perfect link adds nothing to `parts.policy()`, unless it is asked to carry `packets`.
    """
    if not isinstance(parts, Parts):
        raise InputError(f"parts(config, env) must return a Parts, not {type(parts).__name__}")
    policy = _connected(parts, config, env, packets).to(env.device)
    policy.parts = parts
    _require_own_returns(policy, config)
    if not all(is_ours(node.module) for node in policy.graph.nodes):
        try_step(policy.graph, env, list(leaves([parts.channel])) if parts.channel else ())
    with unrecorded():
        kept = parts.rounds == config.message.rounds
    if not kept:
        mark_unread("message.rounds")
    return policy


@unrecorded()
def _require_own_returns(policy: Policy, config: Config) -> None:
    mixes = config.learner in names.MIXING_LEARNERS
    shares = mixes or (config.pg.returns == "team" and not config.value_based)
    if shares and policy.writes(keys.SYNCHRONY):
        source = f"the {config.learner} learner" if mixes else "pg.returns team"
        raise InputError(
            f"{config.method} cannot learn under {source}: synchrony sums to zero, so it cancels "
            "in a team reward. Use --learner iql, or a policy gradient with --pg.returns own."
        )


def _connected(parts: Parts, config: Config, env: TaskEnv, packets: bool) -> Policy:
    count = config.liars.count
    if count >= env.n_agents:
        raise InputError(f"liars.count must be below the {env.n_agents} agents, got {count}")
    if count and (config.liars.first or 0) + count > env.n_agents:
        raise InputError(
            f"with {count} of {env.n_agents} lying, liars.first is at most {env.n_agents - count}"
        )
    if count and config.liars.kind == "gradient" and not has_one_choice(env):
        raise InputError(f"a gradient liar needs one discrete action, which {config.task} lacks")
    teams = max(env.teams) + 1
    if count and teams > 1:
        raise InputError(f"liars need a task with one team, and {config.task} has {teams}")

    def for_teams(*modules: Module) -> Policy:
        return Policy(*by_team(modules, teams, config.channel.teams == "own"), teams=teams)

    kind: Callable[..., Policy] = for_teams if teams > 1 else Policy
    roster = [liars.Roster(config.liars.slots)] if count else []
    if parts.receiver is None:
        return parts.policy(*roster, kind=kind)
    if parts.channel is not None:
        if env.task.medium:
            raise InputError(
                f"{config.task} has a channel of its own, so a recipe may not bring one"
            )
        with unrecorded():
            faulty = config.channel != link_sections.Channel() or config.defence.active
            if faulty or count or packets or teams > 1 or value_bits(parts, config):
                raise InputError(
                    "this recipe has its own channel, so no link settings, teams or export"
                )
        return parts.policy()
    allowance = Allowance(0, env.n_agents)
    with unrecorded():  # `gate.bits` counts as read only if a gate uses the allowance
        bits = config.gate.bits
    if bits is not None:
        parts = replace(parts, gate=Chain(allowance, parts.gate))
    builder = LinkBuilder(parts, config, env)
    if medium := env.task.medium:
        _require_fit(parts, builder, medium, config.task)
    allowance.messages = (bits or 0) / (builder.packet_bits * parts.rounds * builder.copies)
    if 0 < allowance.messages < RARE * env.n_agents:
        say_once(
            f"A packet has {builder.packet_bits:,} bits, so gate.bits allows under {RARE:.0%} of "
            "the chances to send; channel.codebook makes packets small"
        )
    stages = dict(builder.stages())
    needed = packets or bits is not None or teams > 1 or builder.addressed
    if needed or not stages.keys() <= _PERFECT:
        parts = replace(parts, channel=Chain({STAGE + name: s for name, s in stages.items()}))
    return parts.policy(*roster, kind=ProbingPolicy if builder.probes else kind)


def _require_fit(parts: Parts, builder: LinkBuilder, medium: Medium, task: str) -> None:
    """A wider channel would make an easier task under the same name."""
    if builder.addressed:
        raise InputError(f"{task} has one channel for all, so messages cannot be addressed")
    if (bits := builder.packet_bits * parts.rounds) > medium.bits:
        raise InputError(
            f"{task} carries {medium.bits} bit a step, and this team sends {bits:,}; use one "
            f"round and channel.codebook {medium.bits}"
        )
    if not isinstance(parts.gate, OpenGate):
        raise InputError(f"on {task}, silence would be one more symbol; use gate.kind open")


def has_one_choice(env: TaskEnv) -> bool:
    return not (env.task.continuous or env.task.action_parts)
