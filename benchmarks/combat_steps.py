"""Random legal play with observations, masks and resets, in frames per CPU-second (wall, on a GPU).

python benchmarks/combat_steps.py [MAP ...] [--smax PYTHON]

PYTHON is that of an environment with JaxMARL. Its SMAX then takes turns with ours.
"""

import argparse
import statistics
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import torch

from commrl import envs
from commrl.envs.combat.battle import PRESETS

IN_SMAX = ("3m", "8m", "5m_vs_6m", "2s3z", "3s5z", "3s5z_vs_3s6z", "6h_vs_8z")


def measure(name: str, args: argparse.Namespace) -> list[float]:
    env, ours, theirs = envs.make(f"combat/{name}", args.envs, device=args.device), [], []
    now = env.reset()

    def play() -> float:
        nonlocal now
        clock = time.process_time if args.device == "cpu" else time.perf_counter
        began = clock()
        for _ in range(args.steps):
            _, now = env.step_and_maybe_reset(env.rand_action(now))
        return args.envs * args.steps / (clock() - began)

    play()  # compiles, and puts the episodes out of step
    with ExitStack() as stack:
        peer = None
        if args.smax and name in IN_SMAX:
            script = Path(__file__).with_name("peers") / "smax_steps.py"
            command = [args.smax, script, name, str(args.envs), str(args.steps)]
            peer = stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True))
        for _ in range(args.turns):
            if peer:
                print(file=peer.stdin, flush=True)
                line = next(line for line in peer.stdout if line.startswith("speed"))
                theirs.append(float(line.split()[1]))
            ours.append(play())
    return [statistics.median(speeds) for speeds in (ours, theirs) if speeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", nargs="*", default=list(PRESETS))
    parser.add_argument("--smax", metavar="PYTHON")
    parser.add_argument("--envs", type=int, default=256)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Map | commrl | SMAX | Ratio |\n|---|---|---|---|")
    for name in args.maps:
        ours, *theirs = measure(name, args)
        beside = f"{theirs[0]:,.0f} | {ours / theirs[0]:.1f}" if theirs else " | "
        print(f"| `{name}` | {ours:,.0f} | {beside} |", flush=True)


if __name__ == "__main__":
    main()
