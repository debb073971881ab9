"""Choosing an outside task's adapter, by what its factory gives."""

import torch

from commrl.core.extras import require
from commrl.envs.outside.base import OutsideOptions, OutsideTask
from commrl.envs.outside.finding import blaming
from commrl.envs.outside.serial import SerialTask
from commrl.envs.outside.torchrl_env import TorchRLTask


def build(name: str, options: OutsideOptions, device: torch.device) -> OutsideTask:
    source = options.source(name)
    with blaming(name, "being made"):
        made = None if name.startswith("vmas/") else source.make(num_envs=1)
        batched = bool(getattr(made, "batch_size", ())) and hasattr(made, "full_action_spec")
        scenario = name.startswith("vmas/") or hasattr(made, "make_world")
        sample = None if batched or scenario else source.game(made)
    if sample:
        return SerialTask(source, options, device, sample)
    if made is not None and batched:
        made.close(raise_if_closed=False)
        return TorchRLTask(source, options, device)
    require("vmas", extra="vmas")
    from commrl.envs.outside.scenario import ScenarioTask

    return ScenarioTask(source, options, device)
