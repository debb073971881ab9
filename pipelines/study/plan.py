"""From a study file to its runs."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from commrl.core.errors import InputError, unknown_name
from commrl.core.reading import UnreadError
from commrl.core.settings import OpenSettings, as_record, flatten
from commrl.pipelines.config import Config, given_names, read_toml, resolve
from commrl.pipelines.config.methods import find_method, is_file
from commrl.pipelines.config.names import IDENTITY
from commrl.pipelines.config.resolve import option_of
from commrl.pipelines.config.sections import contradicted
from commrl.pipelines.report.options import read_options, report_table
from commrl.pipelines.study.folder import variants_of

MAX_RUNS = 100_000
MAX_NAME = 100
KEYS = ("methods", "tasks", "seeds", "baseline", "settings", "grid", "stress", "report", "tune")
DEFAULT_STRESS = (
    *(("channel.loss", loss) for loss in (0.1, 0.3, 0.6)),
    *(("liars.kind", kind) for kind in ("muted", "random", "inverted")),
)
# These change where a run is trained, and not what it is.
_PLACEMENT = ("device", "threads")


@dataclass(frozen=True)
class Job:
    """One run of a study. `label` names the method's variant, and `arena` the task's."""

    label: str
    arena: str
    seed: int
    method: str
    task: str
    settings: dict[str, Any]
    recipe: Path | None
    stress: tuple[tuple[str, Any], ...]
    group: str  # the folder of this run and its other seeds
    # Every setting, once a sweep has fixed them: a new seed gets those of its siblings.
    record: dict[str, Any] | None = field(default=None, compare=False)

    @property
    def source(self) -> Any:
        """What `resolve` takes as the method."""
        return self.recipe if is_file(self.method) else self.method

    @property
    def folder(self) -> str:
        return f"{self.group}/seed-{self.seed}"

    def __str__(self) -> str:
        return f"{self.label} on {self.arena}, seed {self.seed}"


@dataclass(frozen=True)
class Study:
    variants: list[Job]  # with the first seed
    seeds: list[int]
    baseline: str | None
    home: Path  # where the user's own files are found
    default_stress: bool
    report: dict[str, Any]
    content: Mapping[str, Any]  # as written, at its size

    def jobs(self) -> list[Job]:
        """Seed by seed, so that a sweep cut short still compares everything."""
        return [replace(variant, seed=seed) for seed in self.seeds for variant in self.variants]


# unread(config, recipe, names): those of the settings named that such a run would never read.
Unread = Callable[[Config, Path | None, set[str]], set[str]]


@dataclass(frozen=True)
class _Entry:
    name: str
    kind: str
    settings: dict[str, Any]
    grid: dict[str, list[Any]]
    recipe: Path | None
    only: list[str] | None = None  # the names of the tasks that a method is for
    # Each of its settings must be read by one of the runs in which no other takes its place.
    given: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)


Owners = dict[str, _Entry]


def read_study(
    path: Path,
    size: str | None = None,
    unread: Unread = lambda *run: set(),
    folder: Path | None = None,
) -> Study:
    """Read and expand a study file, at one of its sizes. An error names the file and the key.

    `folder` holds the runs that were made from it before, if any.
    """
    content = read_toml(path)
    try:
        return _study(_at_size(content, size), path.resolve().parent, unread, folder)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _at_size(content: dict[str, Any], size: str | None) -> dict[str, Any]:
    """A size's keys replace the study's, and its settings are added. The first is the default."""
    sizes = content.pop("sizes", {})
    if not isinstance(sizes, dict) or not all(isinstance(one, dict) for one in sizes.values()):
        raise InputError("sizes must hold tables, as in [sizes.quick]")
    if size is not None and size not in sizes:
        raise unknown_name("size", size, sizes) if sizes else InputError("it has no [sizes]")
    chosen: dict[str, Any] = sizes[size] if size else next(iter(sizes.values()), {})
    return content | chosen | {"settings": _table(content, "settings") | _table(chosen, "settings")}


def _study(content: Mapping[str, Any], home: Path, unread: Unread, folder: Path | None) -> Study:
    _only(content, KEYS, "key")
    methods, tasks = (
        [_entry(item, kind, home) for item in _list(content, f"{kind}s")]
        for kind in ("method", "task")
    )
    seeds = _seeds(content)
    shared, grid = _table(content, "settings"), _grid(content, "grid")

    def points(entries: list[_Entry]) -> int:
        return sum(math.prod(map(len, entry.grid.values())) for entry in entries)

    count = points(methods) * points(tasks) * math.prod(map(len, grid.values())) * len(seeds)
    if count > MAX_RUNS:
        raise InputError(f"the study has {count:,} runs, and the limit is {MAX_RUNS:,}")
    tests = tuple((name, x) for name, values in _grid(content, "stress").items() for x in values)
    stress = tests if "stress" in content else DEFAULT_STRESS
    variants: dict[tuple[str, str], Job] = {}
    whole = _Entry("the study", "", shared, grid, None)
    for name in {x for method in methods for x in method.only or ()} - {x.name for x in tasks}:
        raise unknown_name("task in `only`", name, [task.name for task in tasks])
    for method, task in product(methods, tasks):
        if method.only is not None and task.name not in method.only:
            continue
        for job in _variants(whole, task, method, seeds[0], stress, unread, folder):
            if variants.setdefault((job.label, job.arena), job) != job:
                raise InputError(f"{job.label!r} on {job.arena!r} has two meanings; rename one")
    for entry in (whole, *methods, *tasks):
        if ignored := entry.given - entry.read:
            raise UnreadError(ignored, "the study" if entry is whole else entry.name)
    labels = list(dict.fromkeys(label for label, _ in variants))
    baseline = content.get("baseline")
    if baseline is not None and not variants_of(str(baseline), labels):
        raise unknown_name("baseline", str(baseline), labels)
    read_options(report := report_table(content))
    return Study(
        list(variants.values()), seeds, baseline, home, "stress" not in content, report, content
    )


def _variants(
    whole: _Entry,
    task: _Entry,
    method: _Entry,
    seed: int,
    stress: tuple[tuple[str, Any], ...],
    unread: Unread,
    folder: Path | None,
) -> Iterator[Job]:
    entries = whole, task, method
    if any("seed" in table for entry in entries for table in (entry.settings, entry.grid)):
        raise InputError("seed cannot be a setting; list it under seeds")
    code = hashlib.sha256(method.recipe.read_bytes()).hexdigest() if method.recipe else None

    found = find_method(method.recipe if is_file(method.kind) else method.kind)

    def at(points: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, Any], Owners]:
        """All settings at a point of each grid, those that the grids decide, and who gave each."""
        settings: dict[str, Any] = {}
        varied: dict[str, Any] = {}
        owners: Owners = {}
        for entry, point in zip(entries, points, strict=True):
            for layer in (entry.settings, point):
                unset = [name for name, value in settings.items() if value == "none"]
                for name in {*layer, *set(contradicted(layer)).difference(unset)}:
                    settings.pop(name, None), varied.pop(name, None)
                settings |= layer
                owners |= dict.fromkeys(given_names(layer), entry)
            varied |= point
        return settings, varied, {name: owners[name] for name in given_names(settings)}

    def group(settings: Mapping[str, Any]) -> str:
        # Whatever decides a run's result also decides its folder, so an edited study mixes nothing.
        meaning = {k: v for k, v in settings.items() if k not in _PLACEMENT}
        identity = json.dumps([method.kind, task.kind, meaning, code], sort_keys=True, default=str)
        digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
        return f"runs/{slug(task.kind)}/{slug(method.kind)}-{digest}"

    for points in product(*(_points(entry.grid) for entry in entries)):
        settings, varied, owners = at(points)
        axes = set(varied) - set(IDENTITY)
        asked = {name for name, entry in owners.items() if name not in entry.read}
        try:
            config = resolve(found, task.kind, settings)
            ignored = unread(config, method.recipe, asked | set(map(option_of, axes)))
        except InputError as error:
            raise InputError(f"{method.name} on {task.name}: {error}") from None
        for name in asked:
            owners[name].given.add(name)
            owners[name].read.update({name} - ignored)
        # A run that ignores an axis is made once, not once for each of its values.
        read = [{k: v for k, v in x.items() if option_of(k) not in ignored} for x in points]
        settings, point, _ = at(read)
        of_task = {k: v for k, v in point.items() if k.startswith("env.") or k in task.grid}
        # A method that fixes an axis of its task still meets the others there.
        of_task |= {k: settings[k] for k in read[1] if k in settings}
        label = _name(method.name, {k: v for k, v in point.items() if k not in of_task})
        arena = _name(task.name, of_task)
        # Format 1 named a folder after the settings as they were spelt.
        place = group(settings)
        if not (folder and (folder / place).is_dir()):
            place = group(_by_value(settings, resolve(found, task.kind, settings)))
        yield Job(
            label, arena, seed, method.kind, task.kind, settings, method.recipe, stress, place
        )


def _by_value(settings: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """One spelling for each value: 300, 300.0 and "300" are the same budget."""
    values = flatten(as_record(config))
    spelt = {}
    for name, given in settings.items():
        # To a user's own code, "7", 7 and 7.0 may all differ.
        typed = not isinstance(getattr(config, name.partition(".")[0], None), OpenSettings)
        value = values.get(name, given) if typed else given
        whole = typed and isinstance(value, float) and value.is_integer()
        spelt[name] = "none" if value is None else int(value) if whole else value
    return spelt


def _points(grid: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def _entry(item: Any, kind: str, home: Path) -> _Entry:
    item = {kind: item} if isinstance(item, str) else item
    if not isinstance(item, dict) or not isinstance(item.get(kind), str):
        raise InputError(f"each of {kind}s must be a name, or a table with {kind} = NAME: {item!r}")
    _only(
        item,
        [kind, "name", "settings", "grid", *(["recipe", "only"] if kind == "method" else [])],
        f"{kind} key",
    )
    alone = kind == "method" and is_file(item[kind].strip())
    if alone and "recipe" in item:
        raise InputError(f"{item[kind]} is a method of your own, and takes no recipe")
    file = item[kind].strip() if alone else item.get("recipe")
    recipe = None if file is None else home / str(file).replace("\\", "/")
    if recipe and not recipe.is_file():
        raise InputError(f"there is no recipe file {recipe}")
    usual = find_method(recipe).name if alone else recipe.stem if recipe else item[kind].strip()
    name = item.get("name", usual)
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.strip()) <= MAX_NAME):
        raise InputError(f"name must be 1 to {MAX_NAME} printable characters, got {name!r}")
    only = list(map(str, _list(item, "only"))) if "only" in item else None
    settings, grid = _table(item, "settings"), _grid(item, "grid")
    return _Entry(name, item[kind].strip(), settings, grid, recipe, only)


def _seeds(content: Mapping[str, Any]) -> list[int]:
    if "seeds" in content and not isinstance(content["seeds"], list):
        raise InputError(f"seeds must be a list, such as [1, 2, 3]; got {content['seeds']!r}")
    seeds = _list(content, "seeds")
    for seed in seeds:
        if type(seed) is not int or not 0 <= seed < 2**32:
            raise InputError(f"seeds must be whole numbers from 0 to {2**32 - 1}, got {seed!r}")
    if len(set(seeds)) < len(seeds):
        raise InputError("seeds has a number twice, which would count one run as two")
    return seeds


def _list(table: Mapping[str, Any], key: str) -> list[Any]:
    items = table.get(key, [])
    if items == []:
        raise InputError(f"{key} is missing or empty; it belongs above any [table]")
    return items if isinstance(items, list) else [items]


def _table(table: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(found := table.get(key, {}), dict):
        raise InputError(f"{key} must be a table, as in [{key}]; got {found!r}")
    return flatten(found)


def _grid(table: Mapping[str, Any], key: str) -> dict[str, list[Any]]:
    axes = _table(table, key)
    for name, values in axes.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"{key}.{name} must be a list of values, got {values!r}")
    return axes


def _only(table: Mapping[str, Any], known: Any, kind: str) -> None:
    for key in table:
        if key not in known:
            raise InputError(f"{unknown_name(kind, key, known)} (a run's own go under settings)")


def _name(base: str, point: Mapping[str, Any]) -> str:
    shown = (f"{k}={str(v).lower() if isinstance(v, bool) else v}" for k, v in point.items())
    return " ".join([base, *shown])


def slug(name: str) -> str:
    return re.sub(r"\W+", "-", name, flags=re.ASCII).strip("-")[:60]
