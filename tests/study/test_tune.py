"""`commrl tune`."""

import csv
import json

import pytest
from support import SMALL

from commrl.core.errors import InputError
from commrl.pipelines.config import read_toml, resolve
from commrl.pipelines.study.search import Search
from commrl.recipes import tune
from commrl.recipes.cli.main import main

pytest.importorskip("optuna")

# Its score is decided by one setting: the share of steps on which it does nothing.
DIAL = """
import torch
from commrl.components import Chain, Part
from commrl.core import keys
from commrl.recipes import silent
from commrl.core.settings import Settings, setting
from dataclasses import dataclass, replace

@dataclass(frozen=True, kw_only=True)
class Own(Settings):
    idle: float = setting(0.1, "chance of doing nothing", 0, 1)

class Idle(Part):
    replayed = True

    def __init__(self, idle):
        super().__init__([keys.ACTION], [keys.ACTION])
        self.idle = idle

    def compute(self, action):
        return 4 * (torch.rand(action.shape) < self.idle)  # the others scan, at a cost

def parts(config, env):
    own = silent.parts(config, env)
    return replace(own, head=Chain(own.head, Idle(config.own.idle)))
"""


def study(folder, extra=""):
    (folder / "dial.py").write_text(DIAL)
    sizes = SMALL | {"frames": 360, "learner": "'vdn'", "eval.episodes": 64}
    settings = "".join(f"{name} = {value}\n" for name, value in sizes.items())
    (folder / "study.toml").write_text(
        'methods = [{ method = "dial.py", name = "=dial" }, "random-play"]\ntasks = ["sensor"]\n'
        f"seeds = [1]\nstress = {{}}\n[settings]\n{settings}[tune]\ntrials = 8\n{extra}"
    )
    return folder / "study.toml"


@pytest.mark.thorough
def test_a_search_finds_the_better_setting_prunes_resumes_and_reruns_the_winner(tmp_path):
    file, out = study(tmp_path, "space.own.idle = { low = 0, high = 1 }"), tmp_path / "out"
    assert tune.tune(file, out=out, trials=4, quiet=True) == {}
    first = {path: path.stat().st_mtime for path in out.glob("trials/*/*/*/summary.json")}
    assert main(["tune", str(file), "--out", str(out), "--trials", "12", "--quiet"]) == 0
    assert len(first) == 4 and first == {path: path.stat().st_mtime for path in first}
    rows = list(csv.DictReader((out / "trials.csv").open()))
    assert len({row["seed"] for row in rows} - {"1"}) == 12 and rows[0]["method"] == "'=dial"
    assert {row["state"] for row in rows} == {"complete", "pruned"} and not rows[0]["own.idle"]
    best = max(rows, key=lambda row: float(row["return"] or "-inf"))
    assert float(best["return"]) > float(rows[0]["return"])
    settings = read_toml(out / "settings" / "dial-on-sensor.toml")
    assert resolve(tmp_path / "dial.py", "sensor", settings).own.idle == float(best["own.idle"])
    assert "train.envs" not in rows[0]  # the study fixed it
    runs = json.loads((out / "study" / "study.json").read_text())["runs"]
    stored = json.loads((out / "study" / runs[0]["folder"] / "config.json").read_text())["settings"]
    assert (stored["seed"], stored["own"]["idle"]) == (1, float(best["own.idle"]))
    assert [run["label"] for run in runs] == ["=dial", "random-play"]
    assert main(["report", str(out / "study")]) == 0


@pytest.mark.thorough
def test_a_recipe_files_typed_settings_are_searched(tmp_path):
    file = study(tmp_path, "space.own.idle = [0.9]")
    entries = '{ method = "dial.py", name = "=dial" }, "random-play"'
    file.write_text(file.read_text().replace(entries, '{ method = "silent", recipe = "dial.py" }'))
    assert tune.tune(file, out=tmp_path / "out", trials=2, quiet=True) == {}
    rows = csv.DictReader((tmp_path / "out" / "trials.csv").read_text().splitlines())
    assert [(row["state"], row["own.idle"]) for row in rows] == [
        ("complete", ""),
        ("complete", "0.9"),
    ]


@pytest.mark.parametrize(
    ("extra", "why"),
    [
        ("trails = 3", "did you mean 'trials'"),
        ("seed = 0", "some of the study's seeds"),
        ("space.optim.lt = [1]", "did you mean 'optim.lr'"),
        ("space.ppo.clip = [0.1]", "never reads it"),
        ("space.own.idle = { low = 0, high = 2 }", r"own.idle must be finite and in \[0, 1\]"),
        ("space.optim.lr = { low = 0, high = 1, log = true }", "the range of optim.lr"),
        ("space.optim.lr = 3", "must be a list"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(tmp_path, extra, why):
    with pytest.raises(InputError, match=why):
        tune.tune(study(tmp_path, extra), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_sampler_closes_in_on_the_best_value():
    search, tried = Search({"optim.lr": {"low": 0, "high": 1}}, resolve("silent", "beacon"), 0), []
    for _ in range(30):
        tried.append((trial := search.ask()).params["optim.lr"])
        search.tell(trial, "complete", -abs(tried[-1] - 0.8))
    assert sorted(tried[-11:])[5] == pytest.approx(0.8, abs=0.1)
