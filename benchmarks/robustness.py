"""What few bits, lost packets and liars cost. Runs and attacks already in --out are reused.

python benchmarks/robustness.py [bits | loss | one-of-3 | two-of-5 | ...] --out DIR
"""

import argparse
import json
import logging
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
        api.train(method, task, settings, out=folder, quiet=True)
    return folder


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


def lying(agents: int, liars: int, frames: int, collude: bool = False, alike: bool = False) -> Any:
    def experiment(out: Path, seed: dict[str, int]) -> Figures:
        size = {"env.predators": agents, "frames": 700_000} if agents > 3 else {}
        team = trained(out, f"gin-of-{agents}", "gin", PREDATORS, size | seed)
        folder = out / f"{liars}-liars-on-{team.name}{'-alike' * alike}"
        if not folder.exists():
            settings = {"defence.reliability": True, "eval.episodes": 1024 if agents == 3 else 512}
            settings |= {"liars.collude": collude, "defence.alike": alike}
            attack(team, settings, out=folder, liars=liars, frames=frames, quiet=True)
        report = json.loads((folder / REPORT).read_text())
        for liar, sides in report["liars"].items():
            yield from ((f"{liar}, {side}", row["honest_return"]) for side, row in sides.items())
        yield (
            "trust in it",
            report["liars"]["learned-against-defence"]["defended"]["trust_in_liars"],
        )
        yield "recovered", report["recovered"]

    return experiment


def defence_cost(out: Path, seed: dict[str, int]) -> Figures:
    """With no liar, on links that make honest senders look strange."""
    team = trained(out, "gin-of-3", "gin", PREDATORS, seed)
    for link in ({}, {"loss": 0.3}, {"bits": 2}, {"noise": 0.1}):
        for defended in (False, True):
            settings = {"channel": link, "defence.reliability": defended}
            yield (
                f"{link}, defended {defended}",
                api.evaluate(team, settings, episodes=1024)["return"],
            )


EXPERIMENTS = {
    "bits": bits,
    "loss": loss,
    "one-of-3": lying(3, 1, 200_000),
    "two-of-5": lying(5, 2, 100_000),
    "three-of-5": lying(5, 3, 100_000, collude=True),
    "three-of-5-alike": lying(5, 3, 100_000, collude=True, alike=True),
    "defence-cost": defence_cost,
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
