"""The benchmarks name runs that exist, and their harness works. Nothing here is timed."""

import importlib
import sys

import pytest
import scores
import speed
import turns
import versus

from commrl.pipelines.config import resolve
from commrl.recipes.cli.parser import parse


@pytest.mark.parametrize("name", ["combat_steps", "robustness", "seeds_at_once"])
def test_a_benchmark_describes_itself(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit):
        importlib.import_module(name).main()
    assert f"benchmarks/{name}.py" in " ".join(capsys.readouterr().out.split())


def test_every_scored_and_timed_run_has_valid_settings():
    runs = [parse(["train", *run.split()]) for group in scores.GROUPS.values() for run in group]
    wanted = [(run.method, run.task, run.settings) for run in runs]
    for method, task, *words in (row.ours.split() for row in versus.ROWS.values()):
        wanted.append((method, task, dict(word.split("=") for word in words)))
    for method, task, settings in wanted:
        assert resolve(method, task, settings).task == task


@pytest.mark.thorough
def test_a_run_is_timed_and_takes_turns(root):
    assert float(speed.measure("commnet", "beacon")) > 0
    ours = [sys.executable, root / "benchmarks" / "our_turns.py", "silent", "beacon"]
    (found,) = turns.race([[*ours, "train.compile=false"]], seconds=0, turns=1)
    assert found.per_cpu_second > 0
