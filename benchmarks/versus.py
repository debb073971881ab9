"""Training speed beside the peers. Run it on an idle machine; `taskset -c 0` gives all one core.

python benchmarks/versus.py [ROW ...] [--benchmarl PYTHON] [--jaxmarl COMMAND] [--ic3net COMMAND]

PYTHON is that of an environment with BenchMARL. A COMMAND starts that peer's own trainer, with the
settings in docs/performance.md, taking turns as `turns.py` describes. JaxMARL's is given a learner
and a map, and IC3Net's a task. A row whose peer is missing has our figures alone.
"""

import argparse
import shlex
import sys
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from turns import race

from commrl.envs.tasks.traffic_junction import ADD_RATES

HERE = Path(__file__).parent


class Row(NamedTuple):
    ours: str  # METHOD TASK NAME=VALUE ...
    peer: str
    arguments: str = ""  # the peer's
    precisions: tuple[str, ...] = ("float32", "bfloat16")


# Episodes are counted so that a collection and a batch hold as many frames as the peer's.
# Widths give as many weights as its networks have.
QMIX = "learner=qmix optim.kind=adam optim.lr=0.001 train.envs=80 q.batch=80 q.mixer=48"
WINDOWS = "train.envs=32 q.batch=32 train.window=64"  # the peer's own shape
MAPPO = "learner=mappo optim.kind=adam optim.lr=0.002 ppo.epochs=4 ppo.minibatches=4"
WIDE = "model.width=160 model.embedding=160 model.head=160"
VMAS = "env.n_agents=3 env.shared_rew=false train.envs=120 optim.kind=adam model.head=64"
VMAS += " model.memory=gru model.width=64 model.embedding=0 model.standardise=false"
NARROW = ("float32",)  # bfloat16 is the slower at a width of 64

ROWS = {
    "qmix 5m_vs_6m": Row(f"silent combat/5m_vs_6m {QMIX}", "jaxmarl", "qmix 5m_vs_6m", NARROW),
    "qmix 5m_vs_6m in windows": Row(
        f"silent combat/5m_vs_6m {QMIX} {WINDOWS}", "jaxmarl", "qmix 5m_vs_6m", NARROW
    ),
    **{
        f"mappo {name}": Row(
            f"silent combat/{name} {MAPPO} {WIDE} train.envs={envs}", "jaxmarl", f"mappo {name}"
        )
        for name, envs in [("5m_vs_6m", 640), ("3s5z", 320)]
    },
    "mappo navigation": Row(
        f"silent vmas/navigation {VMAS} learner=mappo ppo.epochs=4 model.agent_id=false",
        "benchmarl",
        "mappo",
        NARROW,
    ),
    "qmix navigation": Row(
        f"silent vmas/navigation {VMAS} learner=qmix", "benchmarl", "qmix", NARROW
    ),
    **{
        f"ic3net {task}": Row(f"ic3net {task} preset=paper {extra}", "ic3net", task)
        for level, (_, rate) in ADD_RATES.items()
        for task, extra in [
            (f"predator-prey/{level}", ""),
            (f"traffic-junction/{level}", f"env.add_rate={rate}"),
        ]
    },
    "own aggregator": Row(f"{HERE / 'own_mean.py'} combat/5m_vs_6m", "commnet", precisions=NARROW),
    **{
        f"immac {task.split()[0]}": Row(f"immac {task}", "silent", precisions=NARROW)
        for task in [
            *(
                f"{task} train.compile=false"
                for task in ("beacon", "blocker", "predator-prey/easy")
            ),
            "combat/5m_vs_6m",
        ]
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=", ".join(ROWS))
    for peer in ("benchmarl", "jaxmarl", "ic3net"):
        parser.add_argument(f"--{peer}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    print(
        "| Work | Trainer | Per CPU-s | Per wall s | Start, s | Ratios |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for name, row in ROWS.items():
        if not any(fnmatch(name, f"*{pattern}*") for pattern in args.patterns):
            continue
        ours = [sys.executable, HERE / "our_turns.py"]
        method, task, *settings = row.ours.split()
        shared = [task, f"device={args.device}", "train.compile=true", *settings]
        precisions = row.precisions if args.device == "cpu" else NARROW
        commands = {p: [*ours, method, *shared, f"train.precision={p}"] for p in precisions}
        if peer := vars(args).get(row.peer, row.peer):
            commands[row.peer] = {
                "silent": [*ours, "silent", *shared],
                "commnet": [*ours, "commnet", *shared],
                "benchmarl": [peer, HERE / "peers/benchmarl_turns.py", row.arguments, args.device],
            }.get(row.peer, [*shlex.split(peer), *row.arguments.split()])
        speeds = race(list(commands.values()), args.seconds, args.turns)
        theirs = speeds[-1]
        for trainer, (cpu, wall, start) in zip(commands, speeds, strict=True):
            ratios = f"{cpu / theirs.per_cpu_second:.3g}, {wall / theirs.per_wall_second:.3g}"
            figures = f"{cpu:,.0f} | {wall:,.0f} | {start:.0f} | {ratios * bool(peer)}"
            print(f"| {name} | {trainer} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
