"""A team on a poor radio: beside a scripted one, and trained for a range of losses.

python benchmarks/radio.py gather|vary SEED [SEED ...]
"""

import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

from commrl.recipes import api

EXAMPLES = Path(__file__).parents[1] / "examples"
RADIO = {"channel": {"bytes": 2, "loss": 0.2, "burst": 4, "delay": 1, "range": 1}}
GATHER = {"env.horizon": 60, "eval": {"episodes": 2000, "points": 1}}
LOSSES = (0, 0.2, 0.5)


def train(out: str, method: Any, task: str, *settings: Any) -> Any:
    return api.train(method, task, *settings, out=tempfile.mkdtemp(dir=out), quiet=True)


def gather(out: str, seed: dict[str, int]) -> None:
    script = train(out, EXAMPLES / "gather_script.py", "gather:Gather", GATHER, RADIO, seed)
    alone = api.evaluate(script, {"channel": {"loss": 1, "burst": None}})["return"]
    team = train(out, "commnet", "gather:Gather", GATHER, RADIO, seed)
    share = (team["return"] - alone) / (script["return"] - alone)
    print(
        f"{seed}: script {script['return']:.3f}, unheard {alone:.3f}; commnet {team['return']:.3f} "
        f"in {team['cpu_seconds']:.0f} CPU-s, {share:.0%} of the script's gain",
        flush=True,
    )


def vary(out: str, seed: dict[str, int]) -> None:
    """Beacon with four steps, in which a lost packet has few chances to be made up for."""
    short = {"env.horizon": 4, "eval.points": 1} | seed
    varied = train(out, "commnet", "beacon", short, {"channel": {"loss": 0.5, "vary": 1}})
    for loss in LOSSES:
        own = train(out, "commnet", "beacon", short, {"channel.loss": loss})["return"]
        scores = api.evaluate(varied, {"channel.loss": loss})
        print(
            f"{seed}, loss {loss}: trained there {own:.3f}, on all {scores['return']:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    sys.path.append(str(EXAMPLES))
    with tempfile.TemporaryDirectory() as scratch:
        for word in sys.argv[2:]:
            {"gather": gather, "vary": vary}[sys.argv[1]](scratch, {"seed": int(word)})
