"""What liars cost a trained team: `commrl attack`, as a function."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, get_args

from commrl.core.errors import InputError
from commrl.core.settings import flatten, override
from commrl.pipelines.config import Config
from commrl.pipelines.config.link_sections import Defence, LiarKind
from commrl.pipelines.files import write_json
from commrl.pipelines.policy.link import has_one_choice
from commrl.pipelines.run import Run, RunFolder, seeding
from commrl.pipelines.run.restoring import restore
from commrl.recipes import api
from commrl.recipes.api import File
from commrl.recipes.catalog import find_recipe

FORMAT = 1
FRAMES = 200_000
REPORT = "attack.json"
_SHOWN = ("honest_return", "liar_return", "honest_send_rate", "trust_in_liars")
# A liar learns from small batches of whole episodes, and a greedy team must explore for it.
_TRAINING = {"liars.kind": "learned", "liars.frozen_team": True, "train.envs": 32, "eval.points": 1}
_EXPLORING = {"q.epsilon_start": 0.2, "q.epsilon_end": 0.2}


def attack(
    folder: File,
    *settings: Mapping[str, Any],
    out: File,
    liars: int = 1,
    frames: int = FRAMES,
    seed: int | None = None,
    device: str = "cpu",
    recipe: File | None = None,
    task: str | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Set every kind of liar on a frozen team, and return the report that `out` also gets.

    A learned liar trains for `frames`, as a run of its own under `out`. If the team has a defence,
    or `settings` give it one, each liar meets it too, and another is trained against it.
    """
    trained, _ = api.open_run(RunFolder(folder), recipe, task, {"device": device})
    changes = {name: value for layer in settings for name, value in flatten(layer).items()}
    if fixed := {"liars.kind", "liars.count", "liars.frozen_team"} & set(changes):
        raise InputError(f"an attack sets {min(fixed)} itself; --liars F says how many lie")
    config = api.changed(trained, changes, {"liars.count": liars})
    config = override(config, {"frames": frames} | ({} if seed is None else {"seed": seed}))
    if config.method == "silent" or not config.liars.count:
        raise InputError("an attack needs a team that talks, and at least one liar")
    target = RunFolder(out)
    target.require_free()
    sides = {"undefended": Defence()}
    if config.defence.active:
        sides["defended"] = config.defence
    shared: dict[str, Any] = {"seed": config.seed, "device": device, "recipe": recipe, "task": task}
    changes["liars.count"] = config.liars.count

    def scores(run: File, side: str, liar: Mapping[str, Any]) -> dict[str, float]:
        figures = api.evaluate(run, changes, {"defence": asdict(sides[side])}, liar, **shared)
        figures.setdefault("honest_return", figures["return"])
        return {name: figures[name] for name in _SHOWN if name in figures}

    # The scripted liars go first, so that bad settings fail before any training.
    rows = {
        name: {side: scores(folder, side, liar) for side in sides}
        for name, liar in _scripted(config)
    }
    with target.locked():
        for side, defence in sides.items():
            name = "learned" if side == "undefended" else "learned-against-defence"
            learner = override(config, flatten({"defence": asdict(defence)}))
            _train_liar(RunFolder(folder), learner, RunFolder(target.path / name), recipe, quiet)
            rows[name] = {met: scores(target.path / name, met, {}) for met in sides}
        report = {"format": FORMAT, "settings": asdict(config), "liars": rows} | _verdict(rows)
        write_json(target.path / REPORT, report)
    return report


def _scripted(config: Config) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "none", {"liars.count": 0}
    scored = config.receiver.weighs_importance or config.channel.budget is not None
    probed = config.hears_at_once and has_one_choice(seeding.make_env(config, 1))
    for kind in get_args(LiarKind):
        skipped = {"learned": True, "inflating": not scored, "gradient": not probed}
        if not skipped.get(kind):
            yield kind, {"liars.kind": kind}


def _train_liar(
    team: RunFolder, config: Config, out: RunFolder, recipe: File | None, quiet: bool
) -> None:
    """Train the learned liars of `config` against the frozen team, as a run in `out`."""
    schedule = {"train.schedule_frames": config.frames, "train.max_steps": None}
    config = override(config, _TRAINING | _EXPLORING | schedule)
    found = find_recipe(config, recipe)
    with Run(config, found.parts, out, recipe=found.file, quiet=quiet) as run:
        restore(run.policy, config, team)
        found.train(run)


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
