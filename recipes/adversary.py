"""The GIN paper's adversary experiment: a learned liar among predators who keep learning.

python recipes/adversary.py OUT [--liars.count 2 --env.predators 5 ...]
"""

import sys
from pathlib import Path
from typing import Any

from commrl.recipes import api
from commrl.recipes.cli.parser import parse

TASK = "predator-prey/easy-competitive"
TEAMS = {
    "ic3net": ("ic3net", {}),
    "gin": ("gin", {}),
    "gin-defended": ("gin", {"defence.reliability": True}),
}


def experiment(out: Path, settings: dict[str, Any]) -> None:
    print(f"{'team':14}{'liar':9}honest return  honest send rate  liar's synchrony")
    for team, (method, defence) in TEAMS.items():
        for kind in ("learned", "muted"):
            liar = {"liars.count": 1, "liars.kind": kind}
            run = api.train(method, TASK, liar, defence, settings, out=out / f"{team}-{kind}")
            synchrony = [f"{v:.3f}" for name, v in run.items() if name.startswith("synchrony/")]
            scores = f"{run['honest_return']:<15.3f}{run['honest_send_rate']:<18.3f}"
            print(f"{team:14}{kind:9}{scores}{''.join(synchrony[-1:])}", flush=True)


if __name__ == "__main__":
    args = parse(["train", *sys.argv[2:]])
    experiment(Path(sys.argv[1] if sys.argv[1:] else "runs/adversary"), args.settings)
