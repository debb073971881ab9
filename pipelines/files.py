"""What all stored things share: one writer for a folder, and files replaced whole or not at all."""

import csv
import hashlib
import io
import json
import math
import os
import platform
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from commrl.core.errors import InputError, say_once

_LOCK, _PARTIAL = ".lock", ".partial"


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("commrl", "torch", "torchrl", "tensordict")}
    return packages | {"python": platform.python_version()}


class Folder:
    """A folder that one command fills, starting with its `marker` file."""

    path: Path
    marker: Path
    unfinished: tuple[str, ...] = ()  # entries that the same command can go on from

    def is_free(self) -> bool:
        """True unless the path holds anything but what a command killed at its start leaves."""
        if not self.path.is_dir():
            return not self.path.exists()
        leftovers = {_LOCK, self.marker.name + _PARTIAL, *self.unfinished}
        return all(entry.name in leftovers for entry in self.path.iterdir())

    def clear(self, keep_empty: bool) -> None:
        """Undo a command that found the folder free, and so wrote all that is in it."""
        for entry in list(self.path.iterdir()) if self.path.is_dir() else ():
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        if not keep_empty and self.path.is_dir():
            self.path.rmdir()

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


class Outputs:
    """Files whose names start with `prefix`, which a command writes anew each time.

    A record of their digests keeps it from replacing a file that a user wrote or edited.
    """

    def __init__(self, folder: Path, prefix: str) -> None:
        self.folder, self.record = folder, folder / f".{prefix}.json"
        self._prefix = prefix

    def replace(self, files: Mapping[str, bytes], also_ours: Collection[str] = ()) -> None:
        """Write `files`, and remove what is left of the last ones."""
        known, paths = read_json(self.record), self.folder.glob(f"{self._prefix}*")
        there = {path.name: _digest(path.read_bytes()) for path in paths if path.is_file()}
        ours = {k: x for k, x in there.items() if k in also_ours or x in known.get(k, ())}
        if theirs := [k for k in files if (self.folder / k).exists() and k not in ours]:
            raise InputError(
                f"{self.folder / theirs[-1]} was not written by commrl, or has been edited. Move "
                "it, and run this again; nothing has been changed."
            )
        # The record is written first, with old and new digests, so an interrupted write can repeat.
        record = {name: [digest] for name, digest in ours.items()}
        for name, content in files.items():
            record[name] = [*record.get(name, []), _digest(content)]
        self.folder.mkdir(parents=True, exist_ok=True)
        write_together(
            {self.record: as_json(record)} | {self.folder / k: x for k, x in files.items()}
        )
        for name in ours.keys() - files.keys():
            (self.folder / name).unlink()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    """A record that commrl wrote, or {} if it has not yet."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged or is not commrl's ({error})") from None


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    write_together({path: as_json(record)})


def as_json(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, indent=2).encode() + b"\n"


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Replace no file until all are on the disk, and then each in order."""
    with ExitStack() as stack:
        for path, content in reversed(list(contents.items())):
            file = stack.enter_context(replacing(path))
            file.write(content)
            file.flush()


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
    except OSError as error:
        if error.filename in (None, str(partial)):  # a full disk names no file
            raise type(error)(error.errno, error.strerror or str(error), str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def unless_held_open() -> Iterator[None]:
    """Windows cannot replace a file that a spreadsheet has open. That must not end a run."""
    try:
        yield
    except PermissionError as error:
        say_once(
            f"{error.filename} cannot be replaced, perhaps because another program has it open. "
            "It is tried again each time, and by `commrl resume` once the run has finished."
        )


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet would run these as formulas
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if value is None or math.isnan(value) else value
