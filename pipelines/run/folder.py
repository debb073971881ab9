"""The files of a run. Each is replaced whole or not at all."""

import csv
import io
import json
import os
import platform
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from commrl.core.errors import InputError
from commrl.core.settings import flatten, override
from commrl.pipelines.config import Config
from commrl.pipelines.config.resolve import read_small, untuned
from commrl.pipelines.run import archive

FORMAT = 1
_LOCK, _PARTIAL = ".lock", ".partial"


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("commrl", "torch", "torchrl", "tensordict")}
    return packages | {"python": platform.python_version()}


class Folder:
    """A folder that one command fills, starting with its `marker` file."""

    path: Path
    marker: Path

    def is_free(self) -> bool:
        """True unless the path holds anything but what a command killed at its start leaves."""
        if not self.path.is_dir():
            return not self.path.exists()
        leftovers = {_LOCK, self.marker.name + _PARTIAL}
        return all(entry.name in leftovers for entry in self.path.iterdir())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The lock ends with the process, however it dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another process is writing to {self.path}") from None
        try:
            yield
        finally:
            lock.release()


class RunFolder(Folder):
    """Where one run is stored. Reading it runs nothing that it holds or names."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.marker = self.path / "config.json"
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


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, and take its place only once the bytes are on the disk."""
    partial = path.with_name(path.name + _PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
