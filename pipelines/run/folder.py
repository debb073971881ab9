"""The files of a run."""

import ast
import csv
import hashlib
import io
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from commrl.core.errors import InputError
from commrl.core.settings import flatten, override
from commrl.pipelines.config import Config
from commrl.pipelines.config.resolve import read_small, untuned
from commrl.pipelines.files import Folder, replacing, versions, write_json
from commrl.pipelines.run import archive

FORMAT = 1


class RunFolder(Folder):
    """Where one run is stored. Reading it runs nothing that it holds or names."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.marker = self.path / "config.json"
        self.recipe = self.path / "recipe.py"
        self.metrics = self.path / "metrics.csv"
        self.summary = self.path / "summary.json"
        self.curves = self.path / "curves.png"
        self.checkpoint = self.path / "checkpoint" / "state.npz"

    def require_free(self) -> None:
        if not self.is_free():
            hint = ", or continue that run with `commrl resume`" if self.config.exists() else ""
            raise InputError(f"{self.path} is already in use; choose another --out{hint}")

    def write_config(self, config: Config, recipe: str | None) -> None:
        record = {"format": FORMAT, "recipe": recipe, "settings": asdict(config)}
        write_json(self.config, record | {"versions": versions()})

    def read_config(self) -> tuple[Config, str | None]:
        """The run's settings, and the file name of the user's recipe if it had one."""
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.config.name}")
        try:
            record = json.loads(read_small(self.config))
            if record["format"] > FORMAT:
                raise InputError(f"it has format {record['format']}; upgrade commrl to open it")
            settings = flatten(record["settings"])
            identity = {
                name: settings.pop(name) for name in ("method", "task", "learner", "preset")
            }
            return override(untuned(identity), settings), record["recipe"]
        except InputError as error:
            raise InputError(f"cannot open {self.config}: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{self.config} is damaged or is not commrl's ({error!r})") from None

    def keep_recipe(self, file: Path) -> None:
        if not self.recipe.exists():
            with replacing(self.recipe) as copy:
                copy.write(file.read_bytes())

    def require_recipe(self, file: Path) -> None:
        """Old weights under new code would give wrong scores with no error."""
        if self.recipe.is_file() and file.is_file() and code_of(file) != code_of(self.recipe):
            raise InputError(
                f"{file} is not the code that {self.path} was made with. If you trust the run, "
                f"name its copy, {self.recipe}; or replace that copy to use the new code."
            )

    def write_checkpoint(self, state: Mapping[str, Any]) -> None:
        self.checkpoint.parent.mkdir(exist_ok=True)
        with replacing(self.checkpoint) as file:
            archive.write(file, state)

    def read_checkpoint(self, only: Collection[str] | None = None) -> dict[str, Any]:
        if not self.checkpoint.is_file():
            raise InputError(f"{self.path} has no checkpoint")
        return archive.read(self.checkpoint, only)

    def write_metrics(self, rows: Sequence[Mapping[str, float]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
        with replacing(self.metrics) as file:
            file.write(text.getvalue().encode())

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_json(self.summary, summary)


def code_of(recipe: Path) -> str:
    """A digest that comments and layout do not change. The file is parsed, and never run."""
    try:
        return hashlib.sha256(ast.dump(ast.parse(read_small(recipe))).encode()).hexdigest()[:8]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{recipe} is not valid Python: {error}") from None
