"""Training, resuming, loading and scoring a run, as functions."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from commrl.core.devices import require_room, using_threads
from commrl.core.errors import InputError
from commrl.core.reading import Reads, UnreadError
from commrl.core.settings import flatten, override
from commrl.envs import TaskEnv
from commrl.envs.outside.finding import name_of, runs_users_code
from commrl.pipelines import run as services
from commrl.pipelines.config import Config, given_names, link_sections, methods, resolve
from commrl.pipelines.policy import Policy
from commrl.pipelines.run import Run, RunFolder
from commrl.pipelines.run.checkpoints import fitting
from commrl.pipelines.run.evaluation import BATCH
from commrl.pipelines.run.history import Clocks
from commrl.pipelines.run.restoring import assemble, calibrate, restore, unread_in_evaluation
from commrl.pipelines.run.room import held_values
from commrl.pipelines.run.starting import inherited
from commrl.recipes.catalog import Recipe, find_recipe
from commrl.recipes.held import InMemoryRun, Origin

File = str | Path

CHANGEABLE = ("env", "eval", *link_sections.NAMES)


class Summary(dict[str, Any]):
    """A finished run's last evaluation, as a dictionary of figures, with its `folder`.

    Functions that take a trained run accept it in place of the folder.
    """

    recipe: Any = None
    task: Any = None

    @cached_property
    def policy(self) -> Policy:
        """The trained policy, loaded on the CPU at first use."""
        return load(self["folder"], recipe=self.recipe, task=self.task)[0]


Trained = File | Policy | Summary


def train(
    method: Any,
    task: Any,
    *settings: Mapping[str, Any],
    out: File | None = None,
    init: File | None = None,
    recipe: Any = None,
    quiet: bool = False,
    started: Clocks | None = None,
    seconds: float | None = None,
) -> Summary:
    """Train a new run: `commrl train`.

    ```python
    summary = train("immac", "beacon", {"gate.rate": 0.1, "seed": 3})
    ```

    Args:
        method: A built-in method's name, a `.py` file, or a function `parts(config, env)`.
        task: A task's name, or a class or function that makes one.
        *settings: Dictionaries of settings, nested or with dotted names. Later ones win.
        out: A new or empty folder; by default, one under `runs/`.
        init: A run folder whose trained team this run starts from.
        recipe: For a built-in method, a file or module whose `parts(config, env)` or `train(run)`
            replaces the built-in one, or such a `parts` itself.
        quiet: Show no progress.
        started: The wall and CPU clocks at which its time starts to count; by default, now.
        seconds: Save and raise `Interrupted` after this long.

    Returns:
        The last evaluation, with the run's `folder` and its trained `policy`.

    Raises:
        InputError: If a setting is unknown, out of range or never read by this run.
    """
    if methods.is_file(method) or not isinstance(method, str):
        if recipe is not None:
            raise InputError("a method of your own takes no recipe; define train(run) beside it")
        recipe = method
    settings += () if init is None else ({"init": str(init)},)
    config = resolve(method := methods.find_method(method), name_of(task), *settings)
    if config.init is not None:
        shaping = inherited(RunFolder(config.init), config.method)
        config = resolve(method, config.task, shaping, *settings)
    found = find_recipe(config, recipe)
    folder = RunFolder(out) if out is not None else _unused_folder(config)
    options: dict[str, Any] = {"quiet": quiet, "started": started, "seconds": seconds}
    summary = start(config, found, folder, given=found.to_check(given_names(*settings)), **options)
    summary.recipe, summary.task = recipe, task
    return summary


def start(config: Config, recipe: Recipe, folder: RunFolder, **options: Any) -> Summary:
    """`train`, for settings that are already resolved. `options` are those of `Run`."""
    if config.liars.frozen_team:
        raise InputError("liars.frozen_team needs a trained team; use `commrl attack DIR`")
    config = override(recipe.typed(config), {"train.schedule_frames": config.schedule_frames})
    return _run(config, recipe, folder, **options)


def resume(
    folder: Trained,
    *,
    frames: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    recipe: Any = None,
    task: Any = None,
    quiet: bool = False,
    started: Clocks | None = None,
    seconds: float | None = None,
    group: str | None = None,
) -> Summary:
    """Finish a stopped run, or extend a finished one: `commrl resume`.

    Args:
        folder: A run folder, or a policy or summary from one. Training continues from the
            folder's checkpoint.
        frames: A larger budget, which is then exact. The schedules keep their length.
        device: By default, the run's.
        threads: By default, the run's.
        recipe: As in `load`.
        task: As in `load`.
        quiet: Show no progress.
        started: As in `train`.
        seconds: Save and raise `Interrupted` after this long.
        group: The run's group in W&B.

    Returns:
        The last evaluation, with the run's `folder` and its trained `policy`.
    """
    if isinstance(stored := locate(folder), InMemoryRun):  # training goes on from its checkpoint
        recipe, task = recipe or stored.origin.recipe, task or stored.origin.task
        stored = RunFolder(stored.path)
    config, found = open_run(stored, recipe, task, _given({"device": device, "threads": threads}))
    config, before = config if frames is None else config.with_budget(frames), config
    if frames is not None and stored.checkpoint.exists():
        with fitting("history"):
            done = int(stored.read_checkpoint(["history"])["history"]["frames"])
        if config.frames <= done and config != before:
            raise InputError(f"{stored.path} has already run {done:,} frames; ask for more")
    options = {"quiet": quiet, "started": started, "seconds": seconds, "group": group}
    summary = _run(config, found, stored, resume=True, **options)
    summary.recipe, summary.task = recipe, task
    return summary


def load(
    folder: Trained,
    *settings: Mapping[str, Any],
    device: str = "cpu",
    recipe: Any = None,
    task: Any = None,
) -> tuple[Policy, Config]:
    """Load a run's policy as of its last checkpoint.

    Args:
        folder: A run folder, or a policy or summary from one.
        *settings: Changes to the `env`, `eval`, `channel`, `liars`, `faults` and `defence`
            sections, or to the method's `late` settings. With shared weights, the team's size
            may change.
        device: Where to put the policy.
        recipe: The user's own method or recipe, if the run was made with one. A run never
            imports code by itself, so it must be named again.
        task: The user's own task, if the run was made on one.

    Returns:
        The policy, in evaluation mode, and its settings.
    """
    stored = locate(folder)
    config, found = open_run(stored, recipe, task, {"device": device}, *settings)
    policy, config, env = restored(stored, config, found, given_names(*settings))
    env.close()
    if isinstance(stored, InMemoryRun):
        recipe, task = recipe or stored.origin.recipe, task or stored.origin.task
    policy.origin = Origin(stored.path.resolve(), config, recipe, task)
    return policy, config


def locate(trained: Trained) -> RunFolder:
    """The run that `trained` stands for. A policy brings any changes to its weights or parts."""
    trained = trained.policy if isinstance(trained, Summary) else trained
    return InMemoryRun(trained) if isinstance(trained, Policy) else RunFolder(trained)


def restored(
    folder: RunFolder, config: Config, recipe: Recipe, given: Collection[str] = ()
) -> tuple[Policy, Config, TaskEnv]:
    """The folder's team under `config`, that config with its mode chosen, and a copy of its task.

    Any of the settings `given` that the team's evaluation never reads is refused.
    """
    with using_threads(config.threads), ExitStack() as on_failure:
        with Reads(config, given) as reads:
            policy, env = assemble(config, recipe.parts)
        on_failure.callback(env.close)
        reads.keep_only(policy)
        episode = 12 * env.n_agents * held_values(policy, env)  # three copies, as float32
        require_room("eval.episodes", min(config.eval.episodes, BATCH), episode, env.device)
        if unread := unread_in_evaluation(reads, policy, config, env):
            raise UnreadError(unread, f"evaluating this {config.method} run")
        config = restore(policy, config, env, folder, recipe.parts)
        on_failure.pop_all()
    return policy, config, env


def changed(config: Config, *settings: Mapping[str, Any]) -> Config:
    """A trained run's settings, with changes that its weights allow."""
    changes = {name: value for layer in settings for name, value in flatten(layer).items()}
    config = override(config, changes)
    free = [*CHANGEABLE, *late_settings(config)]
    if fixed := [
        name for name in changes if name not in free and name.partition(".")[0] not in free
    ]:
        raise InputError(f"{fixed[0]} is fixed by training; {', '.join(free)} can change")
    return config


def late_settings(config: Config) -> list[str]:
    """The names of the method's own settings that may change after training."""
    return [f"own.{field.name}" for field in fields(config.own) if field.metadata.get("late")]


def evaluate(
    folder: Trained,
    *settings: Mapping[str, Any],
    episodes: int | None = None,
    seed: int | None = None,
    device: str = "cpu",
    recipe: Any = None,
    task: Any = None,
    beside: Sequence[Any] = (),
) -> dict[str, Any]:
    """Score a run's last checkpoint: `commrl eval`.

    By default it plays the episodes of the run's own last evaluation.

    Args:
        folder: A run folder, or a policy or summary from one.
        *settings: As in `load`, such as `{"channel.loss": 0.3}`.
        episodes: By default, the run's `eval.episodes`.
        seed: Picks the episodes; by default, the run's seed.
        device: Where to play.
        recipe: As in `load`.
        task: As in `load`.
        beside: Scripted methods, such as "random-play", to score on the same episodes.

    Returns:
        The figures of `commrl.pipelines.run.evaluate`, the number of `episodes`, and each scripted
            method's return as `beside/NAME`.
    """
    stored = locate(folder)
    config, found = open_run(stored, recipe, task, {"device": device}, *settings)
    yardsticks = list(map(methods.find_method, beside))
    figures = scores(stored, config, found, given_names(*settings), episodes, seed)
    for method in yardsticks:
        plain = replace(config, own=method.own(), liars=link_sections.Liars())
        policy, env = assemble(replace(plain, defence=link_sections.Defence()), method.parts)
        with closing(env):
            if next(policy.parameters(), None) is not None:
                raise InputError(f"{method.name} has weights to train, so it is no yardstick")
            calibrate(policy, plain, env, list(policy.modules()))
            their_seed = config.seed if seed is None else int(seed)
            their_scores = services.evaluate(
                policy, plain, figures["episodes"], their_seed, env=env
            )
        figures[f"beside/{method.name}"] = their_scores["return"]
    return figures


def scores(
    folder: RunFolder,
    config: Config,
    recipe: Recipe,
    given: Collection[str] = (),
    episodes: int | None = None,
    seed: int | None = None,
) -> dict[str, Any]:
    """`evaluate`, for a run that is already open."""
    asked = override(config, _given({"eval.episodes": episodes, "seed": seed}))
    policy, config, env = restored(folder, config, recipe, given)
    with using_threads(config.threads), closing(env):
        means = services.evaluate(policy, config, asked.eval.episodes, asked.seed, env=env)
    return means | {"episodes": asked.eval.episodes}


def unread_when_scored(config: Config, recipe: Recipe, given: Collection[str]) -> set[str]:
    """Which of `given` an evaluation would not read. It fails as that would, if it cannot start."""
    with Reads(config, given) as reads:
        policy, env = assemble(config, recipe.parts)
    reads.keep_only(policy)
    with closing(env):
        return unread_in_evaluation(reads, policy, config, env)


def _run(config: Config, recipe: Recipe, folder: RunFolder, **options: Any) -> Summary:
    with Run(config, recipe.parts, folder, recipe=recipe.file, **options) as run:
        recipe.train(run)
    return Summary(run.summary(), folder=str(folder.path))


def open_run(
    folder: RunFolder,
    recipe: Any,
    task: Any,
    changes: Mapping[str, Any],
    *settings: Mapping[str, Any],
) -> tuple[Config, Recipe]:
    """A run's settings with the caller's `changes`, and a user's `settings` as in `load`.

    A user's own recipe and task must be named again.
    """
    config, needed = folder.read_config()
    if isinstance(folder, InMemoryRun):
        recipe, task = recipe or folder.origin.recipe, task or folder.origin.task
    task = None if task is None else name_of(task)
    if task is None and runs_users_code(config.task):
        raise InputError(
            f"{folder.path} was made on the task {config.task!r}, and opening a run never imports "
            "code by itself. If you trust that module, name it with --task."
        )
    if task not in (None, config.task):
        raise InputError(f"{folder.path} was made on the task {config.task!r}, not {task!r}")
    if needed is not None and recipe is None:
        raise InputError(
            f"{folder.path} was made with the recipe {needed!r}, and opening a run never imports "
            "code by itself. If you trust that file, name it with --recipe FILE, or in Python "
            "pass it as `recipe`."
        )
    if needed is None and recipe is not None:
        raise InputError(f"{folder.path} was made with a built-in recipe; leave out --recipe")
    if isinstance(recipe, str | Path):
        folder.require_recipe(Path(recipe))
    found = find_recipe(config, recipe)
    if isinstance(folder, InMemoryRun):
        found = replace(found, parts=folder.builder(found.parts))
    return changed(override(found.typed(config), changes), *settings), found


def _given(changes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in changes.items() if value is not None}


def _unused_folder(config: Config) -> RunFolder:
    task = config.task.replace("/", "-").replace(":", "-")
    name = f"{config.method}-{task}-{config.learner}-seed{config.seed}"
    paths = (Path("runs", f"{name}-{number}" if number > 1 else name) for number in count(1))
    return RunFolder(next(path for path in paths if not path.exists()))
