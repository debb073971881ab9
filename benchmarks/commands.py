"""Time each command at a usual size and at ten times it, from a shell and from Python.

python benchmarks/commands.py [COMMAND ...]

Run it on an otherwise idle machine. The shell's times include start-up, and Python's do not.
"""

import logging
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from commrl.pipelines.report.writing import report
from commrl.recipes import analyse, api, attack, frontier, outputs, sweep, tune

COMMRL = Path(sys.executable).with_name("commrl")
SHORT = "frames = 2000\neval = { points = 1, episodes = 128 }\n"

# What grows, the command's words, and the same as a call.
Case = tuple[str, str, Callable[[], Any]]


def cases(folder: Path, times: int) -> Iterator[Case]:
    """In order: later commands read what `train` and `sweep` wrote, and `out` is emptied."""
    run, crowd, study, out = (folder / name for name in ("run", "crowd", "study", "out"))
    sized = {"frames": 1, "env.agents": 4 * times, "eval.episodes": 1}
    api.train("immac", "beacon", sized, out=crowd, quiet=True)
    frames, episodes, seeds = 20_000 * times, 2000 * times, list(range(2 * times))
    lists = 'methods = ["immac"]\ntasks = ["beacon"]\nstress = {}\n'
    (many := folder / "many.toml").write_text(f"{lists}seeds = {seeds}\n[settings]\n{SHORT}")
    (one := folder / "one.toml").write_text(f"{lists}seeds = [0]\n[settings]\n{SHORT}")
    yield (
        f"{frames:,} frames",
        f"train immac beacon --frames {frames} --out {out}",
        partial(api.train, "immac", "beacon", {"frames": frames}, out=out, quiet=True),
    )
    shutil.copytree(out, run)
    yield (
        f"{frames // 4:,} more frames",
        f"resume {out} --frames {frames + frames // 4}",
        partial(api.resume, out, frames=frames + frames // 4, quiet=True),
    )
    yield (
        f"{episodes:,} episodes",
        f"eval {run} --episodes {episodes}",
        partial(api.evaluate, run, episodes=episodes),
    )
    yield (
        f"{128 * times:,} episodes",
        f"analyse {run} --episodes {128 * times} --out {out}",
        partial(analyse.analyse, run, episodes=128 * times, out=out),
    )
    yield (
        f"{frames // 4:,} frames",
        f"attack {run} --frames {frames // 4} --out {out}",
        partial(attack.attack, run, frames=frames // 4, out=out, quiet=True),
    )
    yield (
        f"{4 * times} agents",
        f"render {crowd} --out {out}.gif",
        partial(outputs.render, crowd, out=f"{out}.gif"),
    )
    yield (
        f"{4 * times} agents",
        f"export {crowd} --out {out}",
        partial(outputs.export, crowd, out=out),
    )
    yield (
        f"a run of {frames // 10:,} frames",
        f"frontier {trained(folder, frames // 10)} --out {out}",
        partial(frontier.frontier, folder / "short", out=out, quiet=True),
    )
    yield (
        f"{len(seeds)} short runs",
        f"sweep {many} --out {out}",
        partial(sweep.sweep, many, out=out, quiet=True),
    )
    shutil.copytree(out, study)
    yield f"{len(seeds)} runs", f"report {study}", partial(report, study)
    yield (
        f"{len(seeds)} short trials",
        f"tune {one} --trials {len(seeds)} --out {out}",
        partial(tune.tune, one, trials=len(seeds), out=out, quiet=True),
    )


def trained(folder: Path, frames: int) -> Path:
    settings = {"frames": frames, "eval.episodes": 256}
    api.train("immac", "beacon", settings, out=folder / "short", quiet=True)
    return folder / "short"


def seconds(call: Callable[[], Any], folder: Path, words: str) -> float:
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "out.gif").unlink(missing_ok=True)
    if words.startswith("resume"):
        shutil.copytree(folder / "run", folder / "out")
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def main(chosen: list[str]) -> None:
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    print("| Command | Size | Shell, s | Python, s |\n|---|---|---|---|")
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            for size, words, call in cases(folder := Path(scratch), times):
                name = words.split()[0]
                if not chosen or name in chosen:
                    command = [COMMRL, *words.split()]
                    shell = partial(subprocess.run, command, check=True, capture_output=True)
                    taken = (f"{seconds(each, folder, words):.1f}" for each in (shell, call))
                    print(f"| `{name}` | {size} |", " | ".join(taken), "|", flush=True)
                elif name in ("train", "sweep"):
                    seconds(call, folder, words)


if __name__ == "__main__":
    main(sys.argv[1:])
