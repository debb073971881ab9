"""Which recipe serves which name, and how a user's own file takes its place."""

import ast
import pkgutil
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from commrl.core.errors import InputError
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.learning import EpisodeCollector
from commrl.pipelines.policy import Parts
from commrl.pipelines.run import Run
from commrl.recipes import baselines, gin, immac, mappo, qmix, reinforce, vdn

METHODS: dict[str, Callable[[Config, TaskEnv], Parts]] = {
    "immac": immac.parts,
    "gin": gin.parts,
    "curious-gin": gin.parts,
    "tarmac": baselines.talking,
    "immac-tarmac": immac.parts,
    "commnet": baselines.talking,
    "ic3net": baselines.talking,
    "silent": baselines.silent,
}
LEARNERS: dict[str, Callable[[Run], None]] = {
    "qmix": qmix.train,
    "vdn": vdn.train,
    "reinforce": reinforce.train,
    "mappo": mappo.train,
    "ippo": mappo.train,
}
_neighbours: dict[str, Path] = {}  # a module's name, and the recipes' folder that last held one


@dataclass(frozen=True)
class Recipe:
    """How to build a run's policy and how to train it. `file` is the user's, as they gave it."""

    parts: Callable[[Config, TaskEnv], Parts]
    train: Callable[[Run], None]
    file: str | None = None

    def to_check(self, given: Collection[str]) -> set[str]:
        """Without the settings that the file names outside `parts`, which it may read later."""
        if self.file is None:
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


def find_recipe(config: Config, file: str | Path | None = None) -> Recipe:
    """The built-in recipes for a run, with `parts`, `train` or both taken from the user's file."""
    parts, train = METHODS[config.method], LEARNERS[config.learner]
    if file is not None:
        module = _import(Path(file))
        if not (hasattr(module, "parts") or hasattr(module, "train")):
            raise InputError(f"{file} defines neither parts(config, env) nor train(run)")
        parts, train = getattr(module, "parts", parts), getattr(module, "train", train)
    return Recipe(
        parts,
        stand_still if config.liars.frozen_team else train,
        None if file is None else str(file),
    )


def stand_still(run: Run) -> None:
    """A frozen team's learner. The run itself trains the liars."""
    for _ in run.collections(EpisodeCollector(run.env, run.policy)):
        pass


def _import(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"there is no recipe file {path}")
    loader = SourceFileLoader("commrl_user_recipe", str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    _prefer_neighbours(path.resolve().parent)
    loader.exec_module(module)
    return module


def _prefer_neighbours(folder: Path) -> None:
    """As a script does, a recipe imports the modules beside it, and not another recipe's."""
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    names = [module.name for module in pkgutil.iter_modules([str(folder)])]
    others = {name for name in names if _neighbours.get(name, folder) != folder}
    for name in [name for name in sys.modules if name.partition(".")[0] in others]:
        del sys.modules[name]
    _neighbours.update(dict.fromkeys(names, folder))
