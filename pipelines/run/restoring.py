"""A trained team's weights in a policy whose link may differ from the one that it learned on."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import AdamW

from commrl.components import Part, masked_mean
from commrl.components.liars import LearnedLiar
from commrl.components.trust import Verdict
from commrl.core import keys
from commrl.core.errors import InputError, say_once
from commrl.core.reading import Reads
from commrl.core.settings import Settings, as_record
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.config.link_sections import Faults, Liars
from commrl.pipelines.learning.episodes import minibatches
from commrl.pipelines.learning.playing import Lasting
from commrl.pipelines.policy import Parts, Policy
from commrl.pipelines.policy.link import STAGE, connect
from commrl.pipelines.policy.policy import acting_mask
from commrl.pipelines.run import checkpoints, seeding, settling
from commrl.pipelines.run.evaluation import evaluate, play_apart
from commrl.pipelines.run.folder import RunFolder
from commrl.pipelines.run.gating import fit_gates
from commrl.pipelines.run.starting import for_team_size

CALIBRATION_PASSES, CALIBRATION_EPISODES = 3, 64
FITTING_EPOCHS = 12


Builder = Callable[[Config, TaskEnv], Parts]


def assemble(config: Config, parts: Builder, packets: bool = False) -> tuple[Policy, TaskEnv]:
    """An untrained policy, and one copy of its task."""
    with seeding.borrowed_generators():
        seeding.seed_globally(config.seed)  # for the weights of parts that the link adds
        env = seeding.make_env(config, 1)
        return connect(parts(config, env), config, env, packets=packets), env


def unread_in_evaluation(reads: Reads, policy: Policy, config: Config, env: TaskEnv) -> set[str]:
    """What `reads` still lacks once an episode has been played, if that should be needed."""
    if reads.unread:
        with reads:
            evaluate(policy, config, min(1, config.eval.episodes), config.seed, env=env)
    return reads.unread


def restore(
    policy: Policy,
    config: Config,
    env: TaskEnv,
    folder: RunFolder,
    parts: Builder,
    to_train: bool = False,
    resizes: bool = False,
) -> Config:
    """Load the folder's team, and suit it to whatever `config` changes.

    The config comes back with the mode of evaluation that the run chose, unless it names one.
    A learned liar that the folder lacks is refused, unless the caller is `to_train` it.
    So is a change of size for a team with separate weights, unless the caller `resizes`.
    """
    trained, state = folder.read_config()[0], folder.read_checkpoint(["policy", "history"])
    tied = trained.env != config.env and not (trained.model.shared or resizes)
    with checkpoints.fitting("policy", "; separate weights fix a team's size" if tied else ""):
        settled, greedy = state["history"].get("settled", {}), folder.read_mode()
        saved, rows = state["policy"] | (settled or {}), state["history"]["rows"]
        if resizes and rows and "agents" in rows[-1]:
            saved = for_team_size(saved, policy.state_dict(), rows[-1]["agents"], env.n_agents)
        for name, ids in saved.items() if trained.model.agent_id else ():
            if name.endswith(".identity") and len(ids) != env.n_agents:
                say_once(f"This team learned {len(ids)} ids, and agent i takes id i mod {len(ids)}")
                saved[name] = ids[torch.arange(env.n_agents) % len(ids)]
        weights, added = fitted_weights(policy, saved)
        policy.load_state_dict(weights)
    policy.eval()
    if not to_train and any(isinstance(module, LearnedLiar) for module in added):
        raise InputError(
            f"{folder.path} holds no such learned liar. Train one with `commrl attack`, or choose "
            "another --liars.kind."
        )
    if config.eval.greedy is None:
        config = settling.with_mode(config, greedy)
    if added:
        calibrate(policy, config, env, added)
    moved = config.task != trained.task or (config.env, config.channel, config.greedy) != (
        trained.env,
        trained.channel,
        greedy,
    )
    moved = moved or as_record(config.own) != as_record(trained.own)
    if moved or settled is None:
        fit_gates(policy, config, env)
    if moved or settled is None or config.defence != trained.defence:
        fit_defences_to_health(
            policy, config, env, parts, trained.env if config.task == trained.task else config.env
        )
    return config


def fit_defences_to_health(
    policy: Policy, config: Config, env: TaskEnv, parts: Builder, sound: Settings
) -> None:
    """Show the defences their team in health: over this link, with no liar, on the `sound` task."""
    if not settling.verdicts(policy):
        return
    with ExitStack() as stack:
        twin, healthy = policy, replace(config, liars=Liars(), faults=Faults(), env=sound)
        if sound != config.env:
            with closing(seeding.make_env(healthy, 1)) as trained_on:
                if trained_on.n_agents != env.n_agents:
                    healthy = replace(healthy, env=config.env)
        if healthy != config:
            twin, env = assemble(healthy, parts)
            stack.callback(env.close)
            twin.load_state_dict(fitted_weights(twin, policy.state_dict())[0])
        settling.fit_defences(policy, settling.healthy_records(twin, healthy, env))


def fitted_weights(
    policy: Policy, saved: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[nn.Module]]:
    """`saved` for a policy whose link may differ, and the link's parts that it does not cover."""
    fresh = policy.state_dict()
    parts = {f"{path}.": part for path, part in policy.named_modules() if isinstance(part, Part)}
    weights = {name: x for name, x in saved.items() if f".{STAGE}" not in name or name in fresh}
    missing = [name for name in fresh if f".{STAGE}" in name and name not in saved]
    # The global state's size follows the team's, and the guess at it serves training alone.
    # What a defence takes as usual follows it too, and is learned again.
    sized = tuple(
        path
        for path, part in parts.items()
        if keys.STATE_GUESS in part.out_keys or isinstance(part, Verdict)
    )
    resized = [n for n in weights if n.startswith(sized) and fresh[n].shape != saved[n].shape]
    added = [part for path, part in parts.items() if any(n.startswith(path) for n in missing)]
    return weights | {name: fresh[name] for name in missing + resized}, list(added)


def calibrate(policy: Policy, config: Config, env: TaskEnv, modules: Collection[nn.Module]) -> None:
    """Set the ranges of modules that were added to a trained policy, and nothing else."""
    # What they are fitted to depends in turn on what they do, so it takes a few passes.
    for index in range(CALIBRATION_PASSES):
        stream = (config.seed, seeding.CALIBRATION, index)
        episodes = play_apart(policy, config, env, CALIBRATION_EPISODES, stream, Lasting())
        with seeding.borrowed_generators():
            seeding.seed_globally(seeding.derive(*stream))
            for module in modules:
                if hasattr(module, "optimizer_options"):
                    _fit(policy, module, episodes)
            policy.adapt(episodes, only=modules)


def _fit(policy: Policy, module: Any, episodes: TensorDictBase) -> None:
    """Train a module that has an objective of its own, such as a budget's scorer."""
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    optimizer = AdamW(weights, **module.optimizer_options)
    for _ in range(FITTING_EPOCHS):
        for batch in minibatches(episodes, 8):
            loss = policy.unroll(batch, [keys.AUX_LOSS])[keys.AUX_LOSS]
            masked_mean(loss, acting_mask(batch)).backward(inputs=weights)
            optimizer.step()
            optimizer.zero_grad()
