"""From a method, a task and the user's changes to a `Config`."""

import functools
import json
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib import resources
from pathlib import Path
from typing import Any

from commrl import envs
from commrl.core.errors import InputError, unknown_name
from commrl.core.settings import as_record, flatten, override
from commrl.pipelines.config import names
from commrl.pipelines.config.methods import Method, Rules, find_method
from commrl.pipelines.config.schema import Config
from commrl.pipelines.config.sections import RND_SETTINGS, contradicted

MAX_FILE_BYTES = 1_000_000
BITS_IN_A_VALUE = 4  # where a packet's bytes decide a message's width


def resolve(method: Any, task: str, *changes: Mapping[str, Any]) -> Config:
    """Apply the task's defaults and the method's, then each of `changes`, by dotted or nested name.

    `method` is as in `find_method`. `changes` may also choose the `learner` and the `preset`.
    """
    found, layers = find_method(method), [flatten(layer) for layer in changes]
    identity = {"method": found.name, "task": task, "preset": "tuned"}
    for layer in layers:
        identity |= {name: str(layer.pop(name)) for name in ("learner", "preset") if name in layer}
        for name in ("method", "task"):
            if (value := layer.pop(name, identity[name])) != identity[name]:
                raise InputError(f"the settings are for {name} {value!r}, not {identity[name]!r}")
    if "learner" not in identity:
        identity["learner"] = _default_learner(found, identity)
    defaults = list(_defaults(found, identity))
    merged: dict[str, Any] = {}
    for layer in [*defaults, *layers]:
        if any(layer.get(name) not in (None, "none") for name in RND_SETTINGS):
            merged["novelty.kind"] = "rnd"  # they mean nothing to any other scorer
        merged |= _displaced(layer) | layer
    merged.pop("learner", None)
    config = override(replace(untuned(identity), own=found.own()), merged)
    if config.channel.bytes and not any("message.width" in layer for layer in layers):
        # A message that is learned narrow beats a wide one that is squeezed afterwards.
        fitting = 8 * config.channel.bytes // BITS_IN_A_VALUE
        if fitting < config.message_width:
            config = override(config, {"message.width": fitting})
    if config.learner in names.PPO_LEARNERS.values():  # so that the name always tells the critic
        config = replace(config, learner=names.PPO_LEARNERS[config.pg.critic])
    try:
        json.dumps(as_record(config))
    except (TypeError, ValueError) as error:
        raise InputError(f"a run's settings must be ones that JSON can store: {error}") from None
    return config


def given_names(*changes: Mapping[str, Any]) -> set[str]:
    """The settings to which `changes` give a value, which the run must then read."""
    merged: dict[str, Any] = {}
    for layer in map(flatten, changes):
        merged |= _displaced(layer) | layer
    given = (name for name, value in merged.items() if value not in (None, "none"))
    return set(map(option_of, given)) - set(names.IDENTITY)


def option_of(name: str) -> str:
    """`env.config`, for `env.config.lanes`."""
    return ".".join(name.split(".")[:2])


def untuned(identity: Mapping[str, str]) -> Config:
    """The plain defaults for a method, task, learner and preset."""
    known = {"learner": names.LEARNERS, "preset": names.PRESETS}
    for kind, choices in known.items():
        if identity[kind] not in choices:
            raise unknown_name(kind, identity[kind], choices)
    chosen: dict[str, Any] = {kind: identity[kind] for kind in names.IDENTITY}
    return Config(**chosen, env=envs.default_options(identity["task"]))


def read_toml(path: Path) -> dict[str, Any]:
    """A user's settings file."""
    try:
        return tomllib.loads(read_small(path).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def read_small(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a settings file")
    return content


def _default_learner(method: Method, identity: Mapping[str, str]) -> str:
    # No rule that depends on the learner matches an empty name.
    layers = _defaults(method, {**identity, "learner": ""})
    return [layer["learner"] for layer in layers if "learner" in layer][-1]


def _defaults(method: Method, identity: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """The layers of defaults, in the order that they apply."""
    shared, preset = _rules(), identity["preset"]
    # Under the general preset, no rule for a task may match.
    anonymous = {**identity, "task": ""} if preset == "general" else identity
    tuned = [] if preset == "general" else list(_matching(shared["tune"], identity))
    yield from _matching(shared["all"], identity)
    yield from tuned or _matching(shared["general"], identity)
    yield from _matching(method.defaults, anonymous)
    yield from _matching([*shared["paper"], *method.paper] if preset == "paper" else [], identity)
    yield from _matching(shared["require"], identity)


@functools.cache
def _rules() -> dict[str, list[dict[str, Any]]]:
    return tomllib.loads((resources.files(__package__) / "defaults.toml").read_text("utf-8"))


def _matching(rules: Rules, identity: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    for rule in rules:
        for name in rule.get("when", {}).keys() - identity.keys():
            raise unknown_name("condition in `when`", name, identity)
        if all(
            any(fnmatchcase(identity[name], pattern) for pattern in patterns.split())
            for name, patterns in rule.get("when", {}).items()
        ):
            yield flatten({name: value for name, value in rule.items() if name != "when"})


def _displaced(layer: Mapping[str, Any]) -> dict[str, None]:
    """The settings of earlier layers that this one unsets."""
    # A learned gate is free of earlier targets, such as a rate tuned for another gate.
    freed = ["gate.rate", "gate.bits"] if layer.get("gate.kind") == "learned" else []
    freed += ["max_frames"] if "frames" in layer else []
    return dict.fromkeys(contradicted(layer) + freed)
