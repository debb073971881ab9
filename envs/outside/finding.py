"""From an outside task's name to the environment. Only `Source` imports anything."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from traceback import extract_tb
from typing import Any

from commrl.core.errors import CommrlError, InputError, TaskError
from commrl.core.extras import require
from commrl.envs.outside import smac
from commrl.envs.outside.game import Game

_NAME = re.compile(r"(vmas|smac|smacv2)/\w+|pettingzoo/\w+(\.\w+)*|\w+(\.\w+)*:\w+")
_TRUSTED = re.compile(r"(vmas|smac|smacv2)/\w+|pettingzoo/(mpe2|pettingzoo)(\.[a-z]\w*)+")


def is_outside(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def runs_users_code(name: str) -> bool:
    """Whether making this task imports a module other than those of the libraries we adapt."""
    return is_outside(name) and not _TRUSTED.fullmatch(name)


@dataclass(frozen=True)
class Source:
    """All that a process needs to make the environment."""

    name: str
    arguments: dict[str, Any]
    image_side: int

    def takes(self, name: str | None = None) -> bool:
        """Whether the factory has this parameter, or with None any."""
        parameters = inspect.signature(self._factory()).parameters
        return name in parameters if name else bool(parameters)

    def make(self, **offered: Any) -> Any:
        """Call the factory with the user's arguments, and those of `offered` that it names."""
        factory = self._factory()
        # A scenario's options usually go to its `make_world`, and not to its constructor.
        given = self.arguments if self.takes() else {}
        given = {name: value for name, value in offered.items() if self.takes(name)} | given
        try:
            made = factory(**given)
        except TypeError as error:
            raise InputError(f"cannot make {self.name} with the options {given}: {error}") from None
        if self.arguments and not (self.takes() or hasattr(made, "make_world")):
            raise InputError(f"{self.name} takes no options, but got {', '.join(self.arguments)}")
        return made

    def game(self, made: Any = None) -> Game:
        """A copy that steps alone, from `made` or else a new environment."""
        env = self.make() if made is None else made
        kind: type[Game]
        if hasattr(env, "get_env_info"):
            from commrl.envs.outside.pymarl_game import PyMARLGame as kind
        elif hasattr(env, "full_action_spec"):
            from commrl.envs.outside.torchrl_env import TorchRLGame as kind
        elif hasattr(env, "possible_agents") and not hasattr(env, "agent_iter"):
            from commrl.envs.outside.pettingzoo_game import PettingZooGame as kind
        else:
            raise InputError(
                f"{self.name} gave a {type(env).__name__}, which is not a PettingZoo parallel "
                "environment, a VMAS scenario, a TorchRL environment or one of PyMARL's"
            )
        return kind(self.make, env, self.image_side)

    def _factory(self) -> Any:
        family, _, rest = self.name.rpartition("/")
        if family in ("smac", "smacv2"):
            return partial(smac.make, family, rest)
        if family == "pettingzoo":
            require("pettingzoo", extra="pettingzoo")
        if runs_users_code(self.name) and (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)
        path, _, attribute = rest.partition(":")
        try:
            module = importlib.import_module(path)
        except ImportError as error:
            where = "; it is looked for in the current folder and on PYTHONPATH"
            hint = where * (error.name == path and runs_users_code(self.name))
            raise InputError(f"cannot import {path}: {error}{hint}") from None
        if not callable(factory := getattr(module, attribute or "parallel_env", None)):
            raise InputError(f"{path} has no {attribute or 'parallel_env'} to call")
        return factory


@contextmanager
def blaming(task: str, call: str) -> Iterator[None]:
    """Report a failure as the environment's, with the line where it happened."""
    try:
        yield
    except TaskError as error:
        raise TaskError(f"{task}, in {call}: {error}") from error.__cause__
    except CommrlError:
        raise
    except Exception as error:
        frames = extract_tb(error.__traceback__)
        # The user's own line says more than one deep in a library.
        own = [f for f in frames if Path(f.filename).stem == task.partition(":")[0].split(".")[-1]]
        where = f"{(own or frames)[-1].filename}, line {(own or frames)[-1].lineno}"
        raise TaskError(f"{task}, in {call}: {error!r} at {where}") from error
