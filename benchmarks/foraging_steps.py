"""Foraging's random play with observations and resets, in frames per CPU-second, beside its peers.

python benchmarks/foraging_steps.py [ID ...] [--jumanji PYTHON]

It needs the lbforaging package. PYTHON is that of an environment with Jumanji. Ours and Jumanji
reset all their environments together, at the time limit.
"""

import argparse
import os
import statistics
import subprocess
import time
from pathlib import Path

import gymnasium
import lbforaging  # noqa: F401
import numpy as np
import torch

from commrl import envs
from commrl.core import devices

IDS = ["8x8-2p-2f-coop", "2s-10x10-3p-3f", "2s-15x15-8p-4f"]
STEPS = 200


def ours(name: str, count: int) -> float:
    env = envs.make(f"foraging/{name}", count)
    began = time.process_time()
    for _ in range(STEPS // env.horizon):
        env.restart()
        for _ in range(env.horizon):
            env.advance(torch.randint(env.n_actions, (count, env.n_agents)))
    return count * STEPS / (time.process_time() - began)


def package(name: str) -> float:
    env = gymnasium.make(f"Foraging-{name}-v3", disable_env_checker=True).unwrapped
    actions = np.random.default_rng(0).integers(6, size=(10 * STEPS, env.n_agents))
    env.reset(seed=0)
    began = time.process_time()
    for action in actions:
        if env.step(action)[2]:
            env.reset()
    return len(actions) / (time.process_time() - began)


def jumanji(python: str, name: str, count: int, turns: int) -> float:
    chosen = envs.default_options(f"foraging/{name}")
    sizes = (chosen.size, chosen.agents, chosen.foods, chosen.sight, int(chosen.coop))
    script = Path(__file__).with_name("peers") / "jumanji_steps.py"
    command = [python, script, *map(str, (*sizes, count, STEPS, turns))]
    return float(subprocess.run(command, check=True, stdout=-1, text=True).stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", default=IDS)
    parser.add_argument("--jumanji", metavar="PYTHON")
    parser.add_argument("--envs", type=int, nargs="+", default=[256, 4096, 16384])
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    devices.tune_memory_use()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # JAX would use every core
    print(
        "| Id | Environments | commrl | lbforaging | Ratio | Jumanji | Ratio |\n" + "|---" * 7 + "|"
    )
    for name in args.ids:
        plain = statistics.median(package(name) for _ in range(args.turns))
        for count in args.envs:
            speed = statistics.median(ours(name, count) for _ in range(args.turns))
            peer = args.jumanji and jumanji(args.jumanji, name, count, args.turns)
            beside = f"{peer:,.0f} | {speed / peer:.1f}" if peer else " | "
            own = f"{speed:,.0f} | {plain:,.0f} | {speed / plain:.0f}"
            print(f"| `{name}` | {count:,} | {own} | {beside} |", flush=True)


if __name__ == "__main__":
    main()
