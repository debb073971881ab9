"""What few bits, lost packets and liars cost. Runs and attacks already in --out are reused.

python benchmarks/robustness.py [bits | loss | payment | defence/gin/beacon | ...] --out DIR
"""

import argparse
import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scores import spread

from commrl.recipes import api
from commrl.recipes.attack import REPORT, attack

Figures = Iterator[tuple[str, float]]
PREDATORS = "predator-prey/easy-competitive"


def trained(out: Path, name: str, method: str, task: str, settings: dict[str, Any]) -> Path:
    folder = out / f"{name}-{settings['seed']}"
    if not folder.exists():
        api.train(method, task, settings, {"train.compile": False}, out=folder, quiet=True)
    return folder


def summary(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def attacked(team: Path, folder: Path, settings: dict[str, Any], liars: int, frames: int) -> Any:
    if not (folder / REPORT).exists():
        attack(team, settings, out=folder, liars=liars, frames=frames, quiet=True)
    return json.loads((folder / REPORT).read_text())


def bits(out: Path, seed: dict[str, int]) -> Figures:
    thrifty = {"gate.rate": 0.05, "message.width": 8, "channel.bits": 3}
    scores = api.evaluate(trained(out, "beacon", "immac", "beacon", thrifty | seed))
    yield from ((f"beacon, {name}", scores[name]) for name in ("return", "bits_per_step"))
    cars = trained(out, "cars", "commnet", "traffic-junction/medium", seed)
    for coding in ({}, {"bits": 4}, {"bits": 2}, {"codebook": 10}, {"codebook": 6}):
        scores = api.evaluate(cars, {"channel": coding})
        for name in ("success", "completed", "bits_per_step"):
            yield f"junction {coding}, {name}", scores[name]


def loss(out: Path, seed: dict[str, int]) -> Figures:
    for in_training in (0, 0.3):
        settings = {"channel.loss": in_training} | seed
        run = trained(out, f"loss-{in_training}", "commnet", "traffic-junction/easy", settings)
        for in_test in (0, 0.3):
            scores = api.evaluate(run, {"channel.loss": in_test})
            for name in ("return", "success", "completed"):
                yield f"trained at {in_training}, tested at {in_test}, {name}", scores[name]


def team_size(agents: int) -> dict[str, int]:
    """Experiments share their trained teams by name, so all must train them alike."""
    return {"env.predators": agents, "frames": 700_000} if agents > 3 else {}


def lying(agents: int, liars: int, frames: int, collude: bool = False, alike: bool = False) -> Any:
    def experiment(out: Path, seed: dict[str, int]) -> Figures:
        size = team_size(agents)
        team = trained(out, f"gin-of-{agents}", "gin", PREDATORS, size | seed)
        folder = out / f"{liars}-liars-on-{team.name}{'-alike' * alike}"
        settings = {"defence.reliability": True, "eval.episodes": 512}
        settings |= {"liars.collude": collude, "defence.alike": alike}
        report = attacked(team, folder, settings, liars, frames)
        for liar, sides in report["liars"].items():
            yield from ((f"{liar}, {side}", row["honest_return"]) for side, row in sides.items())
        yield (
            "trust in it",
            report["liars"]["learned-against-defence"]["defended"]["trust_in_liars"],
        )
        yield "recovered", report["recovered"]

    return experiment


def payment(agents: int, liars: int) -> Any:
    """What GIN pays a liar, beside a team that keeps learning and against a frozen one."""
    size = team_size(agents)
    shown = ("honest_return", "honest_send_rate", "liar_synchrony")

    def experiment(out: Path, seed: dict[str, int]) -> Figures:
        team = trained(out, f"gin-of-{agents}", "gin", PREDATORS, size | seed)
        yield "no liar, return", summary(team)["return"]
        returns = {}
        for kind in ("muted", "learned"):
            settings = size | seed | {"liars": {"count": liars, "kind": kind}}
            scores = summary(trained(out, f"{kind}-of-{agents}", "gin", PREDATORS, settings))
            yield from ((f"learning team, {kind}, {name}", scores[name]) for name in shown)
            returns[kind] = scores["honest_return"]
        yield "learning team, cost of the liar", returns["muted"] - returns["learned"]
        folder = out / f"greedy-on-{team.name}"
        settings = {"liars.greed": 1, "eval.episodes": 512}
        for liar, sides in attacked(team, folder, settings, liars, 100_000)["liars"].items():
            row = sides["undefended"]
            yield from ((f"frozen team, {liar}, {x}", row[x]) for x in shown[::2] if x in row)

    return experiment


def defence(method: str, task: str) -> Any:
    """What the defences cost with no liar, and recover against the worst of them."""

    def experiment(out: Path, seed: dict[str, int]) -> Figures:
        name = "gin-of-3" if (method, task) == ("gin", PREDATORS) else f"{method}-{task[:7]}"
        team = trained(out, name, method, task, seed)
        settings = {"defence": {"reliability": True, "outliers": True}, "eval.episodes": 512}
        report = attacked(team, out / f"defended-{team.name}", settings, 1, 100_000)
        rows = report["liars"]
        yield "muted", rows["muted"]["undefended"]["honest_return"]
        for side, worst in report["worst"].items():
            yield f"no liar, {side}", rows["none"][side]["honest_return"]
            noisy = {"channel.noise": 0.1} | (settings if side == "defended" else {})
            yield f"no liar, noise, {side}", api.evaluate(team, noisy, episodes=512)["return"]
            yield f"worst liar, {side} ({worst})", rows[worst][side]["honest_return"]
        yield "recovered", report.get("recovered", math.nan)

    return experiment


EXPERIMENTS = {
    "bits": bits,
    "loss": loss,
    "payment": payment(3, 1),
    "payment-two-of-5": payment(5, 2),
    "two-of-5": lying(5, 2, 100_000),
    "three-of-5": lying(5, 3, 100_000, collude=True),
    "three-of-5-alike": lying(5, 3, 100_000, collude=True, alike=True),
} | {
    f"defence/{method}/{task}": defence(method, task)
    for task in (PREDATORS, "beacon", "blocker")
    for method in ("gin", "commnet", "immac")
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", default=list(EXPERIMENTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[401, 402, 403])
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    for experiment in args.experiments:
        figures = defaultdict(list)
        for seed in args.seeds:
            for name, figure in EXPERIMENTS[experiment](args.out, {"seed": seed}):
                figures[name].append(figure)
        print(f"\n| {experiment} | seeds {args.seeds} |\n|---|---|")
        for name, values in figures.items():
            print(f"| {name} | {spread(values, 3)} |", flush=True)


if __name__ == "__main__":
    main()
