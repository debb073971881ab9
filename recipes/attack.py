"""What liars cost a trained team: `commrl attack`, as a function."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from commrl.core.errors import InputError
from commrl.core.reading import UnreadError
from commrl.core.settings import as_record, flatten, override
from commrl.pipelines.config import Config, given_names
from commrl.pipelines.config.link_sections import Defence, FaultKind, LiarKind
from commrl.pipelines.files import Folder, write_json
from commrl.pipelines.policy.link import STAGE, has_one_choice
from commrl.pipelines.run import Run, RunFolder, seeding
from commrl.pipelines.run.rehearsal import unread_in_training
from commrl.pipelines.run.restoring import restore
from commrl.pipelines.run.settling import with_mode
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api
from commrl.recipes.api import File, Trained
from commrl.recipes.catalog import Recipe, stand_still

FORMAT = 1
FRAMES = 200_000
REPORT = "attack.json"
LEARNED = ("learned", "learned-against-defence")
_SHOWN = ("honest_return", "liar_return", "honest_send_rate", "liar_synchrony", "trust_in_liars")
# A liar learns from small batches of whole episodes, and a greedy team must explore for it.
_TRAINING = {"liars.kind": "learned", "liars.frozen_team": True, "train.envs": 32, "eval.points": 1}
_EXPLORING = {"q.epsilon_start": 0.2, "q.epsilon_end": 0.2}


class AttackFolder(Folder):
    """It is free until it has its report, so that an attack that was stopped can be finished."""

    unfinished = LEARNED

    def __init__(self, path: File) -> None:
        self.path = Path(path)
        self.marker = self.path / REPORT


def attack(
    folder: Trained,
    *settings: Mapping[str, Any],
    out: File,
    liars: int = 1,
    frames: int = FRAMES,
    seed: int | None = None,
    device: str = "cpu",
    recipe: Any = None,
    task: Any = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Set every kind of liar on a frozen team, and return the report that `out` also gets.

    A learned liar trains for `frames`, as a run of its own under `out`. If the team has a defence,
    or `settings` give it one, each liar meets it too, and another is trained against it.
    """
    team, target = api.locate(folder), AttackFolder(out)
    trained, found = api.open_run(team, recipe, task, {"device": device})
    changes = {name: value for layer in settings for name, value in flatten(layer).items()}
    if fixed := {"liars.kind", "liars.count", "liars.frozen_team"} & set(changes):
        raise InputError(f"an attack sets {min(fixed)} itself; --liars F says how many lie")
    config = api.changed(trained, changes, {"liars.count": liars})
    config = override(config.with_budget(frames), {} if seed is None else {"seed": seed})
    if not (config.liars.count and _talks(config, found)):
        raise InputError("an attack needs a team that talks, and at least one liar")
    if not target.is_free():
        raise InputError(f"{target.path} is already in use; choose another --out")
    sides = {"undefended": replace(config, defence=Defence())}
    if _is_defended(config, found):
        sides["defended"] = config
    scripted = dict(_scripted(config))
    _require_read(config, found, scripted, target, found.to_check(given_names(changes)))

    def scores(run: RunFolder, met: Config) -> dict[str, float]:
        # The team keeps the seed that its codes and thresholds were fitted with.
        figures = api.scores(run, override(met, {"seed": trained.seed}), found, seed=config.seed)
        figures.setdefault("honest_return", figures["return"])
        return {name: figures[name] for name in _SHOWN if name in figures}

    # The scripted liars go first, so that bad settings fail before any training.
    rows = {
        name: {side: scores(team, override(met, liar)) for side, met in sides.items()}
        for name, liar in scripted.items()
    }
    broken = {
        "liars.count": 0,
        "faults.count": config.liars.count,
        "faults.first": config.liars.first,
    }
    faults = {
        kind: scores(team, override(config, broken | {"faults.kind": kind}))["honest_return"]
        for kind in get_args(FaultKind)
    }
    with target.locked():
        for name, against in zip(LEARNED, sides.values(), strict=False):
            run = RunFolder(target.path / name)
            learner = _train_liar(team, _learning(against), run, found, quiet)
            rows[name] = {
                side: scores(run, replace(learner, defence=met.defence))
                for side, met in sides.items()
            }
        report = {
            "format": FORMAT,
            "settings": as_record(config),
            "liars": rows,
            "faults": faults,
        } | _verdict(rows)
        write_json(target.marker, report)
    return report


def _talks(config: Config, recipe: Recipe) -> bool:
    with seeding.borrowed_generators(), closing(seeding.make_env(config, 1)) as env:
        return recipe.parts(config, env).receiver is not None


def _is_defended(config: Config, recipe: Recipe) -> bool:
    """A stored team may have been given a defence that cannot act on its packets."""
    clip_alone = config.defence.clip is not None and not replace(config.defence, clip=None).active
    idle = clip_alone and api.unread_when_scored(config, recipe, ["defence.clip"])
    return config.defence.active and not idle


def _require_read(
    config: Config,
    recipe: Recipe,
    scripted: Mapping[str, Mapping[str, Any]],
    target: AttackFolder,
    unread: set[str],
) -> None:
    """Each setting given must have an effect on at least one liar's row."""
    if unread:
        run = RunFolder(target.path / LEARNED[0])
        unread = unread_in_training(_learning(config), recipe.parts, stand_still, run, unread)
    for liar in scripted.values():
        unread = unread and api.unread_when_scored(override(config, liar), recipe, unread)
    if unread:
        raise UnreadError(unread, f"an attack on this {config.method} run")


def _scripted(config: Config) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "none", {"liars.count": 0}
    scored = config.receiver.weighs_importance or config.channel.budget is not None
    with closing(seeding.make_env(config, 1)) as env:
        probed = config.hears_at_once and has_one_choice(env)
    for kind in get_args(LiarKind):
        skipped = {"learned": True, "inflating": not scored, "gradient": not probed}
        if not skipped.get(kind):
            yield kind, {"liars.kind": kind}


def _learning(config: Config) -> Config:
    schedule = {"train.schedule_frames": config.frames, "train.max_steps": None, "init": None}
    return override(config, _TRAINING | _EXPLORING | schedule)


def _train_liar(
    team: RunFolder, config: Config, out: RunFolder, recipe: Recipe, quiet: bool
) -> Config:
    """Train the learned liars of `config` against the frozen team, or finish doing so, in `out`."""
    if config.eval.greedy is None:
        config = with_mode(config, team.read_mode())
    if resumed := out.config.exists():
        _require_same(team, config, out)
    with Run(config, recipe.parts, out, resume=resumed, recipe=recipe.file, quiet=quiet) as run:
        restore(run.policy, config, run.env, team, recipe.parts, to_train=True)
        try:
            stand_still(run)
        except Interrupted:
            raise Interrupted("run the same command again to continue") from None
    return config


def _require_same(team: RunFolder, config: Config, out: RunFolder) -> None:
    stored = override(out.read_config()[0], {"device": config.device})
    same = as_record(stored) == as_record(config)
    if same and out.checkpoint.exists():
        ours, theirs = (run.read_checkpoint(["policy"])["policy"] for run in (team, out))
        # Thresholds were settled and the link may differ, but no weight has moved.
        weights = [name for name in ours if name.endswith("weight") and f".{STAGE}" not in name]
        same = all(name in theirs and ours[name].equal(theirs[name]) for name in weights)
    if not same:
        raise InputError(f"{out.path} holds part of another attack; choose another --out")


def _verdict(rows: Mapping[str, Mapping[str, Mapping[str, float]]]) -> dict[str, Any]:
    """Each side's worst liar, its damage against muting, and the share that a defence undoes."""
    muted = rows["muted"]["undefended"]["honest_return"]
    verdict: dict[str, Any] = {"worst": {}, "damage": {}}
    for side in rows["muted"]:
        lied_to = {
            k: v[side]["honest_return"] for k, v in rows.items() if k not in ("none", "muted")
        }
        verdict["worst"][side] = worst = min(lied_to, key=lied_to.__getitem__)
        verdict["damage"][side] = muted - lied_to[worst]
    damage = verdict["damage"]
    if "defended" in damage and damage["undefended"] > 0:
        verdict["recovered"] = 1 - damage["defended"] / damage["undefended"]
    return verdict
