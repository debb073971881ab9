"""The best return at each of a range of bit budgets, from one run: `commrl frontier`."""

import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from rich.console import Console

from commrl.components.packets import Pack
from commrl.core.errors import InputError
from commrl.core.settings import override
from commrl.pipelines import plotting
from commrl.pipelines.config import Config, given_names
from commrl.pipelines.config.link_sections import CODINGS
from commrl.pipelines.files import Folder, as_csv, write_together
from commrl.pipelines.run import RunFolder
from commrl.pipelines.run.metrics import judged_return
from commrl.pipelines.run.restoring import assemble
from commrl.recipes import api
from commrl.recipes.api import File
from commrl.recipes.catalog import Recipe

RATES = (1.0, 0.25)  # shares of the run's own send rate
SPACING = 2.5  # each budget has this many times fewer bits than the one before
EPISODES, MOST_EPISODES = 128, 512  # to choose on, and to report on
TUNED_POINTS, TUNING_SHARE, MOST_TUNING_FRAMES = 4, 0.25, 100_000
CLOSE = 0.05  # a point that has lost less than this share of the gain is not fine-tuned
COLUMNS = ("bits_per_step", "return", "return_low", "return_high", "success", "send_rate")
Point = dict[str, Any]


class FrontierFolder(Folder):
    def __init__(self, path: File) -> None:
        self.path = Path(path)
        self.marker = self.path / "frontier.csv"


def frontier(
    folder: File,
    *settings: Mapping[str, Any],
    out: File,
    device: str = "cpu",
    recipe: Any = None,
    task: Any = None,
    quiet: bool = False,
) -> list[Point]:
    """Find a run's best return at each of a range of bit budgets: `commrl frontier`.

    Codings and send rates are tried on the trained team as it is. The best for each budget is
    kept, and fine-tuned if that helps.

    Args:
        folder: A run folder.
        *settings: As in `api.load`.
        out: A new or empty folder. It gets a run for each point, `frontier.csv` and a plot.
        device: Where to train and play.
        recipe: As in `api.load`.
        task: As in `api.load`.
        quiet: Show no progress.

    Returns:
        The rows of `frontier.csv`, from the fewest `bits_per_step` to the most.
    """
    source, target = RunFolder(folder), FrontierFolder(out)
    config, found = api.open_run(source, recipe, task, {"device": device}, *settings)
    if not target.is_free():
        raise InputError(f"{target.path} is already in use; choose another --out")
    own = api.scores(source, config, found, given_names(*settings), EPISODES)
    if not own["bits_per_step"]:
        raise InputError(f"the team in {source.path} sends nothing, so it has no frontier")
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
    with target.locked(), tempfile.TemporaryDirectory(dir=target.path, prefix=".") as scratch:
        trials = _Trials(source, config, found, Path(scratch), console)
        tried = [
            point
            for coding in _codings(config, found)
            for gate in _gates(config, own["send_rate"])
            if (point := trials.run(coding | gate, frames=0))
        ]
        scores = [point["chosen_on"] for point in tried]
        kept, close = _best_by_budget(tried), max(scores) - CLOSE * (max(scores) - min(scores))
        frames = min(math.ceil(TUNING_SHARE * config.frames), MOST_TUNING_FRAMES)
        for point in [point for point in kept if point["chosen_on"] < close][:TUNED_POINTS]:
            tuned = trials.run(point["settings"], frames)
            if tuned and tuned["chosen_on"] > point["chosen_on"]:
                kept[kept.index(point)] = tuned
        best = [
            x
            for at, x in enumerate(kept)
            if not at or all(x["chosen_on"] >= y["chosen_on"] for y in kept[at:])
        ]
        points = [trials.published(point, target.path) for point in best]
        _write(points, config, target)
    return points


def _codings(config: Config, recipe: Recipe) -> Iterator[dict[str, Any]]:
    """The run's own, and then ever smaller packets, down to one bit."""
    policy, env = assemble(config, recipe.parts, packets=True)
    with closing(env):
        size = next(part for part in policy.modules() if isinstance(part, Pack)).layout.size
    unset: dict[str, Any] = {f"channel.{name}": None for name in CODINGS}
    yield {}
    for count in sorted({size, max(2, size // 2), 8, 4, 2}, reverse=True):
        if count <= size:
            yield unset | {"channel.bytes": count}
    yield from (unset | {"channel.codebook": bits} for bits in (8, 5, 3, 1))


def _gates(config: Config, rate: float) -> Iterator[dict[str, Any]]:
    """The run's own gate, and then lower send rates. An open gate becomes a random one."""
    kind = {"gate.kind": "random"} if config.gate.kind == "open" else {}
    unset = dict.fromkeys(["gate.bits", "gate.threshold"])
    for share in RATES:
        yield {} if share == 1 else kind | unset | {"gate.rate": round(share * rate, 3)}


def _best_by_budget(tried: list[Point]) -> list[Point]:
    """From the most bits to the fewest. A point may serve several budgets."""
    sending = [point for point in tried if point["bits_per_step"]]
    budget, kept = max(point["bits_per_step"] for point in sending), []
    while within := [point for point in sending if point["bits_per_step"] <= budget]:
        kept.append(max(within, key=lambda point: (point["chosen_on"], -point["bits_per_step"])))
        budget = min(budget, 1.25 * kept[-1]["bits_per_step"]) / SPACING
    whole = max(sending, key=lambda point: point["bits_per_step"])
    return kept if whole in kept else [whole, *kept]


class _TrialFolder(RunFolder):
    """A trial is evaluated once, so it has no curve, and a plot would be a third of its time."""

    plots = False


class _Trials:
    """Runs trials, each of which starts from the source's team."""

    def __init__(
        self, source: RunFolder, config: Config, recipe: Recipe, scratch: Path, console: Console
    ) -> None:
        self._recipe, self._scratch, self._console = recipe, scratch, console
        self._count, self._episodes = 0, min(config.eval.episodes, MOST_EPISODES)
        brief = {"eval.points": 1, "eval.episodes": min(self._episodes, EPISODES)}
        start = {"init": str(source.path), "train.schedule_frames": None, "train.compile": False}
        self._config = override(config, brief | start | {"eval.greedy": source.read_mode()})

    def run(self, settings: dict[str, Any], frames: int) -> Point | None:
        """None if the method cannot take these settings. With no `frames`, no weight changes."""
        self._count += 1
        run = _TrialFolder(self._scratch / str(self._count))
        # The first collection of a run that starts from a team has a learning rate of 0.
        batch = {} if frames else {"train.envs": 8}
        try:
            config = override(self._config.with_budget(frames or 1), settings | batch)
            summary = api.start(config, self._recipe, run, given=given_names(settings), quiet=True)
        except InputError:
            if not settings:
                raise
            return None
        self._console.print(
            f"{summary['bits_per_step']:>10.4g} bits a step: return {summary['return']:.3f}  "
            f"{_described(settings)}{', fine-tuned' if frames else ''}",
            soft_wrap=True,
        )
        point = {"settings": settings, "run": run, "config": config, "frames": frames}
        return point | {
            "bits_per_step": summary["bits_per_step"],
            "chosen_on": judged_return(summary),
        }

    def published(self, point: Point, out: Path) -> Point:
        """Move a point to `out`, scored on new episodes: its score from selection is biased."""
        run, config = point["run"], point["config"]
        scores = api.scores(
            run, config, self._recipe, episodes=self._episodes, seed=config.seed ^ 1
        )
        name = f"point-{run.path.name}"
        shutil.move(run.path, out / name)
        low, high = scores["return_interval"] or (None, None)
        figures = scores | {"return_low": low, "return_high": high}
        described = {"settings": _described(point["settings"]), "tuned_frames": point["frames"]}
        return {column: figures[column] for column in COLUMNS} | described | {"folder": name}


def _described(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{k}={v}" for k, v in settings.items() if v is not None) or "as trained"


def _write(points: list[Point], config: Config, target: FrontierFolder) -> None:
    points.sort(key=lambda point: point["bits_per_step"])
    bits, earned, low, high = ([point[name] for point in points] for name in COLUMNS[:4])
    with mpl.rc_context(plotting.STYLE):
        figure = Figure(figsize=(5, 3.2), layout="constrained")
        title = f"{config.method} on {config.task}"
        axes = figure.add_subplot(
            xscale="log", xlabel="bits per step", ylabel="return", title=title
        )
        axes.plot(bits, earned, "o-")
        if None not in low:
            axes.fill_between(bits, low, high, alpha=0.2, linewidth=0)
        files = {target.path / f"frontier.{kind}": x for kind, x in plotting.saved(figure).items()}
    table = as_csv([list(points[0]), *(list(point.values()) for point in points)])
    write_together(files | {target.marker: table.encode()})
