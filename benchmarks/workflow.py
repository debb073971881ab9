"""Time the commands around training. Run it on an otherwise idle machine.

python benchmarks/workflow.py [study | report | agents]
"""

import json
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from commrl.recipes import METHODS, api, outputs

COMMRL = Path(sys.executable).with_name("commrl")


def seconds(*words: object) -> float:
    began = time.perf_counter()
    subprocess.run([COMMRL, *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - began


def sweep(folder: Path, out: str, seeds: int, *flags: object, more: str = "") -> float:
    lists = f'methods = ["immac", "silent"]\ntasks = ["beacon"]\nseeds = {list(range(seeds))}\n'
    (folder / "study.toml").write_text(lists + more)
    return seconds("sweep", folder / "study.toml", "--out", folder / out, *flags)


def study(folder: Path) -> None:
    two, reporting = sweep(folder, "two", 5, "--workers", 2), seconds("report", folder / "two")
    print(f"2 methods × 5 seeds on Beacon: sweep {two:.0f} s, report {reporting:.0f} s", flush=True)
    one = sweep(folder, "one", 5, "--workers", 1)
    print(f"with one worker {one:.0f} s, so two give {one / two:.2f} times the throughput")


def report(folder: Path) -> None:
    """Copies of one short run stand for 10 tasks × 10 methods × 10 seeds."""
    out = folder / "large"
    sweep(folder, out.name, 1, more="settings.frames = 10_000")
    original, runs = next(out.glob("runs/beacon/immac-*/seed-0")), []
    config, summary = (
        json.loads((original / f"{n}.json").read_text()) for n in ("config", "summary")
    )
    for index, (task, method, seed) in enumerate(np.ndindex(10, 10, 10)):
        copy = out / f"runs/{index}"
        shutil.copytree(original, copy, ignore=shutil.ignore_patterns("checkpoint", "*.png"))
        config["settings"]["seed"], summary["return"] = seed, np.random.default_rng(index).random()
        (copy / "config.json").write_text(json.dumps(config))
        (copy / "summary.json").write_text(json.dumps(summary))
        runs.append(
            {"label": f"m{method}", "arena": f"t{task}", "seed": seed, "folder": f"runs/{index}"}
        )
    (out / "study.json").write_text(json.dumps({"format": 1, "baseline": "m0", "runs": runs}))
    print(f"a report on {len(runs):,} runs: {seconds('report', out):.0f} s")


def agents(folder: Path) -> None:
    """Median microseconds for one agent's whole step, bytes in and out, with all others heard."""
    cases = [(method, "predator-prey/easy") for method in METHODS]
    team = {}
    for index, (method, task) in enumerate([*cases, ("immac-tarmac", "predator-prey/hard")]):
        run, out = folder / f"run-{index}", folder / f"export-{index}"
        api.train(method, task, {"frames": 1, "eval.episodes": 1}, out=run, quiet=True)
        outputs.export(run, out=out)
        team[f"{method} on {task}"] = runpy.run_path(str(out / "agent.py"))["Agent"](out)
    times = {name: [] for name in team}
    for _ in range(40):  # in turns, so that the machine's drift falls on all alike
        for name, agent in team.items():
            times[name] += step_times(agent, 250)
    for name, taken in times.items():
        print(f"{name}: {1e6 * statistics.median(taken):.0f} µs")


def step_times(agent: Any, steps: int) -> list[float]:
    manifest, times = agent.manifest, []
    observation = np.zeros(manifest["stages"][0]["inputs"]["observation"]["shape"], np.float32)
    payload = bytes(manifest["message"]["bytes"] if manifest["message"] else 0)
    inbox = dict.fromkeys(range(manifest["agents"]), payload)
    for _ in range(steps):
        began = time.perf_counter()
        agent.send(observation)
        for _ in range(agent.rounds - 1):
            agent.reply(inbox)
        agent.act(inbox)
        times.append(time.perf_counter() - began)
    return times


if __name__ == "__main__":
    known = {part.__name__: part for part in (study, report, agents)}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or known:
            known[name](Path(scratch))
