"""Typed, range-checked settings. Flags, TOML files and stored runs all pass through here."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from keyword import iskeyword
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from commrl.core import reading
from commrl.core.errors import InputError, unknown_name

MAX_OPTIONS = 256
_hints: Any = functools.cache(get_type_hints)
_WORDS = {"true": True, "false": False, "none": None}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    NoneType: "none",
}


class Flag(str):
    """A value from a command line, still to be parsed.

    A plain `str` given to a setting of type `Any` stays text. A `Flag` goes through `read_flag`.
    """


def setting(
    default: Any, help: str, low: float = -math.inf, high: float = math.inf, *, late: bool = False
) -> Any:
    """Declare a field of a `Settings` dataclass.

    Annotate the field as `bool`, `int`, `float`, `str`, a `Literal` of strings, or a union of these
    and None. A field of type `Any` is not checked.

    Args:
        default: The value unless another is given.
        help: The text that `--help` shows.
        low: The lowest number allowed, inclusive.
        high: The highest number allowed, inclusive.
        late: Whether it may also change when a trained team is evaluated, attacked or exported.
    """
    metadata = {"help": help, "range": (low, high), "late": late}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The base class of frozen, checked settings.

    Each `setting` is checked against its type and range when the object is made, and a bad value
    raises `InputError`. A field that holds another `Settings` is a section, whose settings have
    dotted names such as `gate.rate`.

    Example:
        ```python
        @dataclass(frozen=True, kw_only=True)
        class Own(Settings):
            width: int = setting(8, "values in a message", 1, 64)
        ```
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.metadata:
                value = _checked(field, _hint(self, field), getattr(self, field.name), field.name)
                object.__setattr__(self, field.name, value)

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        reading.note(self, value if name == "__dict__" else (name,))
        return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenSettings(Settings):
    """Settings that accept any name, such as the options of an outside task.

    `override` adds an unchecked field for each new name, up to `MAX_OPTIONS` fields in all.
    """


@reading.unrecorded()
def as_record(settings: Settings) -> dict[str, Any]:
    """Convert settings to nested dictionaries, to be stored or shown."""
    return dataclasses.asdict(settings)


def walk(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Yield each setting's dotted name, value and help text."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            yield from walk(value, f"{prefix}{field.name}.")
        elif field.metadata:
            choices = _choices(_hint(settings, field))
            low, high = field.metadata["range"]
            limits = [f"{low:g} to {high:g}" if high < math.inf else f"from {low:g}"]
            allowed = [*limits, *choices] if low > -math.inf else choices
            listed = f" ({', '.join(allowed)})" if allowed else ""
            yield prefix + field.name, value, field.metadata["help"] + listed


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn `{"gate": {"rate": 1}}` into `{"gate.rate": 1}`; hyphens count as underscores.

    Only sections are flattened. A mapping inside one, such as `env.config`, is a setting's value.
    """
    flat = {}
    for name, value in nested.items():
        name = prefix + name.replace("-", "_")
        section = isinstance(value, Mapping) and "." not in name
        flat.update(flatten(value, f"{name}.") if section else {name: value})
    return flat


@reading.unrecorded()
def override[S: Settings](settings: S, changes: Mapping[str, Any], prefix: str = "") -> S:
    """Return a copy of `settings` with some values changed.

    Args:
        settings: The settings to start from.
        changes: New values by dotted name, such as `{"gate.rate": 0.1}`. Text is parsed as the
            field's type, so "1e6" is a valid `int` and "none" is None.
        prefix: What the names start with if `settings` is a section, such as "gate.".

    Raises:
        InputError: A name is unknown, or a value has the wrong type or is out of range.
    """
    if isinstance(settings, OpenSettings):
        changes = _merge_entries(settings, changes, prefix)
    open_sections = tuple(f"{k}." for k, v in vars(settings).items() if isinstance(v, OpenSettings))
    settings = _with_new_fields(settings, changes, prefix)
    known = [name for name, _, _ in walk(settings, prefix)]
    for name in changes:
        if name not in known and not name.startswith(open_sections):
            same_field = [k for k in known if k.endswith("." + name.rpartition(".")[2])]
            if same_field:
                meant = " or ".join(map(repr, same_field))
                raise InputError(f"unknown setting {name!r}; did you mean {meant}?")
            raise unknown_name("setting", name, known)
    updates = {}
    for field in dataclasses.fields(settings):
        name, value = prefix + field.name, getattr(settings, field.name)
        if isinstance(value, Settings):
            inner = {k: v for k, v in changes.items() if k.startswith(f"{name}.")}
            updates[field.name] = override(value, inner, f"{name}.")
        elif name in changes:
            hint = _hint(settings, field)
            updates[field.name] = _checked(field, hint, changes[name], name)
    return dataclasses.replace(settings, **updates)


def checked_as(settings: Settings, field: str, given: Any, name: str) -> Any:
    """Check and convert `given` as a value of `field`, and call it `name` in any error."""
    found = settings.__dataclass_fields__[field]
    return _checked(found, _hint(settings, found), given, name)


def _merge_entries(settings: Settings, changes: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Merge names such as `env.config.lanes` into the mapping that `env.config` holds."""
    gathered: dict[str, Any] = {}
    for name in sorted(changes, key=lambda name: name.count(".")):
        option, *path = name.removeprefix(prefix).split(".")
        table = gathered.get(prefix + option, getattr(settings, option, None))
        gathered[prefix + option] = _with_entry(table, path, changes[name])
    return gathered


def _with_entry(table: Any, path: list[str], value: Any) -> Any:
    if not path:
        return read_flag(value) if isinstance(value, Flag) else value
    table = table if isinstance(table, Mapping) else {}
    return {**table, path[0]: _with_entry(table.get(path[0]), path[1:], value)}


def _with_new_fields(settings: Any, names: Iterable[str], prefix: str) -> Any:
    """Give an `OpenSettings` a field for each of `names` that it lacks."""
    if not isinstance(settings, OpenSettings):
        return settings
    values, asked = vars(settings), {name.removeprefix(prefix) for name in names}
    new = sorted(n for n in asked - set(values) if n.isidentifier() and not iskeyword(n))
    if len(values) + len(new) > MAX_OPTIONS:
        raise InputError(
            f"{prefix[:-1] or 'a task'} takes at most {MAX_OPTIONS} options, not {len(new):,}"
        )
    base: type = type(settings)
    return _extended(base, tuple(new))(**values) if new else settings


@functools.cache
def _extended(base: type, names: tuple[str, ...]) -> type:
    fields = [(name, Any, setting(None, "passed on as it is")) for name in names]
    return dataclasses.make_dataclass(
        base.__name__, fields, bases=(base,), frozen=True, kw_only=True
    )


def _hint(settings: Any, field: dataclasses.Field) -> Any:
    return _hints(type(settings))[field.name]


def _kinds(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) is Union else (hint,)


def _choices(hint: Any) -> tuple[str, ...]:
    return tuple(x for kind in _kinds(hint) if get_origin(kind) is Literal for x in get_args(kind))


def _checked(field: dataclasses.Field, hint: Any, given: Any, name: str) -> Any:
    if hint is Any:
        return read_flag(given) if isinstance(given, Flag) else given
    given = str(given) if isinstance(given, Flag) else given
    choices = _choices(hint)
    if isinstance(given, str) and given in choices:
        return given
    if not (kinds := [kind for kind in _kinds(hint) if get_origin(kind) is not Literal]):
        raise unknown_name(name, str(given), choices)
    value = given.item() if hasattr(given, "item") else given
    if isinstance(value, str) and str not in kinds:
        value = _read(value)
    if type(value) is float and int in kinds and value.is_integer():
        value = int(value)
    if type(value) not in kinds and not (type(value) is int and float in kinds):
        wanted = " or ".join([*(_KINDS[kind] for kind in kinds), *choices])
        raise InputError(f"{name} must be {wanted}, got {given!r}")
    if type(value) in (int, float):
        low, high = field.metadata["range"]
        if not (low <= value <= high and abs(value) < 1e300):
            raise InputError(f"{name} must be finite and in [{low:g}, {high:g}], got {given}")
        return float(value) if float in kinds else value
    return value


def read_flag(text: str) -> Any:
    """Parse JSON, a keyword or a number such as .5. Anything else, such as 007, stays text."""
    try:
        return json.loads(text)
    except ValueError:
        return str(text) if text.replace("_", "").isdecimal() else _read(str(text))


def _read(text: str) -> Any:
    """Read a flag's value; text that is no number or keyword comes back as it is."""
    try:
        return float(text)
    except ValueError:
        return _WORDS.get(text.strip().lower(), text)
