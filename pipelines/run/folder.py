"""The files of a run."""

import ast
import csv
import hashlib
import io
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from commrl.core.errors import InputError
from commrl.core.settings import as_record, flatten, override
from commrl.envs.outside import finding, options
from commrl.pipelines.config import Config, names
from commrl.pipelines.config.resolve import read_small, untuned
from commrl.pipelines.files import Folder, as_json, replacing, versions, write_json, write_together
from commrl.pipelines.run import archive

FORMAT = 2
_LISTS = ("return_interval", "agent_returns")

# Weights that older checkpoints hold under another name: a pattern, and its replacement. A user's
# own part may well have a `drive`, so that name changes only in runs of built-in methods.
_RENAMED = {r"\.eyes(?=\.layers\.\d\.(weight|bias)$)": ".convolutions"}
_RENAMED_IF_BUILT_IN = {r"\.drive(?=\.)": ".project"}


class RunFolder(Folder):
    """The files of the run stored at `path`. Reading them runs no code that they hold or name.

    Attributes:
        config: The path of `config.json`, with every setting.
        metrics: The path of `metrics.csv`, with a row for each evaluation.
        summary: The path of `summary.json`, with the last evaluation.
        checkpoint: The path of `checkpoint/state.npz`.
        plots: Whether a run draws `curves.png` here.
    """

    plots = True

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.marker = self.path / "config.json"
        self.recipe = self.path / "recipe.py"
        self.metrics = self.path / "metrics.csv"
        self.summary = self.path / "summary.json"
        self.curves = self.path / "curves.png"
        self.analysis = self.path / "analysis" / "analysis.json"
        self.checkpoint = self.path / "checkpoint" / "state.npz"

    def require_free(self) -> None:
        """Raise an `InputError` unless a new run can be stored here."""
        if not self.is_free():
            hint = ", or continue that run with `commrl resume`" if self.config.exists() else ""
            raise InputError(f"{self.path} is already in use; choose another --out{hint}")

    def write_config(
        self, config: Config, recipe: str | None, summary: Mapping[str, Any] | None = None
    ) -> None:
        """Write `config.json` and any `summary`. Both files change, or neither does."""
        record = {"format": FORMAT, "recipe": recipe, "settings": as_record(config)}
        files = {self.summary: as_json(summary)} if summary else {}
        write_together(files | {self.config: as_json(record | {"versions": versions()})})

    def read_config(self) -> tuple[Config, str | None]:
        """The run's settings, and the file name of the user's recipe if it had one."""
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.config.name}")
        try:
            record = json.loads(read_small(self.config))
            return config_from(stored_settings(record)), record["recipe"]
        except InputError as error:
            raise InputError(f"cannot open {self.config}: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{self.config} is damaged or is not commrl's ({error!r})") from None

    def keep_recipe(self, file: Path) -> None:
        """Copy the user's recipe into the folder, unless it has a copy."""
        if not self.recipe.exists():
            with replacing(self.recipe) as copy:
                copy.write(file.read_bytes())

    def require_recipe(self, file: Path) -> None:
        """Refuse code other than the run's: old weights would score wrongly with no error."""
        if self.recipe.is_file() and file.is_file() and code_of(file) != code_of(self.recipe):
            raise InputError(
                f"{file} is not the code that {self.path} was made with. If you trust the run, "
                f"name its copy, {self.recipe}; or replace that copy to use the new code."
            )

    def write_checkpoint(self, state: Mapping[str, Any]) -> None:
        """Replace the checkpoint in one rename, with nested tensors, numbers and text."""
        self.checkpoint.parent.mkdir(exist_ok=True)
        with replacing(self.checkpoint) as file:
            archive.write(file, state)

    def read_checkpoint(self, only: Collection[str] | None = None) -> dict[str, Any]:
        """The checkpoint's entries, or `only` some such as "policy", on the CPU."""
        if not self.checkpoint.is_file():
            raise InputError(f"{self.path} has no checkpoint")
        state = archive.read(self.checkpoint, only)
        history = state.get("history")
        settled = history.get("settled") if isinstance(history, dict) else None
        for weights in (state.get("policy"), state.get("loss"), settled):
            if isinstance(weights, dict):
                self._rename_old_weights(weights)
        return state

    def _rename_old_weights(self, weights: dict[str, Any]) -> None:
        for pattern, replacement in (_RENAMED | _RENAMED_IF_BUILT_IN).items():
            old = [name for name in weights if re.search(pattern, str(name))]
            if old and (pattern in _RENAMED or self.read_config()[1] is None):
                for name in old:
                    weights[re.sub(pattern, replacement, name)] = weights.pop(name)

    def read_mode(self) -> bool:
        """Whether the run's latest evaluation took the likeliest action."""
        rows = self.read_checkpoint(["history"])["history"]["rows"]
        return rows[-1]["greedy"] if rows and "greedy" in rows[-1] else self.read_config()[0].greedy

    def write_metrics(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Replace `metrics.csv` with these rows."""
        rows = list(map(as_numbers, rows))
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
        with replacing(self.metrics) as file:
            file.write(text.getvalue().encode())

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Replace `summary.json`."""
        write_json(self.summary, summary)


def stored_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a `config.json` of any format, by today's dotted names."""
    if record["format"] > FORMAT:
        raise InputError(f"it has format {record['format']}; upgrade commrl to open it")
    settings = dict(record["settings"])
    if record["format"] == 1:
        settings["pg"] = settings["pg"] | {"gate_entropy": 0.0}
        if finding.is_outside(settings["task"]):
            settings["env"] = options.from_format_1(settings["env"])
    return flatten(settings)


def config_from(settings: Mapping[str, Any]) -> Config:
    """A `Config` from stored values of every setting, ignoring the current tuned defaults."""
    rest = flatten(settings)
    return override(untuned({name: rest.pop(name) for name in names.IDENTITY}), rest)


def as_numbers(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row for a table or a logger: the interval has two columns, and a missing figure is None."""
    low, high = row.get("return_interval") or (None, None)
    numbers = {k: int(v) if isinstance(v, bool) else v for k, v in row.items()}
    numbers = {name: x for name, x in numbers.items() if name not in _LISTS}
    return numbers | {"return_low": low, "return_high": high}


def code_of(recipe: Path) -> str:
    """A digest that comments and layout do not change. The file is parsed, and never run."""
    try:
        return hashlib.sha256(ast.dump(ast.parse(read_small(recipe))).encode()).hexdigest()[:8]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{recipe} is not valid Python: {error}") from None
