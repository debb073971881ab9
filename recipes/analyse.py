"""What a run's messages do and say, or those of all a study's runs: `commrl analyse`."""

import io
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np

from commrl.core.devices import using_threads
from commrl.core.errors import CommrlError, InputError
from commrl.core.settings import flatten, override
from commrl.envs.outside.finding import runs_users_code
from commrl.pipelines import plotting
from commrl.pipelines.config import given_names
from commrl.pipelines.files import Outputs, as_json
from commrl.pipelines.messages import figures
from commrl.pipelines.messages.measuring import measure
from commrl.pipelines.report.results import read_results
from commrl.recipes import api
from commrl.recipes.api import File, Trained
from commrl.recipes.held import InMemoryRun

EPISODES = 512


def analyse(
    folder: Trained,
    *settings: Mapping[str, Any],
    partner: Trained | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    team: int = 0,
    out: File | None = None,
    device: str = "cpu",
    recipe: Any = None,
    task: Any = None,
) -> dict[str, Any]:
    """Measure what a run's messages do and say: `commrl analyse`.

    Args:
        folder: A run folder, or a policy or summary from one.
        *settings: As in `api.load`.
        partner: Another run on the same task. Teams mixed from the two then play as well.
        episodes: By default 512, or the run's `eval.episodes` if that is fewer.
        seed: Picks the episodes; by default, the run's seed.
        team: Among rivals, the team that is measured.
        out: The folder for findings, figures and episodes; by default `analysis/` in the run's.
            It must be given for a policy or a summary.
        device: Where to play.
        recipe: As in `api.load`.
        task: As in `api.load`.

    Returns:
        The content of `analysis.json`. It has the returns `intact`, `muted`, `shuffled` and,
            with a partner, `cross_play`; `influence` and `consistency`, in bits; and `probes`.
    """
    stored, given = api.locate(folder), given_names(*settings)
    config, found = api.open_run(stored, recipe, task, {"device": device}, *settings)
    count = min(EPISODES, config.eval.episodes) if episodes is None else episodes
    asked = override(
        config, {"eval.episodes": count, "seed": config.seed if seed is None else seed}
    )
    if out is None and isinstance(stored, InMemoryRun):
        raise InputError("a policy may differ from its run, so name an `out` for its analysis")
    outputs = Outputs(Path(out) if out is not None else stored.analysis.parent, "analysis")
    with ExitStack() as stack:
        frames = stored.read_checkpoint(["history"])["history"]["frames"]
        policy, config, env = api.restored(stored, config, found, given)
        stack.enter_context(closing(env))
        other = None
        if partner is not None:
            if (theirs := api.locate(partner).read_config()[0].task) != config.task:
                raise InputError(f"{partner} was trained on {theirs}, not {config.task}")
            other = api.load(partner, *settings, device=device, recipe=recipe, task=task)[0]
        stack.enter_context(using_threads(config.threads))
        findings = measure(policy, config, env, asked.eval.episodes, asked.seed, team, other)
    changes = {name: str(value) for layer in settings for name, value in flatten(layer).items()}
    result = findings.figures | {"frames": int(frames), "team": team, "changes": changes}
    arrays: dict[str, Any] = {name: value.numpy() for name, value in findings.dump.items()}
    np.savez_compressed(dump := io.BytesIO(), **arrays)
    files = {"analysis-episodes.npz": dump.getvalue()}
    with mpl.rc_context(plotting.STYLE):
        for name, figure in figures.figures(findings):
            files |= {f"analysis-{name}.{kind}": x for kind, x in plotting.saved(figure).items()}
    outputs.replace(files | {stored.analysis.name: as_json(result)})
    return result


def analyse_all(
    folder: File, *, recipe: File | None = None, task: str | None = None, **options: Any
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """`analyse` each finished run in a study or folder, with its next seed as partner.

    Returns the findings by run, and why any run has none.
    """
    results, found = read_results(Path(folder)), {}
    for arena, group in results.groups.items():
        for label, seeds in group.items():
            runs = [seeds[seed] for seed in sorted(seeds)]
            for run, partner in zip(runs, runs[1:] + runs[:1], strict=True):
                name = f"{label} on {arena}, seed {run.settings['seed']}"
                own: dict[str, Any] = {
                    "partner": None if partner is run else partner.folder,
                    "recipe": recipe if run.settings["recipe"] else None,
                    "task": task if runs_users_code(run.settings["task"]) else None,
                }
                try:
                    found[name] = analyse(run.folder, **own, **options)
                except CommrlError as error:
                    results.missing.append(f"{name} was not analysed: {error}")
    if not found:
        raise InputError(results.missing[-1])
    return found, results.missing
