"""A run's code: the method's parts and the learner's loop, or a user's in their place."""

import ast
import importlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from commrl.core.errors import InputError
from commrl.core.settings import OpenSettings, Settings, as_record, override
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config, methods
from commrl.pipelines.learning import EpisodeCollector
from commrl.pipelines.policy import Parts
from commrl.pipelines.run import Run

_SHARED_LOOPS = {"ippo": "mappo"}


@dataclass(frozen=True)
class Recipe:
    """How to build a run's policy and how to train it.

    `file` is the user's, as they gave it; for a function, it is the name followed by `()`.
    """

    parts: Callable[[Config, TaskEnv], Parts]
    train: Callable[[Run], None]
    own: type[Settings] = OpenSettings
    file: str | None = None

    def typed(self, config: Config) -> Config:
        """Stored settings, with `own` as this code declares it."""
        given = {f"own.{name}": value for name, value in as_record(config.own).items()}
        return override(replace(config, own=self.own()), given)

    def to_check(self, given: Collection[str]) -> set[str]:
        """`given`, less the settings that the file names outside `parts` and may read later."""
        if self.file is None or not Path(self.file).is_file():
            return set(given)
        body = ast.parse(Path(self.file).read_bytes()).body
        later = [
            node for top in body if getattr(top, "name", "") != "parts" for node in ast.walk(top)
        ]
        return set(given) - set(map(_setting_named, later))


def _setting_named(node: ast.AST) -> str:
    """`own.rate`, for `config.own.rate` or `getattr(config.own, "rate", 1)`."""
    match node:
        case ast.Attribute(ast.Attribute(_, section) | ast.Name(section), name):
            return f"{section}.{name}"
        case ast.Call(ast.Name("getattr"), [ast.Attribute(_, section), ast.Constant(text), *_]):
            return f"{section}.{text!s}"
    return ""


def find_recipe(config: Config, given: Any = None) -> Recipe:
    """The shipped code for a run, but for the `parts` and `train` that the user has `given`.

    That is a file, a module, or the function `parts`.
    """
    source, file = given, None
    if isinstance(given, str | Path):
        source, file = methods.import_file(Path(given)), str(given)
    elif given is not None:
        file = getattr(given, "__file__", None) or f"{methods.find_method(given).name}()"
    parts = getattr(source, "parts", source if callable(source) else None)
    if given is not None and not (parts or hasattr(source, "train")):
        raise InputError(f"{file} defines neither parts(config, env) nor train(run)")
    own = methods.own_settings(source)
    if parts is None or (own is OpenSettings and config.method in methods.shipped()):
        base = methods.find_method(config.method)
        parts, own = parts or base.parts, base.own if own is OpenSettings else own
    # Imported by name, since each of these files also runs the command line as a script.
    loop = _SHARED_LOOPS.get(config.learner, config.learner)
    train = getattr(source, "train", None) or importlib.import_module(f"{__package__}.{loop}").train

    def learner(run: Run) -> None:
        (stand_still if config.liars.frozen_team or run.scripted else train)(run)

    return Recipe(parts, learner, own, file)


def stand_still(run: Run) -> None:
    """The learner of a frozen or scripted team: it only collects. The run trains any liars."""
    for _ in run.collections(EpisodeCollector(run.env, run.policy)):
        pass
