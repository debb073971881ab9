"""How an author steers a report: flags, or a `[report]` table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from commrl.core.errors import InputError
from commrl.core.settings import Settings, override, setting


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Settings):
    """What a report shows and compares. Each field is also a flag of `commrl report`."""

    baseline: str | None = setting(None, "what to compare with; none: the study's, or silent")
    methods: Any = setting((), "those to show, in order")
    tasks: Any = setting((), "those to show, in order")
    rename: Any = setting(None, "new names of methods and tasks, by their old ones")
    metric: str | None = setting(None, "any logged figure; none: the return")
    best: Literal["usual", "highest", "lowest"] = setting(
        "usual", "which end of the metric is good"
    )
    choose_on: Any = setting(
        (), "seeds that pick each method's best setting, and are then left out"
    )
    correction: Literal["holm", "none"] = setting("holm", "of verdicts, for their number")
    width: float = setting(3.25, "of figures, in inches; by default a column of two", 2, 20)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, kind in {"methods": str, "tasks": str, "choose_on": int}.items():
            given = getattr(self, name)
            if not (isinstance(given, list | tuple) and all(type(x) is kind for x in given)):
                wanted = "names" if kind is str else "seeds"
                raise InputError(f"report.{name} must be a list of {wanted}, got {given!r}")
        names = self.rename or {}
        if not (isinstance(names, Mapping) and all(isinstance(x, str) for x in names.values())):
            raise InputError(f'report.rename must read like {{ "old" = "new" }}, got {names!r}')


def read_options(*layers: Mapping[str, Any]) -> ReportOptions:
    """Later layers win, and None leaves a value as it was."""
    given = {f"report.{k}": x for layer in layers for k, x in layer.items() if x is not None}
    return override(ReportOptions(), given, "report.")


def report_table(content: Mapping[str, Any]) -> dict[str, Any]:
    """The `[report]` table of a study's file, or of any other TOML file."""
    if not isinstance(table := content.get("report", {}), dict):
        raise InputError(f"report must be a table, got {table!r}")
    return table
