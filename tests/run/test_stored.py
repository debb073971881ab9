"""Files of format 1, as earlier releases wrote them. They are never written again."""

import csv
import json
import runpy
import shutil

import pytest

from commrl.pipelines.report.writing import report
from commrl.pipelines.run import RunFolder
from commrl.recipes import api, sweep


@pytest.fixture
def stored(root, tmp_path):
    return shutil.copytree(root / "tests" / "run" / "format-1", tmp_path / "stored")


def test_a_run_opens_and_continues(stored):
    run = RunFolder(stored / "run")
    summary, scores = json.loads(run.summary.read_text()), api.evaluate(run.path)
    assert scores == pytest.approx({name: summary[name] for name in scores}, rel=0.05)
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
