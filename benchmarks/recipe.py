"""The general recipe with no flags: beside scripted teams, VMAS's heuristics, and tuned rules.

python benchmarks/recipe.py GROUP SEED [SEED ...] [--only NAME ...] [--methods METHOD ...]
"""

import argparse
import logging
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from commrl.pipelines.files import read_json
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api

UNSEEN = Path(__file__).with_name("unseen")
METHODS = ("commnet", "tarmac", "immac")
SECONDS = {"balance": 120, "flocking": 120, "discovery": 300, "transport": 1200}
BUILT_IN = (
    *("beacon", "blocker", "sensor", "hallway", "predator-prey/easy", "traffic-junction/easy"),
    *("spread", "switch", "combat/3m", "predator-prey/medium", "traffic-junction/medium"),
)
REFITTED = (
    *("gantry:Gantry", "rally:Rally", "airstrip:Airstrip"),
    *("vmas/balance", "vmas/discovery", "foraging/2s-10x10-3p-3f"),
)


def train(out: str, method: Any, task: str, settings: dict[str, Any]) -> api.Summary:
    return api.train(method, task, settings, out=tempfile.mkdtemp(dir=out), quiet=True)


def cost(summary: dict[str, Any]) -> str:
    why = summary.get("stopped_because")
    return f"{summary['frames']:,} frames, {summary['cpu_seconds']:.0f} CPU-s" + (
        f" ({why})" if why else ""
    )


def unseen(out: str, name: str, seed: int, methods: Sequence[str] = METHODS) -> str:
    """Each method's share of what a scripted team gains from talking, on the same episodes."""
    task, lines = f"{name}:{name.title()}", []
    script = train(out, UNSEEN / f"{name}_script.py", task, {"seed": seed, "eval.points": 1})
    alone = api.evaluate(script, {"channel.loss": 1})["return"]
    for method in methods:
        team = train(out, method, task, {"seed": seed})
        share = (team["return"] - alone) / (script["return"] - alone)
        lines.append(f"\n  {method} {team['return']:.4g}, {share:.0%} of the gain; {cost(team)}")
    return f"script {script['return']:.4g}, unheard {alone:.4g}" + "".join(lines)


def vmas(out: str, name: str, seed: int) -> str:
    """The team as it is when the run ends, or when its time is up."""
    options = {"out": (folder := tempfile.mkdtemp(dir=out)), "seconds": SECONDS[name]}
    with suppress(Interrupted):
        api.train("commnet", f"vmas/{name}", {"seed": seed}, **options, quiet=True)
    scores, summary = api.evaluate(folder, beside=["heuristic"]), Path(folder, "summary.json")
    returns = f"commnet {scores['return']:.3g}, heuristic {scores['beside/heuristic']:.3g}"
    return f"{returns}; {cost(read_json(summary))}"


def built_in(out: str, task: str, seed: int) -> str:
    team = train(out, "commnet", task, {"seed": seed, "preset": "general"})
    chance = api.evaluate(team, beside=["random-play"])["beside/random-play"]
    figures = {name: team[name] for name in ("return", "success", "length")} | {"random": chance}
    shown = ", ".join(f"{name} {x:.4g}" for name, x in figures.items() if x is not None)
    return f"{shown}; {cost(team)}"


def refit(out: str, task: str, seed: int) -> str:
    """A short run with the baseline's correction, and one without it."""
    short = {"seed": seed, "frames": 300_000, "eval.points": 1}
    on, off = (train(out, "commnet", task, short | {"pg.refit_baseline": x}) for x in (True, False))
    return f"{on['return']:.4g} with it, {off['return']:.4g} without; {cost(on)}; {cost(off)}"


GROUPS = {
    "unseen": (unseen, ("gantry", "rally", "airstrip")),
    "developed-on": (unseen, ("relay", "microgrid", "shark", "leaks")),
    "refit": (refit, REFITTED),
    "vmas": (vmas, tuple(SECONDS)),
    "built-in": (built_in, BUILT_IN),
}


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--only", nargs="+", help="these tasks alone")
    parser.add_argument("--methods", nargs="+", default=METHODS, help="beside a script")
    args = parser.parse_args(words)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    sys.path.append(str(UNSEEN))
    measure, names = GROUPS[args.group]
    if measure is unseen:
        measure = partial(unseen, methods=args.methods)
    with tempfile.TemporaryDirectory() as out:
        for name in args.only or names:
            for seed in args.seeds:
                print(f"{name}, seed {seed}: {measure(out, name, seed)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
