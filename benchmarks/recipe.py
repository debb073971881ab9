"""The general recipe with no flags: beside scripted teams, VMAS's heuristics, and tuned rules.

python benchmarks/recipe.py GROUP SEED [SEED ...] [--only NAME ...] [--methods METHOD ...]
"""

import argparse
import logging
import sys
import tempfile
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from commrl.pipelines.files import read_json
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api

UNSEEN = Path(__file__).with_name("unseen")
UNSEEN_SECONDS = 300
SECONDS = {"balance": 120, "flocking": 120, "discovery": 300, "transport": 1200}
BUILT_IN = (
    *("beacon", "blocker", "sensor", "hallway", "predator-prey/easy", "traffic-junction/easy"),
    *("spread", "switch", "combat/3m", "predator-prey/medium", "traffic-junction/medium"),
)
RARE = ("hallway", "foraging/2s-10x10-3p-3f-coop", "foraging/grid-2s-10x10-4p-2f-coop")
ABLATIONS = {"Muon": {"optim.kind": "muon"}, "no correction": {"pg.refit_baseline": False}}


def train(out: str, method: Any, task: str, settings: dict[str, Any], **options: Any) -> Path:
    """The run's folder, as it is when the run ends or when its `seconds` are up."""
    folder = Path(tempfile.mkdtemp(dir=out))
    with suppress(Interrupted):
        api.train(method, task, settings, out=folder, quiet=True, **options)
    return folder


def cost(folder: Path) -> str:
    summary = read_json(folder / "summary.json")
    why = summary.get("stopped_because", "its budget") if summary["finished"] else "time was up"
    return f"{summary['frames']:,} frames, {summary['cpu_seconds']:.0f} CPU-s ({why})"


def unseen(out: str, name: str, seed: int, method: str) -> str:
    """The share of what a scripted team gains from talking, on the same episodes."""
    task, file = f"{name}:{name.title()}", UNSEEN / f"{name}_script.py"
    scripted = train(out, file, task, {"seed": seed})
    script, alone = (
        api.evaluate(scripted, link, recipe=file, task=task)["return"]
        for link in ({}, {"channel.loss": 1})
    )
    team = train(out, method, task, {"seed": seed}, seconds=UNSEEN_SECONDS)
    ours = api.evaluate(team, task=task)["return"]
    gain = f"{(ours - alone) / (script - alone):.0%} of the gain from {alone:.4g} to {script:.4g}"
    return f"{ours:.4g}, {gain}; {cost(team)}"


def vmas(out: str, name: str, seed: int, method: str) -> str:
    team = train(out, method, f"vmas/{name}", {"seed": seed}, seconds=SECONDS[name])
    scores = api.evaluate(team, beside=["heuristic"])
    return f"{scores['return']:.3g}, heuristic {scores['beside/heuristic']:.3g}; {cost(team)}"


def built_in(out: str, task: str, seed: int, method: str) -> str:
    team = train(out, method, task, {"seed": seed, "preset": "general"})
    scores = api.evaluate(team, beside=["random-play"])
    names = ("return", "success", "length", "beside/random-play")
    shown = ", ".join(f"{name} {scores[name]:.4g}" for name in names if scores[name] is not None)
    return f"{shown}; {cost(team)}"


def ablation(changes: dict[str, Any], out: str, task: str, seed: int, method: str) -> str:
    """Short runs of the recipe, whole and with one part changed."""
    short, lines = {"seed": seed, "preset": "general", "frames": 300_000, "eval.points": 1}, []
    for name, change in ({"default": {}} | changes).items():
        team = train(out, method, task, short | change)
        lines.append(f"\n  {name} {api.evaluate(team, task=task)['return']:.4g}; {cost(team)}")
    return "".join(lines)


GROUPS = {
    "unseen": (unseen, ("tugs", "rally", "airstrip")),
    "developed-on": (unseen, ("relay", "gantry", "microgrid", "shark", "leaks")),
    "ablation": (partial(ablation, ABLATIONS), ("tugs:Tugs", "gantry:Gantry")),
    "rare": (partial(ablation, {"no curiosity": {"train.curiosity": 0}}), RARE),
    "vmas": (vmas, tuple(SECONDS)),
    "built-in": (built_in, BUILT_IN),
}


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--only", nargs="+", help="these tasks alone")
    parser.add_argument("--methods", nargs="+", default=["commnet"])
    args = parser.parse_args(words)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    sys.path.append(str(UNSEEN))
    measure, names = GROUPS[args.group]
    with tempfile.TemporaryDirectory() as out:
        for name, seed, method in product(args.only or names, args.seeds, args.methods):
            print(f"{name}, seed {seed}, {method}: {measure(out, name, seed, method)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
