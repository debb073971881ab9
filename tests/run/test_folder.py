"""What a run writes, and what opening one may and may not do."""

import csv
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from support import FIELD, PAIRS, build, train_small

from commrl.core import keys
from commrl.core.errors import InputError
from commrl.pipelines.learning.playing import play
from commrl.pipelines.run import RunFolder, evaluation
from commrl.pipelines.run.metrics import HEADLINE
from commrl.recipes import api


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    settings = {"frames": 480, "gate.kind": "importance"}
    train_small("gin", "predator-prey/easy-competitive", settings, out=out)
    return out


@pytest.fixture
def run(original, tmp_path):
    return RunFolder(shutil.copytree(original, tmp_path / "run"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}


def test_the_files(run):
    record = json.loads(run.config.read_text())
    assert record["format"] == 2 and record["settings"]["env"]["mode"] == "competitive"
    assert {"commrl", "torch", "torchrl"} <= record["versions"].keys()
    rows = list(csv.DictReader(run.metrics.read_text().splitlines()))
    assert [(row["frames"], row["episodes"]) for row in rows] == [("240", "4"), ("480", "16")]
    last = {name: float(value) for name, value in rows[-1].items()}
    assert last["importance"] > 0 and 0 < last["true_reports"] < 1
    assert sum(last[f"synchrony/{agent}"] for agent in range(3)) == pytest.approx(0, abs=1e-6)
    summary = json.loads(run.summary.read_text())
    assert summary["wall_seconds"] > 0 and summary["cpu_seconds"] > 0
    assert all(summary[name] == last[name] for name in ("frames", *HEADLINE))
    assert run.curves.read_bytes().startswith(b"\x89PNG")


def test_eval_repeats_the_summary_and_changes_nothing(run):
    before, summary = contents(run), json.loads(run.summary.read_text())
    scores = api.evaluate(run.path)
    assert scores == {name: summary[name] for name in scores}
    assert api.evaluate(run.path, seed=5)["importance"] != scores["importance"]
    assert api.evaluate(run.path, episodes=300)["episodes"] == 300
    assert contents(run) == before


def test_an_existing_run_or_other_content_is_never_overwritten(run):
    before = contents(run)
    for taken in (run.path, run.path.parent, run.metrics):
        with pytest.raises(InputError, match="already in use"):
            api.train("silent", "beacon", out=taken)
    assert contents(run) == before


def test_default_folders_do_not_collide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {train_small("silent", "beacon", {"frames": 1})["folder"] for _ in "ab"}
    assert len(folders) == 2


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        ("config", lambda data: data[:50], "damaged"),
        ("config", lambda data: b"[]", "not commrl's"),
        ("config", lambda data: data.replace(b'"format": 2', b'"format": 3'), "upgrade commrl"),
        ("config", lambda data: data.replace(b'"width": 12', b'"width": 13'), "does not fit"),
        ("config", lambda data: data.replace(b'"recipe": null', b'"recipe": "os.py"'), "--recipe"),
        ("checkpoint", lambda data: data[: len(data) // 2], "damaged"),
        ("checkpoint", lambda data: b"", "damaged"),
        ("checkpoint", lambda data: data[:300] + b"??" + data[302:], "damaged"),
    ],
)
@pytest.mark.parametrize("command", [api.evaluate, api.resume])
def test_a_spoilt_folder_gets_a_message_and_is_left_alone(run, command, file, spoil, message):
    path = getattr(run, file)
    path.write_bytes(spoil(path.read_bytes()))
    before = contents(run)
    with pytest.raises(InputError, match=message):
        command(run.path)
    assert contents(run) == before


def test_results_without_a_checkpoint_are_not_trained_over(run):
    run.checkpoint.unlink()
    with pytest.raises(InputError, match="no checkpoint"):
        api.resume(run.path)


def test_opening_never_unpickles(run, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, lambda *_, **__: pytest.fail("unpickled"))
    assert api.resume(run.path, frames=600, quiet=True)["frames"] == 600
    np.savez(run.checkpoint, tree=np.array([{}], dtype=object))
    with pytest.raises(InputError, match="damaged"):
        api.evaluate(run.path)


def test_tensorboard_gets_the_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = {"frames": 200, "log.tensorboard": True}
    summary = train_small("immac", "beacon", settings, out=tmp_path)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("return")[-1]
    assert (logged.step, logged.value) == pytest.approx((summary["frames"], summary["return"]))


def test_wandb_gets_the_metrics_offline(tmp_path):
    pytest.importorskip("wandb")
    settings = {"frames": 200, "log.wandb": "offline"}
    train_small("immac", "beacon", settings, out=tmp_path)
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"bits_per_step" in log.read_bytes()


@pytest.mark.parametrize(("method", "learner"), [x for x in PAIRS if x[0] not in FIELD])
@pytest.mark.thorough
def test_shared_weights_run_with_another_team_size(tmp_path, method, learner):
    settings = {"learner": learner, "frames": 1}
    settings |= {"pg.critic": "central"} if learner == "reinforce" else {}
    settings |= {} if method == "silent" else {"gate.kind": "open"}
    train_small(method, "beacon", settings, out=tmp_path)
    four, seven = (api.evaluate(tmp_path, {"env.agents": n}) for n in (4, 7))
    assert seven["bits_per_step"] == four["bits_per_step"] / 4 * 7
    assert (seven["bits_per_step"] > 0) == (method != "silent") and seven["length"] == 8


def test_a_team_that_learned_to_guess_the_state_runs_at_another_size(tmp_path):
    train_small("commnet", "predator-prey/easy", {"frames": 1}, out=tmp_path)
    (three, config), (five, _) = (api.load(tmp_path, {"env.predators": n}) for n in (3, 5))
    pairs = list(zip(three.parameters(), five.parameters(), strict=True))
    assert config.train.guess_state and sum(not torch.equal(*pair) for pair in pairs) == 2
    assert api.evaluate(tmp_path, {"env.predators": 5})["bits_per_step"] == 5 * 32 * 32


def test_evaluation_refuses_what_the_weights_cannot_do(run):
    with pytest.raises(InputError, match="does not fit"):
        api.evaluate(run.path, {"env.size": 6})
    with pytest.raises(InputError, match="fixed by training"):
        api.evaluate(run.path, {"gate.rate": 0.1})
    with pytest.raises(InputError, match=r"liars\.kind was given"):
        api.evaluate(run.path, {"liars.kind": "stuck"})


def test_all_methods_meet_the_same_episodes(monkeypatch):
    starts = []

    def watched(env, policy, explore, **options):
        episodes = play(env, policy, explore, **options)
        starts.append(episodes[keys.STATE][:, 0])
        return episodes

    monkeypatch.setattr(evaluation, "play", watched)
    for method, learner in [("silent", "qmix"), ("gin", "reinforce"), ("ic3net", "mappo")]:
        config, _, policy = build(method, "predator-prey/easy", {"learner": learner, "env.size": 2})
        evaluation.evaluate(policy, config, evaluation.BATCH + 9, seed=3)
    first, *others = torch.cat(starts).chunk(3)
    assert all(torch.equal(first, other) for other in others)
    assert not torch.equal(first[:9], first[-9:])
