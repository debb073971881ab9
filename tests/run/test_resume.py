"""One seed gives one result, however the run is broken off."""

import json
import signal
from pathlib import Path

import pytest
import torch
from support import assert_same_run, on_update, train_small

from commrl.core.errors import DivergedError, InputError
from commrl.pipelines.run import RunFolder, archive
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api

CASES = [
    ("immac", "blocker", {"learner": "qmix", "env.fresh": False, "frames": 1500}),
    ("immac", "predator-prey/medium", {"learner": "vdn", "gate.kind": "learned", "frames": 1500}),
    ("gin", "traffic-junction/easy", {"frames": 900}),
    ("gin", "beacon", {"preset": "paper", "frames": 300}),
    (
        "gin",
        "beacon",
        {"liars.count": 1, "defence.reliability": True, "defence.warmup": 1, "frames": 400},
    ),
    (
        "commnet",
        "beacon",
        {"channel.bits": 2, "channel.budget": 2, "channel.loss": 0.2, "frames": 400},
    ),
    # Large enough for the oneDNN product.
    ("gin", "predator-prey/easy", {"model.width": 128, "train.envs": 64, "frames": 4000}),
    (
        "immac-tarmac",
        "traffic-junction/easy",
        {"learner": "mappo", "pg.critic": "central", "frames": 600},
    ),
]


def train(out, *settings, method="immac", task="beacon"):
    return train_small(method, task, {"frames": 400}, *settings, out=out)


@pytest.mark.parametrize(("method", "task", "settings"), CASES, ids=str)
@pytest.mark.thorough
def test_ctrl_c_saves_and_resume_ends_where_an_unbroken_run_does(
    tmp_path, monkeypatch, method, task, settings
):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(whole, settings, method=method, task=task)
    on_update(monkeypatch, 5, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted, match="commrl resume"):
        train(broken, settings, method=method, task=task)
    saved = RunFolder(broken).read_checkpoint(["history"])["history"]["frames"]
    assert 0 < saved < settings["frames"]
    torch.manual_seed(99)
    api.resume(broken, quiet=True)
    assert_same_run(whole, broken)


@pytest.mark.parametrize("write", range(1, 9))
def test_dying_at_any_write_loses_nothing(tmp_path, monkeypatch, write):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    monkeypatch.setattr("commrl.pipelines.run.curves.draw", lambda file, *_: file.write(b"png"))
    settings = {"frames": 140, "log.checkpoint_seconds": 0, "eval.points": 1}
    train(whole, settings)
    replace, calls = Path.replace, []

    def failing(self, target):
        calls.append(None)
        if len(calls) == write:
            raise OSError("No space left on device")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", failing)
    try:
        train(broken, settings)
    except OSError:
        if (broken / "summary.json").exists():  # it never runs ahead of the last checkpoint
            saved = RunFolder(broken).read_checkpoint(["history"])["history"]
            assert saved["frames"] == json.loads((broken / "summary.json").read_text())["frames"]
        api.resume(broken, quiet=True) if write > 1 else train(broken, settings)
    assert len(calls) > write
    assert_same_run(whole, broken)
    assert {path.name for path in broken.iterdir()} == {path.name for path in whole.iterdir()}
    assert json.loads((broken / "summary.json").read_text())["finished"]


def test_the_seed_decides_the_result_and_evaluation_does_not(tmp_path):
    variants = {"a": {}, "watched": {"eval.points": 7, "eval.curve_episodes": 9}, "b": {"seed": 1}}
    weights = {}
    for name, settings in variants.items():
        train(tmp_path / name, settings)
        weights[name] = torch.cat([w.flatten() for w in api.load(tmp_path / name)[0].parameters()])
    assert torch.equal(weights["a"], weights["watched"])
    assert not torch.equal(weights["a"], weights["b"])


def test_extending_a_run_keeps_its_schedules(tmp_path):
    train(tmp_path / "long", {"frames": 800, "train.schedule_frames": 400})
    train(tmp_path / "extended")
    assert api.resume(tmp_path / "extended", frames=800, quiet=True)["frames"] >= 800
    long, extended = (RunFolder(tmp_path / name).read_checkpoint() for name in ("long", "extended"))
    torch.testing.assert_close(long["loss"], extended["loss"], rtol=0, atol=0)
    with pytest.raises(InputError, match="already run"):
        api.resume(tmp_path / "extended", frames=500)


def test_another_thread_count_continues_and_says_so(tmp_path, capsys):
    train(tmp_path)
    api.resume(tmp_path, frames=500, threads=2)
    assert "threads was 1, now 2" in capsys.readouterr().err


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    settings = {"log.checkpoint_seconds": 0, "learner": "qmix", "eval.points": 1}
    train(whole, settings)
    on_update(monkeypatch, 8, lambda losses: losses.set("loss_td", losses["loss_td"] / 0))
    with pytest.raises(DivergedError, match=r"loss_td is inf after 144 frames.*checkpoint is kept"):
        train(broken, settings)
    assert RunFolder(broken).read_checkpoint(["history"])["history"]["frames"] == 144
    api.resume(broken, quiet=True)
    assert_same_run(whole, broken)


def test_an_archive_keeps_types_and_nesting(tmp_path):
    state = {"a": {1: (2.5, None, [True, "x"]), ("b", "c"): {"tensor": "text"}}}
    with (tmp_path / "state").open("wb") as file:
        archive.write(file, state | {"t": torch.tensor(3, dtype=torch.int32)})
    read = archive.read(tmp_path / "state")
    torch.testing.assert_close(read.pop("t"), torch.tensor(3, dtype=torch.int32))
    assert read == state


def test_resuming_a_finished_run_changes_no_result(tmp_path):
    first = train(tmp_path)
    again = api.resume(tmp_path, quiet=True)
    assert api.resume(tmp_path, quiet=True) == again
    assert again["cpu_seconds"] <= first["cpu_seconds"] and again["return"] == first["return"]
