"""What all stored things share: one writer for a folder, and files replaced whole or not at all."""

import json
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from commrl.core.errors import InputError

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


def read_json(path: Path) -> dict[str, Any]:
    """A record that commrl wrote, or {} if it has not yet."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged or is not commrl's ({error})") from None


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
