"""Choosing an outside task's adapter, by what its factory gives."""

import torch

from commrl.core.extras import require
from commrl.core.reading import unrecorded
from commrl.envs.outside.base import OutsideTask
from commrl.envs.outside.finding import Source, as_task_error, named_by
from commrl.envs.outside.games import game_for
from commrl.envs.outside.options import AdapterOptions, OutsideOptions
from commrl.envs.outside.serial import SerialTask
from commrl.envs.outside.torchrl_env import TorchRLTask


def build(name: str, given: OutsideOptions, device: torch.device) -> OutsideTask:
    """Make the named environment once, and wrap it in the adapter for its kind."""
    with as_task_error(name, "being made"):
        named = Source(name).named()
        source, options = _split_options(name, given, named)
        made = source.make(num_envs=1)
        scenario = hasattr(type(made), "make_world")
        batched = hasattr(type(made), "full_action_spec") and bool(made.batch_size)
        sample = None if batched or scenario else game_for(source, made)
    if sample:
        return SerialTask(source, options, device, sample)
    if batched:
        made.close(raise_if_closed=False)
        return TorchRLTask(source, options, device)
    require("vmas", extra="vmas")
    from commrl.envs.outside.scenario import ScenarioTask

    return ScenarioTask(*_split_options(name, given, named | named_by(made.make_world)), device)


def _split_options(
    name: str, given: OutsideOptions, named: set[str]
) -> tuple[Source, AdapterOptions]:
    """Split the options between the factory, whose parameters are `named`, and the adapter."""
    options = AdapterOptions(given, named)
    with unrecorded():
        image_side = options.image_side
    return Source(name, options.for_factory(), image_side, options.format_1), options
