"""From an outside task's name to the environment. Only `Source` imports anything."""

import dis
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from traceback import extract_tb
from typing import Any

from commrl.core.errors import CommrlError, InputError, TaskError, unknown_name
from commrl.core.extras import require
from commrl.envs.outside import smac

_GYM_ID = r"[\w./-]+"
_NAME = re.compile(
    rf"(vmas|smac|smacv2)/\w+|pettingzoo/\w+(\.\w+)*|\w+(\.\w+)*:\w+"
    rf"|gymnasium/(\w+(\.\w+)*:)?{_GYM_ID}"
)
_TRUSTED = re.compile(
    r"(vmas|smac|smacv2)/\w+|pettingzoo/(mpe2|pettingzoo)(\.[a-z]\w*)+"
    rf"|gymnasium/((lbforaging|rware|highway_env|mobile_env):)?{_GYM_ID}"
)
_OURS = Path(__file__).parent
_given: dict[str, Callable[..., Any]] = {}  # factories that cannot be imported, by name


def name_of(task: Any) -> str:
    """Return a task's name, and register a class or function that cannot be imported by it."""
    if isinstance(task, str):
        return task
    if not callable(task):
        raise InputError(
            f"a task is a name, a class or a function that makes one, not a {type(task).__name__}"
        )
    named = getattr(task, "func", task)
    module, own = str(named.__module__), getattr(named, "__name__", type(named).__name__)
    name = re.sub(r"[^\w.:]", "", f"{module}:{own}")
    _given.pop(name, None)
    if module == "__main__" or getattr(sys.modules.get(module), own, None) is not task:
        _given[name] = task
    return name


def is_importable(name: str) -> bool:
    """Whether another process could make this task."""
    return name not in _given


def is_outside(name: str) -> bool:
    """Whether `name` has the form of an outside task's name."""
    return bool(_NAME.fullmatch(name))


def runs_users_code(name: str) -> bool:
    """Whether making this task imports a module other than those of the libraries we adapt."""
    return is_outside(name) and not _TRUSTED.fullmatch(name)


def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """A callable's parameters, or `*args, **kwargs` if it has no signature."""
    try:
        if isinstance(function, type) and inspect.isfunction(init := function.__init__):  # type: ignore[misc]
            # A metaclass, such as that of TorchRL's environments, would hide these.
            function = functools.partial(init, None)
        return inspect.signature(function).parameters
    except TypeError, ValueError:  # as for one written in C
        return inspect.signature(lambda *arguments, **options: None).parameters


def named_by(function: Any) -> set[str]:
    """The names of a callable's parameters, with a base class's if it passes `**options` on."""
    named: set[str] = set()
    for each in function.__mro__ if isinstance(function, type) else [function]:
        own = parameters(each).values()
        named |= {p.name for p in own if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        if not takes_any(each):
            break
    return named


def takes_any(function: Any) -> bool:
    """Whether it has `**options`, and does anything with them."""
    rest = next((p.name for p in parameters(function).values() if p.kind is p.VAR_KEYWORD), None)
    body = inspect.unwrap(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    code = getattr(body, "__code__", None)
    if rest is None or code is None or {"locals", "vars"} & set(code.co_names):
        return rest is not None
    # From Python 3.13 an instruction may load two names at once.
    used = (step.argval for step in dis.get_instructions(code))
    return any(rest in (names if isinstance(names, tuple) else [names]) for names in used)


@dataclass(frozen=True)
class Source:
    """All that a process needs to make the environment and to lay it out as the run does."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    image_side: int = 48
    format_1: bool = False
    # Found by the trial episodes, and None until then.
    state_size: int | None = None
    draws_globally: bool | None = None

    def named(self) -> set[str]:
        """The options that the factory names."""
        return named_by(self._factory()[1])

    def takes(self, name: str) -> bool:
        return name in self.named()

    def left_over(self) -> dict[str, Any]:
        """The arguments that the factory cannot take. A scenario's `make_world` may."""
        named = self.arguments if takes_any(self._factory()[1]) else self._known()
        return {name: value for name, value in self.arguments.items() if name not in named}

    def _known(self) -> set[str]:
        if self.name.startswith("gymnasium/"):
            return self.named() | {"max_episode_steps"}
        return self.named()

    def make(self, **offered: Any) -> Any:
        """Call the factory with the user's arguments, and those of `offered` that it names."""
        (factory, inspected), named, left = self._factory(), self.named(), self.left_over()
        seed = parameters(inspected).get("seed")
        given = {"seed": 0} if seed and seed.default is seed.empty else {}
        given |= {name: value for name, value in offered.items() if name in named}
        given |= {name: value for name, value in self.arguments.items() if name not in left}
        try:
            made = factory(**given)
        except TypeError as error:
            raise InputError(f"cannot make {self.name} with the options {given}: {error}") from None
        if left and not hasattr(type(made), "make_world"):
            raise self.unknown_option(min(left), named)
        return made

    def unknown_option(self, option: str, named: set[str]) -> InputError:
        if not named:
            return InputError(f"{self.name} takes no options, but got env.{option}")
        return InputError(f"{self.name}: {unknown_name('option', option, sorted(named))}")

    def _factory(self) -> tuple[Callable[..., Any], Any]:
        """What to call, and the function or class whose signature tells its options."""
        if self.name in _given:
            return _given[self.name], _given[self.name]
        family, _, rest = self.name.partition("/") if "/" in self.name else ("", "", self.name)
        if runs_users_code(self.name) and (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)
        if family == "gymnasium":
            return self._registered(rest)
        factory: Any
        if family in ("smac", "smacv2"):
            factory = partial(smac.make, family, rest)
        elif family == "vmas":
            factory = _stock_scenario(rest)
        else:
            if family:
                require("pettingzoo", extra="pettingzoo")
            path, _, attribute = rest.partition(":")
            names = [attribute] if attribute else ["parallel_env", "env"]
            found: Any = (getattr(self._imported(path), name, None) for name in names)
            if not (factory := next(filter(callable, found), None)):
                raise InputError(f"{path} has no {names[0]} to call")
        return factory, factory

    def _registered(self, identifier: str) -> tuple[Callable[..., Any], Any]:
        gymnasium = require("gymnasium", extra="gymnasium")
        module, _, name = identifier.rpartition(":")
        if module:
            self._imported(module)
        try:
            spec = gymnasium.spec(name)
        except gymnasium.error.Error as error:
            hint = " Name the package that registers it, as in gymnasium/PACKAGE:ID."
            raise InputError(str(error) if module else f"{error}{hint}") from None
        creator = spec.entry_point
        if isinstance(creator, str):
            creator = gymnasium.envs.registration.load_env_creator(creator)
        # Gymnasium's checker takes a list of rewards for a mistake.
        return partial(gymnasium.make, name, disable_env_checker=True), creator

    def _imported(self, path: str) -> Any:
        try:
            return importlib.import_module(path)
        except ImportError as error:
            hint = ""
            if error.name == path and runs_users_code(self.name):
                hint = "; it is looked for in the current folder and on PYTHONPATH"
            raise InputError(f"cannot import {path}: {error}{hint}") from None


def _stock_scenario(name: str) -> Any:
    vmas = require("vmas", extra="vmas")
    if name not in (stock := (*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios)):
        raise unknown_name("VMAS scenario", name, stock)
    return _scenario_class(name)


@cache
def _scenario_class(name: str) -> Any:
    return importlib.import_module("vmas.scenarios").load(f"{name}.py").Scenario


@contextmanager
def as_task_error(task: str, call: str) -> Iterator[None]:
    """Turn an exception into a `TaskError` that names the task, the call and the failing line."""
    try:
        yield
    except TaskError as error:
        raise TaskError(f"{task}, in {call}: {error}") from error.__cause__
    except CommrlError:
        raise
    except Exception as error:
        frames = [
            f for f in extract_tb(error.__traceback__)[1:] if Path(f.filename).parent != _OURS
        ]
        # The user's own line says more than one deep in a library.
        own = [f for f in frames if Path(f.filename).stem == task.partition(":")[0].split(".")[-1]]
        where = [f" at {f.filename}, line {f.lineno}" for f in own or frames]
        cause = where[-1] if where else ", in reading what it returned"
        raise TaskError(f"{task}, in {call}: {error!r}{cause}") from error
