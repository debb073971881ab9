"""Files of each format, as they were first written. They are never written again."""

import csv
import json
import runpy
import shutil

import pytest
from torch import nn

from commrl.components import ObservationEncoder
from commrl.core import keys
from commrl.pipelines.report.writing import report
from commrl.pipelines.run import RunFolder
from commrl.recipes import api, sweep


@pytest.fixture
def stored(root, tmp_path):
    return shutil.copytree(root / "tests" / "run" / "format-1", tmp_path / "stored")


def test_a_run_opens_and_continues(stored):
    run = RunFolder(stored / "run")
    summary, scores = json.loads(run.summary.read_text()), api.evaluate(run.path)
    shared = {name: x for name, x in summary.items() if name in scores}
    assert len(shared) >= 6 and {name: scores[name] for name in shared} == pytest.approx(
        shared, rel=0.05
    )
    assert api.resume(run.path, frames=192, quiet=True)["frames"] == 192
    rows = list(csv.DictReader(run.metrics.read_text().splitlines()))
    assert [row["frames"] for row in rows] == ["96", "192"]


def test_a_study_is_reported_found_complete_and_its_runs_continue(stored):
    study = stored / "study"
    summaries = {path: path.read_bytes() for path in study.rglob("summary.json")}
    assert sweep.sweep(stored / "study.toml", out=study, quiet=True) == {}
    assert {path: path.read_bytes() for path in study.rglob("summary.json")} == summaries
    analysis = report(study)
    assert not analysis.missing and [row.label for row in analysis.rows] == ["gin", "immac"]
    reported = sorted(row.scores["return"].value for row in analysis.rows)
    assert reported == sorted(json.loads(text)["return"] for text in summaries.values())
    for path, text in summaries.items():
        assert api.evaluate(path.parent)["return"] == pytest.approx(json.loads(text)["return"])
        assert api.resume(path.parent, frames=150, quiet=True)["frames"] >= 150


@pytest.mark.parametrize("name", ["separate", "own-gate", "outside", "attack/learned"])
def test_runs_that_rested_on_a_fault_evaluate_alike_and_continue(stored, name):
    pytest.importorskip("vmas")
    run = RunFolder(stored / name)
    options = {"recipe": stored / "my_gate.py"} if name == "own-gate" else {}
    options |= {"task": "odd_tasks:Stored"} if name == "outside" else {}
    summary, scores = json.loads(run.summary.read_text()), api.evaluate(run.path, **options)
    for figure in ("return", "length", "send_rate", "bits_per_step"):
        assert scores[figure] == pytest.approx(summary[figure])
    frames = summary["frames"] + 1
    assert api.resume(run.path, frames=frames, quiet=True, **options)["frames"] >= frames
    assert api.evaluate(run.path, **options)["length"] == summary["length"]


def test_a_stored_mappo_keeps_its_local_critic_and_its_momentum_moves_to_muon(stored):
    run = RunFolder(stored / "separate")
    before = run.read_checkpoint()["updater"]["optimizers"][0]["state"]
    api.resume(run.path, quiet=True)
    config, (_, muon) = run.read_config()[0], run.read_checkpoint()["updater"]["optimizers"]
    assert (config.learner, config.pg.critic) == ("mappo", "local")
    momenta = [state["momentum_buffer"] for state in muon["state"].values()]
    assert len(momenta) >= 3
    assert all(any(x.equal(old["exp_avg"]) for old in before.values()) for x in momenta)


def test_a_stored_buffers_rewards_go_back_to_the_tasks_own_scale(stored):
    pytest.importorskip("vmas")
    api.resume(stored / "outside", frames=97, task="odd_tasks:Stored", quiet=True)
    paid = RunFolder(stored / "outside").read_checkpoint()["buffer"]["steps"][
        keys.after(keys.REWARD)
    ]
    assert paid[paid > 0].tolist() == pytest.approx([30] * (paid > 0).sum(), rel=0.2)


def test_a_run_of_format_2_opens_with_its_mode_and_thresholds(root, tmp_path):
    run = RunFolder(shutil.copytree(root / "tests" / "run" / "format-2", tmp_path / "run"))
    summary, scores = json.loads(run.summary.read_text()), api.evaluate(run.path)
    for figure in ("return", "send_rate", "greedy"):
        assert scores[figure] == pytest.approx(summary[figure])
    assert api.resume(run.path, frames=192, quiet=True)["frames"] == 192


@pytest.mark.parametrize("method", ["tmc", "masia"])
def test_weights_stored_under_former_names_load(tmp_path, method):
    settings = {"frames": 48, "train.envs": 4, "eval.episodes": 4, "learner": "vdn"}
    api.train(method, "beacon", settings, out=tmp_path, quiet=True)
    run = RunFolder(tmp_path)
    state, scores = run.read_checkpoint(), api.evaluate(tmp_path)
    for part in ("policy", "loss"):
        state[part] = {name.replace(".project.", ".drive."): x for name, x in state[part].items()}
    assert any(".drive." in name for name in state["policy"])
    run.write_checkpoint(state)
    assert api.evaluate(tmp_path)["return"] == scores["return"]
    assert api.resume(tmp_path, frames=96, quiet=True)["frames"] == 96


def test_a_users_own_weights_keep_their_names(stored):
    run = RunFolder(stored / "own-gate")
    encoder = nn.Sequential(ObservationEncoder(256, 4, image=(16, 16, 1))).state_dict()
    old = {name.replace(".convolutions.", ".eyes."): x for name, x in encoder.items()}
    own = {"1.drive.weight": 0, "1.eyes.weight": 0}
    assert old.keys() != encoder.keys()
    run.write_checkpoint({"policy": old | own})
    assert run.read_checkpoint()["policy"].keys() == (encoder | own).keys()


@pytest.mark.parametrize("own", [True, False])
def test_an_export_runs_with_its_own_runtime_and_with_todays(stored, root, own):
    pytest.importorskip("onnxruntime")
    runtime = stored / "export" / "agent.py" if own else root / "pipelines/export/runtime.py"
    agent = runpy.run_path(str(runtime))["Agent"](stored / "export")
    expected = json.loads((stored / "export-step.json").read_text())
    payload = agent.send(expected["observation"])
    agent.act({1: payload})
    assert payload.hex() == expected["payload"]
    assert agent.probabilities.tolist() == pytest.approx(expected["probabilities"], abs=1e-5)


@pytest.mark.parametrize("own", [True, False])
def test_an_export_of_format_2_plays_its_test_vectors(root, own):
    pytest.importorskip("onnxruntime")
    folder = root / "tests" / "run" / "format-2-export"
    runtime = folder / "agent.py" if own else root / "pipelines/export/runtime.py"
    vectors = json.loads((folder / "vectors.json").read_text())
    agent = runpy.run_path(str(runtime))["Agent"](folder, vectors["index"], seed=0)
    for step in vectors["steps"]:
        if step["born"]:
            agent.reset()
        (exchange,), said = step["rounds"], agent.send(step["observation"], step["alive"])
        assert {str(to): payload.hex() for to, payload in said.items()} == exchange["outbox"]
        agent.act({int(sender): bytes.fromhex(x) for sender, x in exchange["inbox"].items()})
        assert agent.probabilities.tolist() == pytest.approx(step["probabilities"], abs=1e-5)
