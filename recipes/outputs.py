"""A trained run as a picture or a deployable agent: `commrl render` and `commrl export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from commrl.core.errors import InputError
from commrl.core.settings import as_record, override
from commrl.pipelines.config import given_names
from commrl.pipelines.export.writing import deployed, write_export
from commrl.pipelines.files import replacing
from commrl.pipelines.render.drawing import write_gif
from commrl.pipelines.render.recording import record
from commrl.pipelines.run.restoring import assemble, fitted_weights
from commrl.recipes import api
from commrl.recipes.api import File, Trained


def render(
    folder: Trained,
    *settings: Mapping[str, Any],
    out: File,
    seed: int | None = None,
    recipe: Any = None,
    task: Any = None,
) -> int:
    """Draw one episode as an animation: `commrl render`.

    Args:
        folder: A run folder, or a policy or summary from one.
        *settings: As in `api.load`.
        out: The `.gif` file to write.
        seed: Picks the episode; by default, the run's seed.
        recipe: As in `api.load`.
        task: As in `api.load`.

    Returns:
        The number of steps in the episode.
    """
    if (path := Path(out)).suffix.lower() != ".gif":
        raise InputError(f"--out must name a .gif file, got {out}")
    pettingzoo_task = api.locate(folder).read_config()[0].task.startswith("pettingzoo/")
    drawn = {"env.render_mode": "rgb_array"} if pettingzoo_task else {}
    policy, config = api.load(folder, drawn, *settings, recipe=recipe, task=task)
    moments = record(
        policy, config, config.seed if seed is None else override(config, {"seed": seed}).seed
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        write_gif(file, moments, f"{config.method} on {config.task}")
    return len(moments) - 1


def export(
    folder: Trained,
    *settings: Mapping[str, Any],
    out: File,
    recipe: Any = None,
    task: Any = None,
    c: bool = False,
) -> dict[str, Any]:
    """Write an agent as ONNX and `torch.export` models, with a runtime: `commrl export`.

    Agents that share weights share one set of models. Otherwise each gets its own.

    Args:
        folder: A run folder, or a policy or summary from one.
        *settings: As in `api.load`, such as the team's size, the coding, a budget or a defence.
        out: A new or empty folder.
        recipe: As in `api.load`.
        task: As in `api.load`.
        c: Also write each model as a C library, and check it if there is a compiler.

    Returns:
        The content of `manifest.json`, with a checked C agent's time and size under `c`.
    """
    stored = api.locate(folder)
    asked, found = api.open_run(stored, recipe, task, {"device": "cpu"}, *settings)
    # Codes, thresholds and defences are fitted over the whole link, just as `eval` fits them.
    team, config, env = api.restored(stored, asked, found, given_names(*settings))
    env.close()
    policy, env = assemble(config := deployed(config), found.parts, packets=True)
    policy.load_state_dict(fitted_weights(policy, team.state_dict())[0])
    radio = as_record(stored.read_config()[0].channel)
    return write_export(policy, config, env, Path(out), radio, c)
