"""Errors that the command line shows as one message, with no traceback; and warnings."""

import functools
import logging
from collections.abc import Iterable
from difflib import get_close_matches


class CommrlError(Exception):
    """A failure whose message tells the user all that they need."""


class InputError(CommrlError, ValueError):
    """A name, a value or a file that cannot be used."""


class TaskError(CommrlError):
    """An outside environment failed, or broke its own description."""


class DivergedError(CommrlError, FloatingPointError):
    """A loss or a gradient stopped being finite."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Describe an unknown name, suggesting the nearest known one."""
    known = list(known)
    if nearest := get_close_matches(name, known, n=1, cutoff=0.5):
        return InputError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    return InputError(f"unknown {kind} {name!r}; choose from: {', '.join(known) or 'nothing'}")


@functools.cache
def say_once(text: str) -> None:
    logging.getLogger("commrl").warning(text)
