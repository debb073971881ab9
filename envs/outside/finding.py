"""From an outside task's name to its adapter. Only `build` imports anything."""

import functools
import importlib
import inspect
import re
import sys
from pathlib import Path
from typing import Any

import torch

from commrl.core.errors import InputError, unknown_name
from commrl.core.extras import require
from commrl.envs.outside.base import OutsideOptions, OutsideTask, passed_on

_NAME = re.compile(r"vmas/\w+|pettingzoo/\w+(\.\w+)*|\w+(\.\w+)*:\w+")
_TRUSTED = re.compile(r"vmas/\w+|pettingzoo/(mpe2|pettingzoo)(\.[a-z]\w*)+")


def is_outside(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def runs_users_code(name: str) -> bool:
    """Whether making this task imports a module that is not VMAS's, mpe2's or PettingZoo's."""
    return is_outside(name) and not _TRUSTED.fullmatch(name)


def build(name: str, options: OutsideOptions, device: torch.device) -> OutsideTask:
    arguments = passed_on(options)
    if name.startswith("vmas/"):
        require("vmas", extra="vmas")
        from commrl.envs.outside.scenario import STOCK, ScenarioTask

        if (stock := name.removeprefix("vmas/")) not in STOCK:
            raise unknown_name("VMAS scenario", stock, STOCK)
        return ScenarioTask(lambda: (stock, arguments), options, device)

    factory = _factory(name)
    takes = inspect.signature(factory).parameters
    # A scenario's options usually go to its `make_world`, and not to its constructor.
    to_factory = arguments if takes else {}
    make = functools.partial(factory, **to_factory)
    try:
        made = make()
    except TypeError as error:
        raise InputError(f"cannot make {name} with the options {to_factory}: {error}") from None
    if hasattr(made, "make_world"):
        from commrl.envs.outside.scenario import ScenarioTask

        return ScenarioTask(lambda: (make(), {} if takes else arguments), options, device)
    if not hasattr(made, "possible_agents") or hasattr(made, "agent_iter"):
        raise InputError(
            f"{name} gave a {type(made).__name__}, which is neither a PettingZoo parallel "
            "environment nor a VMAS scenario"
        )
    if arguments and not takes:
        raise InputError(f"{name} takes no options, but got {', '.join(arguments)}")
    from commrl.envs.outside.parallel import ParallelTask

    return ParallelTask(make, options, device)


def _factory(name: str) -> Any:
    path, _, attribute = name.removeprefix("pettingzoo/").partition(":")
    if name.startswith("pettingzoo/"):
        require("pettingzoo", extra="pettingzoo")
    if runs_users_code(name) and (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        module = importlib.import_module(path)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {path}: {error}") from None
    if not callable(factory := getattr(module, attribute or "parallel_env", None)):
        raise InputError(f"{path} has no {attribute or 'parallel_env'} to call")
    return factory
