"""A trained team's weights in a policy whose link may differ from the one that it learned on."""

from collections.abc import Collection, Mapping
from contextlib import closing
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import AdamW

from commrl.components import Part
from commrl.core import keys
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.learning.collector import Lasting
from commrl.pipelines.learning.episodes import minibatches
from commrl.pipelines.learning.returns import masked_mean
from commrl.pipelines.policy import Policy
from commrl.pipelines.policy.link import STAGE
from commrl.pipelines.policy.policy import acting_mask
from commrl.pipelines.run import checkpoints, seeding
from commrl.pipelines.run.evaluation import play_apart
from commrl.pipelines.run.folder import RunFolder

CALIBRATION_PASSES, CALIBRATION_EPISODES = 3, 64
FITTING_EPOCHS = 12


def restore(policy: Policy, config: Config, folder: RunFolder) -> list[nn.Module]:
    """Load the folder's weights, fit the link's new modules to the team, and return those."""
    trained = folder.read_config()[0]
    tied = trained.env != config.env and (trained.model.agent_id or not trained.model.shared)
    with checkpoints.fitting("policy", "; agent ids or separate weights fix a team's size" * tied):
        weights, added = fitted_weights(policy, folder.read_checkpoint(["policy"])["policy"])
        policy.load_state_dict(weights)
    if added:
        with closing(seeding.make_env(config, 1)) as env:
            _calibrate(policy, config, env, added)
    return added


def fitted_weights(
    policy: Policy, saved: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[nn.Module]]:
    """`saved` for a policy whose link may differ, and the link's parts that it does not cover."""
    fresh = policy.state_dict()
    parts = {f"{path}.": part for path, part in policy.named_modules() if isinstance(part, Part)}
    weights = {name: x for name, x in saved.items() if f".{STAGE}" not in name or name in fresh}
    missing = [name for name in fresh if f".{STAGE}" in name and name not in saved]
    # The global state's size follows the team's, and the guess at it serves training alone.
    guessing = tuple(path for path, part in parts.items() if keys.STATE_GUESS in part.out_keys)
    resized = [n for n in fresh if n.startswith(guessing) and fresh[n].shape != saved[n].shape]
    added = [part for path, part in parts.items() if any(n.startswith(path) for n in missing)]
    return weights | {name: fresh[name] for name in missing + resized}, list(added)


def _calibrate(
    policy: Policy, config: Config, env: TaskEnv, modules: Collection[nn.Module]
) -> None:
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
