"""Finding the settings that a user gave and that had no effect, by recording which are read."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from commrl.core.errors import InputError

_current: ContextVar[Reads | None] = ContextVar("reads", default=None)


class UnreadError(InputError):
    """Settings were given that nothing reads, so they would have had no effect."""

    def __init__(self, names: Iterable[str], reader: str) -> None:
        *others, last = names = sorted(names)
        listed = f"{', '.join(others)} and {last} were" if others else f"{last} was"
        hint = ""
        if any(name.startswith("own.") for name in names):
            hint = " A recipe must read its own by the first update; check the spelling."
        super().__init__(
            f"{listed} given, but {reader} never reads {'them' if others else 'it'}. Remove what "
            f"has no effect, or add the setting that turns it on.{hint}"
        )


class Reads:
    """A context that records which of the `given` dotted names are read from `settings`."""

    def __init__(self, settings: Any, given: Iterable[str]) -> None:
        sections = {id(value): f"{name}." for name, value in vars(settings).items()}
        self._settings, self._prefixes = settings, sections | {id(settings): ""}
        self._given, self._tokens = set(given), list[Any]()
        self.seen: set[str] = set()
        self.for_parts: set[str] = set()

    def __enter__(self) -> Self:
        self._tokens.append(_current.set(self))
        return self

    def __exit__(self, *error: object) -> None:
        _current.reset(self._tokens.pop())

    @property
    def unread(self) -> set[str]:
        return self._given - self.seen - self.for_parts

    def keep_only(self, policy: Any) -> None:
        """Forget what was read only to build parts that `policy` does not hold."""
        held = (getattr(module, "_built_from", ()) for module in policy.modules())
        self.for_parts = set().union(*held)

    def note(self, section: Any, names: Iterable[str]) -> None:
        if (prefix := self._prefixes.get(id(section))) is not None:
            self.seen.update(prefix + name for name in names)


def note(section: Any, names: Iterable[str]) -> None:
    """Record that these fields of a settings object were read, if a `Reads` is active."""
    if (reads := _current.get()) is not None:
        reads.note(section, names)


def mark_unread(name: str) -> None:
    """Count a setting as unread, because something else has taken its value's place."""
    if (reads := _current.get()) is not None:
        reads.seen.discard(name)


@contextmanager
def unrecorded() -> Iterator[None]:
    """A context in which reads are not recorded, for code that only checks or stores settings."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def builds_part[**P, T](build: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that builds a part from settings.

    What it reads counts only if the part stays in the policy, since a recipe may swap it out.
    """

    @functools.wraps(build)
    def built(*arguments: P.args, **options: P.kwargs) -> T:
        if (reads := _current.get()) is None:
            return build(*arguments, **options)
        outer, reads.seen = reads.seen, set()
        try:
            part: Any = build(*arguments, **options)
        finally:
            inner, reads.seen = reads.seen, outer
        reads.for_parts |= inner
        for module in part.modules():
            module._built_from = inner.union(getattr(module, "_built_from", ()))
        return part

    return built
