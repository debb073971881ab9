"""Train with default settings through the command, and print scores and CPU time over seeds.

python benchmarks/scores.py [GROUP ...] [--seeds 201 202 203] [--jobs 2]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commrl.pipelines.config import names
from commrl.recipes import METHODS

COMMRL = Path(sys.executable).with_name("commrl")
# Where the reported runs on outside tasks differ from the general recipe.
AS_REPORTED = "--optim.kind muon --pg.refit_baseline false --train.curiosity 0"
GROUPS = {
    "headline": [
        "immac blocker",
        "immac beacon --gate.rate 0.1",
        "immac beacon --gate.rate 0.1 --gate.kind random",
        "silent beacon",
    ],
    "easy": [
        f"{method} {task}"
        for task in ("predator-prey/easy", "traffic-junction/easy")
        for method in ("commnet", "silent")
    ],
    "large": [
        f"{method} {task}"
        for task, talking in {
            "predator-prey/medium": "commnet",
            "predator-prey/hard": "commnet",
            "traffic-junction/medium": "commnet",
            "traffic-junction/hard": "tarmac",
        }.items()
        for method in (talking, "silent")
    ],
    "spread": ["immac spread", "silent spread"],
    "combat": [
        "silent combat/3m",
        "immac combat/5m_vs_6m --novelty.kind rnd",
        "silent combat/5m_vs_6m",
    ],
    "combat-hard": [
        f"immac combat/{name} --novelty.kind rnd"
        for name in ("2c_vs_64zg", "MMM2", "3s5z_vs_3s6z", "6h_vs_8z", "corridor")
    ],
    "field": [
        "commnet sensor --channel.codebook 1",
        *(
            f"{method} {task}"
            for task in ("sensor", "switch", "hallway", "hallway/group")
            for method in ("commnet", "silent")
        ),
    ],
    # As in MASIA: agents of level 1, and 25 steps.
    "foraging": [
        f"{method} foraging/grid-1s-{sizes} --env.max_level 1 --env.horizon 25"
        for sizes in ("8x8-2p-2f-coop", "11x11-6p-4f-coop --frames 3000000")
        for method in ("commnet", "silent")
    ],
    "spotting": [
        *(
            f"{method} combat/{task}"
            for task in ("1o2r_vs_4r", "1o10b_vs_1r")
            for method in ("tarmac", "silent")
        ),
        "commnet combat/protoss_5_vs_5 --env.epo 0 --message.source observation",
        "silent combat/protoss_5_vs_5 --env.epo 0",
    ],
    "hidden": [
        f"{method} {task} {AS_REPORTED}"
        for task in (
            "pettingzoo/mpe2.simple_speaker_listener_v4 --frames 150000",
            "vmas/simple_spread --env.obs_agents false --env.horizon 25 --frames 800000",
        )
        for method in ("commnet", "silent")
    ],
    # BenchMARL's settings of the task.
    "navigation": [
        "silent vmas/navigation --env.n_agents 3 --env.shared_rew false --frames 300000"
        f" {AS_REPORTED}"
    ],
    "immac": [
        f"immac beacon --novelty.kind rnd {change}"
        for change in (
            "--gate.threshold 0.005",
            "--gate.rate 0.1 --message.remember false",
            "--gate.rate 0.1 --novelty.weight-decay 0",
            "--gate.rate 0.1 --novelty.weight-decay 0 --frames 600000",
            "--gate.rate 0.1 --receiver.count-silent true",
            "--gate.rate 0.5",
            "--gate.rate 0.5 --receiver.standardise false",
            "--gate.rate 0.5 --receiver.kind mean",
        )
    ],
    "gin": [
        *(f"gin predator-prey/easy-competitive --gin.rule {x}" for x in ("quadratic", "spherical")),
        *(
            f"gin predator-prey/easy-competitive --gin.rule log {change}"
            for change in (
                "",
                "--gin.eta 0",
                "--gin.eta -10",
                "--gin.spread 0.5",
                "--gin.centred false",
                "--gin.update-each-round true",
                "--model.shared false",
                "--gin.reports gaussian",
                "--gin.reports discrete",
            )
        ),
    ],
    "beacon": [
        f"{method} beacon --learner {learner}"
        for method in METHODS
        for learner in names.LEARNERS
        if not (method.endswith("gin") and learner in names.MIXING_LEARNERS)
    ],
}
COLUMNS = {
    "return": 3,
    "success": 3,
    "length": 2,
    "send_rate": 3,
    "bits_per_step": 1,
    "completed": 1,
    "summed_return": 3,
    "CPU s": 0,
    "GB": 2,
}


def train(run: str, seed: int, compiling: str) -> dict[str, float]:
    """One run's summary, with the CPU time and peak memory of its whole process."""
    with tempfile.TemporaryDirectory() as out:
        command = [str(COMMRL), "train", *run.split(), "--seed", str(seed), "--out", out, "--quiet"]
        command += ["--train.compile", compiling]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"failed: {' '.join(command)}")
        summary = json.loads(Path(out, "summary.json").read_text())
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return summary | {"CPU s": usage.ru_utime + usage.ru_stime, "GB": peak / 1e9}


def spread(values: list[float], digits: int) -> str:
    """The median, and the range if there is one."""
    low, middle, high = (f"{f(values):.{digits}f}" for f in (min, statistics.median, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", default=["headline"], help=f"{', '.join(GROUPS)}, or one run in quotes"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[201, 202, 203, 204, 205])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--each", action="store_true", help="also show each seed's return")
    parser.add_argument("--compile", default="false", help="train.compile; none: as by default")
    args = parser.parse_args()
    runs = [run for group in args.groups for run in GROUPS.get(group, [group])]
    print("| `commrl train` |", " | ".join(COLUMNS), "|\n" + "|---" * (len(COLUMNS) + 1) + "|")
    with ThreadPoolExecutor(args.jobs) as pool:
        started = [
            [pool.submit(train, run, seed, args.compile) for seed in args.seeds] for run in runs
        ]
        for run, futures in zip(runs, started, strict=True):
            results = [future.result() for future in futures]
            if args.each:
                print(run, [round(result["return"], 3) for result in results], file=sys.stderr)
            cells = [
                spread([result[name] for result in results], digits) if name in results[0] else ""
                for name, digits in COLUMNS.items()
            ]
            print(f"| `{run}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
