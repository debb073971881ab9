"""Importing optional dependencies."""

import importlib
from types import ModuleType

from commrl.core.errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an `InputError` that says to install the given `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'this needs {error.name}; from commrl\'s folder, run: pip install ".[{extra}]"'
        ) from None
