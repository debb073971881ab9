"""The flash, RAM and time of a step of each method's C agent, at default sizes.

python benchmarks/c_agents.py [METHOD ...]
"""

import logging
import subprocess
import sys
import tempfile
from pathlib import Path

from commrl.pipelines.export.to_c import FLAGS
from commrl.recipes import METHODS, api, outputs

BRIEF = {"frames": 1, "eval": {"episodes": 4, "points": 1}}

if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    print("| | Flash, kB | RAM, kB | µs |\n|---|---|---|---|")
    for method in sys.argv[1:] or METHODS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            run = api.train(method, "predator-prey/easy", BRIEF, out=folder / "run", quiet=True)
            manifest = outputs.export(run, out=folder / "export", c=True)
            code = folder / "export" / manifest["models"][-1] / "c"
            sources = [path for path in code.glob("*.c") if path.name != "check.c"]
            subprocess.run(["cc", *FLAGS, "-fstack-usage", "-c", *sources], cwd=folder, check=True)
            sizes = subprocess.check_output(["size", "-t", *folder.glob("*.o")], text=True)
            flash = sum(map(int, sizes.splitlines()[-1].split()[:2]))
            frames = (
                x.split("\t")[1] for su in folder.glob("*.su") for x in su.read_text().splitlines()
            )
            ram = manifest["c"]["agent_bytes"] + max(map(int, frames))
            time = manifest["c"]["microseconds"]
            print(
                f"| `{method}` | {flash / 1000:.0f} | {ram / 1000:.0f} | {time:.1f} |", flush=True
            )
