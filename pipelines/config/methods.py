"""A method is a file, a module or a function. Ours are found and read just as a user's are."""

import importlib
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, make_dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from commrl.core.errors import InputError, unknown_name
from commrl.core.settings import OpenSettings, Settings

SHIPPED = "commrl.recipes"  # the package that lists the built-in methods
MAX_NAME = 100
_neighbours: dict[str, Path] = {}  # a module's name, and the recipes' folder that last held one

Rules = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Method:
    """What its source defines as `parts`, `NAME`, `Own`, `DEFAULTS` and `PAPER`."""

    name: str
    summary: str
    parts: Callable[..., Any]
    own: type[Settings]
    defaults: Rules
    paper: Rules
    source: Any


def shipped() -> list[str]:
    package = importlib.import_module(SHIPPED)
    return [*package.METHODS, *package.YARDSTICKS]


def is_file(method: Any) -> bool:
    return isinstance(method, Path) or (isinstance(method, str) and method.endswith(".py"))


def find_method(method: Any) -> Method:
    """From a shipped method's name, a `.py` file, a module, or a function `parts(config, env)`."""
    if isinstance(method, Method):
        return method
    if is_file(method):
        return _read(import_file(Path(method)), Path(method).stem)
    if isinstance(method, str):
        if method not in shipped():
            raise unknown_name("method", method, shipped())
        return _read(importlib.import_module(f"{SHIPPED}.{method.replace('-', '_')}"), method)
    return _read(method, getattr(method, "__name__", type(method).__name__).rpartition(".")[2])


def _read(source: Any, name: str) -> Method:
    parts = getattr(source, "parts", source)
    if not callable(parts):
        raise InputError(f"the method {name} does not define parts(config, env)")
    if not re.fullmatch(rf"\w[\w.+-]{{0,{MAX_NAME}}}", str(given := getattr(source, "NAME", "x"))):
        raise InputError(f"a method's NAME must be letters, digits and hyphens, got {given!r}")
    name = str(getattr(source, "NAME", re.sub(r"[^\w.+-]+", "-", name).strip("-.")))
    summary = (source.__doc__ or "").strip().partition("\n")[0]
    rules = (_rules(source, table, name) for table in ("DEFAULTS", "PAPER"))
    return Method(name, summary, parts, own_settings(source), next(rules), next(rules), source)


def own_settings(source: Any) -> type[Settings]:
    """Its `Own`, which also takes any other name, since a study gives all its methods the same."""
    own: Any = getattr(source, "Own", None)
    declared = isinstance(own, type) and issubclass(own, Settings)
    return _opened(own) if declared else OpenSettings


@cache
def _opened(own: type[Settings]) -> type[Settings]:
    if any(isinstance(value, Field) for value in vars(own).values()):
        raise InputError("Own must be declared with @dataclass(frozen=True, kw_only=True)")
    bases = (own,) if issubclass(own, OpenSettings) else (own, OpenSettings)
    return make_dataclass(own.__name__, [], bases=bases, frozen=True, kw_only=True)


def _rules(source: Any, table: str, name: str) -> Rules:
    given = getattr(source, table, [])
    rules = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(rule, Mapping) for rule in rules):
        raise InputError(f"{table} of {name} must be a dictionary of settings, or a list of them")
    return rules


def import_file(path: Path) -> ModuleType:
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
