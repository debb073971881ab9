"""The docs' tables of studies, from the per-seed files in docs/data.

python benchmarks/claims.py [DIR]

It rebuilds those tables and one figure. Given DIR, it first rewrites those files from the
studies that `commrl reproduce NAME --out DIR/NAME` left there, and from examples/gates.toml's
sweep in DIR/gates.
"""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from commrl.pipelines.report.results import read_results
from commrl.pipelines.statistics import Estimate, mean_interval
from commrl.recipes.papers import STUDIES

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ("results.md", "methods.md", "immac.md", "gin.md")
ALL_STUDIES = STUDIES | {"gates": DOCS.parent / "examples" / "gates.toml"}
SCORES, CURVES = ("return", "success", "send_rate"), ("true_reports", "synchrony")
FIVE = "combat/5m_vs_6m"
# The GIN paper's Table 1. Its scale is not ours, so only its order is a claim.
GIN_METHODS = ("silent", "commnet", "ic3net", "gin", "curious-gin")
GIN_PAPER = {
    "predator-prey/easy-competitive": (-4.97, -4.30, -2.44, -2.34, -2.61),
    "predator-prey/hard-competitive": (-1.92, -1.54, -1.03, -0.69, -1.04),
    "traffic-junction/easy": (-22.32, -6.86, -4.35, -5.39, -3.93),
    "traffic-junction/medium": (-47.91, -26.63, -17.54, -13.30, -12.83),
    "traffic-junction/hard": (-819.97, -463.91, -216.31, -195.29, -132.60),
}
IMMAC_GATE = {1: 70.7, 0.565: 76.5, 0.448: 77.8, 0: 58.2}  # the paper's wins by send rate
STRESS = ("channel.loss=0.5", "channel.loss=1", "own.prune=0.8")

Table = list[list[str]]


def collect(study: str, folder: Path) -> None:
    runs, curves = [], []
    for task, group in read_results(folder).groups.items():
        for method, seeds in group.items():
            for seed, run in seeds.items():
                named = {"task": task, "method": method, "seed": seed}
                paid = [curve for name, curve in run.curves.items() if "synchrony/" in name]
                last_scores = {name: run.scores[name] for name in SCORES}
                last = {"synchrony": paid[-1][-1] if paid else ""}
                if study == "methods":
                    last["bits_per_step"] = run.scores["bits_per_step"]
                    last |= {x: run.stress.get(x, {}).get("return", "") for x in ("none", *STRESS)}
                runs.append(named | {"frames": run.settings["frames"]} | last_scores | last)
                if paid:
                    open_gates = run.curves.get("honest_send_rate", run.curves["true_reports"])
                    for frames, *point in zip(
                        run.curves["frames"], open_gates, paid[-1], strict=True
                    ):
                        curves.append(
                            named | {"frames": int(frames)} | dict(zip(CURVES, point, strict=True))
                        )
    for name, rows in {
        study: runs,
        f"{study}-curves": curves * (study in ("gin", "gin-adversary")),
    }.items():
        if rows:
            with (DOCS / "data" / f"{name}.csv").open("w", newline="") as file:
                writer = csv.writer(file, lineterminator="\n")
                writer.writerows([rows[0], *(map(_short, row.values()) for row in rows)])


def _short(value: Any) -> Any:
    return f"{value:.5g}" if isinstance(value, float) else value


def read(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((DOCS / "data" / f"{name}.csv").read_text().splitlines()))


def distinct(rows: Iterable[dict[str, str]], column: str) -> list[str]:
    return list(dict.fromkeys(row[column] for row in rows))


def by_wins(task: str) -> bool:
    """A battle is scored by return only while no run wins one in ten."""
    wins = [float(row["success"]) for row in read("immac") if row["task"] == task]
    return task.startswith("combat/") and max(wins) >= 0.1


def seeds(study: str, task: str, method: str, score: str | None = None) -> np.ndarray:
    """In order of seed. Success is in wins per hundred."""
    score = score or ("success" if by_wins(task) else "return")
    rows = [row for row in read(study) if (row["task"], row["method"]) == (task, method)]
    values = [float(row[score] or "nan") for row in sorted(rows, key=lambda row: row["seed"])]
    return np.array(values) * (100 if score == "success" else 1)


def shown(values: np.ndarray, task: str, sign: str = "") -> str:
    digits = 0 if by_wins(task) else 2 if np.abs(values).max() > 0.5 else 3
    value, low, high = (round(float(x), digits) + 0.0 for x in mean_interval(values))
    return f"{value:{sign}.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def judged(gains: np.ndarray, task: str, claimed: float = 1) -> str:
    """Paired differences, and whether they have the `claimed` sign."""
    found: Estimate = mean_interval(np.sign(claimed) * gains)
    verdict = (
        "**holds**" if found.low > 0 else "**does not hold**" if found.high <= 0 else "undecided"
    )
    return f"{shown(gains, task, '+')}{'†' * (claimed < 0)}, {verdict}"


def scores(study: str) -> Table:
    runs = read(study)
    methods = distinct(runs, "method")
    table = [["", "Frames", "Score", *(f"`{method}`" for method in methods)]]
    for task, frames in {row["task"]: int(row["frames"]) for row in runs}.items():
        cells = [shown(seeds(study, task, method), task) for method in methods]
        table.append([f"`{task}`", f"{frames:,}", "wins" if by_wins(task) else "return", *cells])
    return table


def differences(study: str, pairs: Sequence[tuple[str, str]]) -> Table:
    """The claims that one method beats another, on each task."""
    table = [["", *(f"`{first}` minus `{second}`" for first, second in pairs)]]
    for task in distinct(read(study), "task"):
        paper = dict(zip(GIN_METHODS, GIN_PAPER[task], strict=True)) if study == "gin" else None
        table.append([f"`{task}`"])
        for first, second in pairs:
            gains = seeds(study, task, first) - seeds(study, task, second)
            table[-1].append(judged(gains, task, paper[first] - paper[second] if paper else 1))
    return table


def gate() -> Table:
    table = [["", "Send rate", "Wins", "The paper's"]]
    paper = {f"immac gate.rate={rate}": str(wins) for rate, wins in IMMAC_GATE.items()}
    for method in distinct(read("immac-gate"), "method"):
        rate, wins = (
            seeds("immac-gate", FIVE, method, score) for score in ("send_rate", "success")
        )
        table.append(
            [f"`{method}`", f"{rate.mean():.2f}", shown(wins, FIVE), paper.get(method, "")]
        )
    return table


def gate_claims() -> Table:
    wins = {
        name: seeds("immac-gate", FIVE, name) for name in distinct(read("immac-gate"), "method")
    }
    always, often, gated, never = (wins[f"immac gate.rate={rate}"] for rate in IMMAC_GATE)
    claims = {
        "sending on 56% of steps beats always sending": often - always,
        "sending on 45% beats always sending": gated - always,
        "always sending beats never sending": always - never,
        "attention by importance beats a plain mean": gated - wins["plain mean"],
        "the novelty gate beats a random one": gated - wins["random gate"],
        "a gate harms TarMAC": seeds("immac", FIVE, "tarmac") - wins["gated tarmac"],
    }
    return [["Claim", "Wins gained"], *([name, judged(x, FIVE)] for name, x in claims.items())]


def adversary() -> Table:
    study, columns = "gin-adversary", ("return", "send_rate", "synchrony")
    (task,), table = (
        distinct(read(study), "task"),
        [["", "Honest return", "Honest send rate", "The liar's synchrony"]],
    )
    for method in distinct(read(study), "method"):
        cells = [seeds(study, task, method, score) for score in columns]
        table.append([f"`{method}`", *("" if np.isnan(x).any() else shown(x, task) for x in cells)])
    gin, ic3net = (
        [seeds(study, task, f"{method} liars.kind=learned", score) for score in columns]
        for method in ("gin", "ic3net")
    )
    gains = [judged(gin[i] - ic3net[i], task) for i in range(2)]
    return [
        *table,
        ["`gin` minus `ic3net`; and GIN's liar alone", *gains, judged(gin[2], task, -1)],
    ]


def ablation(study: str, *beside: str) -> Table:
    """Its rows, under those of the main study that they explain."""
    runs, table = read(f"{study}-ablation"), [["", "Score", "Send rate"]]
    (task,), ablated = distinct(runs, "task"), distinct(runs, "method")
    for name, methods in {study: beside, f"{study}-ablation": ablated}.items():
        for method in methods:
            rate = seeds(name, task, method, "send_rate").mean()
            table.append([f"`{method}`", shown(seeds(name, task, method), task), f"{rate:.2f}"])
    return table


def junction() -> Table:
    (task,), table = distinct(read("gin-ablation"), "task"), [["", "Return", "Success, %"]]
    found = {
        name: [seeds("gin-ablation", task, name, score) for score in ("return", "success")]
        for name in ("ic3net", "gin")
    }
    found["gin` minus `ic3net"] = list(np.subtract(found["gin"], found["ic3net"]))
    return table + [[f"`{name}`", *(shown(x, task) for x in row)] for name, row in found.items()]


def presets() -> Table:
    table = [["", "Task", "Frames", "Default", "`--preset paper`", "The default is better"]]
    for method in ("immac", "gin"):
        study = f"{method}-preset"
        for task, frames in {row["task"]: int(row["frames"]) for row in read(study)}.items():
            tuned, paper = (seeds(study, task, f"{method} preset={p}") for p in ("tuned", "paper"))
            cells = [shown(tuned, task), shown(paper, task), judged(tuned - paper, task)]
            table.append([f"`{method}`", f"`{task}`", f"{frames:,}", *cells])
    return table


def all_methods() -> Table:
    tasks, names = (distinct(read("methods"), column) for column in ("task", "method"))
    table = [["", *(f"`{task}`" for task in tasks)]]
    for method in names:
        cells = []
        for task in tasks:
            value, low, high = mean_interval(seeds("methods", task, method, "return"))
            bits = seeds("methods", task, method, "bits_per_step").mean()
            cells.append(f"{value:.2f} ± {(high - low) / 2:.2f}; {bits:,.0f}")
        table.append([f"`{method}`", *cells])
    return table


def stressed() -> Table:
    table = [["", "Task", "As trained", "Half lost", "All lost", "80% pruned"]]
    for method in ("ndq", "maic", "masia", "tmc", "magic", "dial"):
        for task in ("beacon", "sensor", "hallway")[: 3 if method in ("ndq", "maic") else 1]:
            rows = [x for x in read("methods") if (x["task"], x["method"]) == (task, method)]
            columns = ([float(x[name]) for x in rows if x[name]] for name in ("none", *STRESS))
            cells = [f"{np.mean(values):.2f}" if values else "" for values in columns]
            table.append([f"`{method}`", f"`{task}`", *cells])
    return table


def news() -> Table:
    """IMMAC's gate against a random one, and the share that it keeps of always sending's gain."""
    table = [["", "Silent", "Always", "Rate", "News", "Random", "News minus random", "Gain kept"]]
    for task in distinct(read("gates"), "task"):
        silent, always = (seeds("gates", task, name).mean() for name in ("silent", "always"))
        for rate in (0.1, 0.3):
            names = [f"{gate} gate.rate={rate}" for gate in ("news", "random")]
            ours, chance = (seeds("gates", task, name) for name in names)
            sent = (seeds("gates", task, name, "send_rate").mean() for name in names)
            cells = [
                f"{x.mean():.2f} at {y:.3f}" for x, y in zip((ours, chance), sent, strict=True)
            ]
            kept = f"{(ours.mean() - silent) / (always - silent):.0%}"
            ends = [f"`{task}`", f"{silent:.2f}", f"{always:.2f}"] if rate == 0.1 else [""] * 3
            table.append([*ends, str(rate), *cells, judged(ours - chance, task), kept])
    return table


def pages() -> dict[str, str]:
    """Each of `PAGES`, with the table under each `<!-- NAME -->` made anew."""
    both = [("immac-tarmac", "tarmac"), ("immac-tarmac", "immac")]
    tables = {
        "immac": scores("immac"),
        "immac_claims": differences("immac", [("tarmac", "silent"), ("immac", "silent"), *both]),
        "immac_ablation": ablation("immac", "tarmac", "immac-tarmac"),
        "gin_ablation": junction(),
        "gin": scores("gin"),
        "gin_claims": differences("gin", list(zip(GIN_METHODS[1:], GIN_METHODS, strict=False))),
    } | {
        make.__name__: make()
        for make in (gate, gate_claims, news, adversary, presets, all_methods, stressed)
    }

    def filled(marker: re.Match) -> str:
        heading, *rows = tables[marker[1]]
        lines = (f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *rows])
        return f"<!-- {marker[1]} -->\n{''.join(lines)}"

    texts = {name: (DOCS / name).read_text(encoding="utf-8") for name in PAGES}
    return {k: re.sub(r"<!-- (\w+) -->\n(?:\|.*\n)*", filled, text) for k, text in texts.items()}


def figure() -> Figure:
    """Every seed's curves, on Predator-Prey easy."""
    drawn = Figure(figsize=(10, 3.4), layout="constrained")
    panels = dict(zip(CURVES, drawn.subplots(1, 2), strict=True))
    rows = [x for name in ("gin", "gin-adversary") for x in read(f"{name}-curves")]
    rows = [row for row in rows if row["task"] == "predator-prey/easy-competitive"]
    for colour, method in enumerate(distinct(rows, "method")):
        for index, seed in enumerate(distinct(rows, "seed")):
            run = [row for row in rows if (row["method"], row["seed"]) == (method, seed)]
            for name, axes in panels.items():
                points = np.array([[row["frames"], row[name]] for row in run], float).T
                named = method if (index, name) == (0, "synchrony") else None
                axes.plot(*points, color=f"C{colour}", linewidth=1, label=named)
    titles = ("Honest agents' share of true reports", "The last agent's synchrony (any liar's)")
    for axes, title in zip(panels.values(), titles, strict=True):
        axes.set(title=title, xlabel="frames")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    drawn.legend(loc="outside right center", frameon=False)
    return drawn


if __name__ == "__main__":
    for folder in (Path(root, study) for root in sys.argv[1:] for study in ALL_STUDIES):
        if folder.exists():
            collect(folder.name, folder)
    for name, text in pages().items():
        (DOCS / name).write_text(text, encoding="utf-8")
    figure().savefig(DOCS / "synchrony.png", dpi=90)
