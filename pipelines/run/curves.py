"""A run's learning curves."""

import math
from collections.abc import Mapping, Sequence
from typing import IO, Any

PANELS = {
    "return": "return",
    "success": "success",
    "length": "episode length",
    "completed": "cars completed",
    "send_rate": "send rate",
    "bits_per_step": "bits per step",
    "importance": "mean importance",
    "true_reports": "share of true reports",
}


def draw(file: IO[bytes], rows: Sequence[Mapping[str, Any]], title: str) -> None:
    """Write a PNG with one panel per figure that the run has."""
    # Imported here because it is slow, and `eval` and `list` never draw.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels = {
        label: {"evaluation": name, "training": f"train/{name}"}
        for name, label in PANELS.items()
        if rows[-1].get(name) is not None
    }
    if agents := [name for name in rows[-1] if name.startswith("synchrony/")]:
        panels["synchrony"] = {name.replace("synchrony/", "agent "): name for name in agents}
    height = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(12, 3 * height + 0.5))
    figure.subplots_adjust(0.06, 0.09, 0.98, 0.88, wspace=0.25, hspace=0.45)
    figure.suptitle(title)
    frames = [row["frames"] for row in rows]
    for index, (label, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(height, 3, index + 1, title=label, xlabel="frames")
        for legend, name in lines.items():
            values = [math.nan if row.get(name) is None else row[name] for row in rows]
            axes.plot(frames, values, ".-", label=legend)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        if index == 0 or (label == "synchrony" and len(lines) <= 5):
            axes.legend()
    figure.savefig(file, format="png", dpi=90)
