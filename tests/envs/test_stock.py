"""Every stock VMAS scenario and mpe2 task trains briefly. Select with `-m slow`."""

import pkgutil

import pytest
import torch
from support import small

from commrl.pipelines.run import RunFolder
from commrl.recipes import api

vmas, mpe2 = pytest.importorskip("vmas"), pytest.importorskip("mpe2")
STOCK = [f"vmas/{name}" for name in (*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios)]
STOCK += [
    f"pettingzoo/mpe2.{module.name}"
    for module in pkgutil.iter_modules(mpe2.__path__)
    if module.name.rpartition("_v")[2].isdecimal()
]


@pytest.mark.slow
@pytest.mark.parametrize("task", STOCK)
def test_it_trains_under_mappo(tmp_path, task):
    settings = {"learner": "mappo", "env.horizon": 5, "frames": 30, "gate.rate": 1}
    summary = api.train(
        "immac",
        task,
        small("immac", task, settings),
        settings,
        {"eval.episodes": 4, "eval.points": 1},
        out=tmp_path,
        quiet=True,
    )
    before = RunFolder(tmp_path).read_checkpoint()["policy"]
    api.resume(tmp_path, frames=summary["frames"] + 1, quiet=True)
    after = RunFolder(tmp_path).read_checkpoint()["policy"]
    moved = [not torch.equal(before[name], after[name]) for name in before if "recur" in name]
    assert moved and all(moved) and summary["bits_per_step"] > 0
