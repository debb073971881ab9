"""Training frames per wall second on Traffic Junction easy, summed over seeds that run at once.

python benchmarks/seeds_at_once.py [--device cuda] [--seeds 4] [--envs 65536] [--seconds 10]
"""

import argparse
import sys
from pathlib import Path

from turns import together


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--envs", type=int, default=65_536)
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    ours = [
        sys.executable,
        Path(__file__).with_name("our_turns.py"),
        "commnet",
        "traffic-junction/easy",
    ]
    ours += [f"device={args.device}", f"train.envs={args.envs}", "train.compile=false"]
    speed = together([[*ours, f"seed={seed}"] for seed in range(args.seeds)], args.seconds)
    print(f"{speed:,.0f} frames a second over {args.seeds} seeds")


if __name__ == "__main__":
    main()
