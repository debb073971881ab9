"""The files of a study."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from commrl.core.errors import InputError
from commrl.pipelines.files import Folder, read_json, write_json

FORMAT = 1
STRESS = "stress.json"  # in a run's folder: scores by the change that they were measured under
UNSTRESSED = "none"


def stress_name(setting: str, value: Any) -> str:
    return f"{setting}={value}"


def current_stress(run: Path, frames: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The scores under stress that were measured on the checkpoint at these `frames`."""
    # Format 1 did not record them, so its scores hold only if the run was never extended.
    assumed = frames if settings["train.schedule_frames"] in (settings["frames"], None) else None
    measured = read_json(run / STRESS).items()
    return {name: x for name, x in measured if x.get("frames", assumed) == frames}


def variants_of(name: str, labels: Iterable[str]) -> list[str]:
    """The label `name`, or if there is none, those that a grid made of it."""
    found = [label for label in labels if f"{label} ".startswith(f"{name} ")]
    return [name] if name in found else [x for x in found if "=" in x[len(name) :].split()[0]]


class StudyFolder(Folder):
    """`study.json` lists the runs under `runs/`. A failed run has its error beside its folder."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest = self.marker = self.path / "study.json"

    def error_file(self, run: str) -> Path:
        return self.path / f"{run}.error.txt"

    def write_manifest(
        self, runs: list[dict[str, Any]], baseline: str | None, /, **report: Any
    ) -> None:
        record = {"format": FORMAT, "baseline": baseline, "report": report, "runs": runs}
        write_json(self.manifest, record)

    def read_manifest(self) -> dict[str, Any]:
        record = read_json(self.manifest)
        if not isinstance(record.get("format"), int) or "runs" not in record:
            raise InputError(f"{self.manifest} is damaged or is not commrl's")
        if record["format"] > FORMAT:
            raise InputError(f"{self.manifest} has format {record['format']}; upgrade commrl")
        return record
