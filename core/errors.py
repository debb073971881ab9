"""The errors that commrl raises, and its warnings.

The command line shows a `CommrlError` as one message, with no traceback.
"""

import functools
import logging
from collections.abc import Iterable
from difflib import get_close_matches


class CommrlError(Exception):
    """The base of commrl's errors, whose messages name the cause without a traceback."""


class InputError(CommrlError, ValueError):
    """A name, a value or a file that cannot be used."""


class TaskError(CommrlError):
    """An outside environment raised, hung, or returned something that its spaces do not allow."""


class DivergedError(CommrlError, FloatingPointError):
    """A loss or a gradient stopped being finite."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Build the error for an unknown name. The caller raises it.

    Args:
        kind: What the name should have been, such as "task".
        name: The name that was given.
        known: The valid names. The message suggests the nearest, or lists all if none is near.
    """
    known = list(known)
    if nearest := get_close_matches(name, known, n=1, cutoff=0.5):
        return InputError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    return InputError(f"unknown {kind} {name!r}; choose from: {', '.join(known) or 'nothing'}")


@functools.cache
def say_once(text: str) -> None:
    """Log a warning to the `commrl` logger, unless this process has logged that text before."""
    logging.getLogger("commrl").warning(text)
