"""On each held-out task, talking beats silence, and silence beats random play."""

import importlib
from contextlib import closing

import pytest

from commrl.pipelines.config import resolve
from commrl.pipelines.run import evaluate
from commrl.pipelines.run.restoring import assemble
from commrl.recipes import random_play

pytest.importorskip("vmas")


@pytest.mark.parametrize(
    ("name", "episodes", "over_random", "over_silence"),
    [
        ("microgrid", 64, 250, 150),
        ("shark", 12, 100, 100),
        ("leaks", 1000, 1.5, 40),
        ("relay", 128, 15, 25),
        ("gantry", 64, 1, 20),
        ("tugs", 64, 1, 20),
        ("rally", 64, 15, 40),
        ("airstrip", 500, 100, 25),
    ],
)
def test_talking_pays(name, episodes, over_random, over_silence, root, monkeypatch):
    monkeypatch.syspath_prepend(root / "benchmarks" / "unseen")
    script = importlib.import_module(f"{name}_script")

    def played(method, loss=0):
        config = resolve("random-play", f"{name}:{name.title()}", {"channel.loss": loss})
        policy, env = assemble(config, method.parts)
        with closing(env):
            return evaluate(policy, config, episodes, seed=0, env=env)["return"]

    silent = played(script, loss=1)
    assert silent > played(random_play) + over_random
    assert played(script) > silent + over_silence
