"""Figures that could be wrong without a word: send rates, modes, intervals, trust and studies."""

import json

import pytest
import torch
from scipy import stats
from support import train_small

from commrl import envs
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.pipelines.config import resolve
from commrl.pipelines.report.writing import report
from commrl.pipelines.run import RunFolder, metrics
from commrl.pipelines.run.evaluation import fresh_episodes
from commrl.pipelines.statistics import difference
from commrl.pipelines.study.plan import read_study
from commrl.recipes import api, outputs, sweep
from commrl.recipes.cli.main import main

BRIEF = {"eval.points": 1, "eval.episodes": 1000}
STUDY = """
methods = ["commnet"]
tasks = ["beacon"]
seeds = {seeds}
stress.channel.loss = [0.5]
settings = {{ frames = {frames}, train.envs = 4, eval.episodes = 64, eval.points = 1 }}
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("spread", {"channel.codebook": 4, "gate.bits": 2, "frames": 2000, "env.horizon": 20}),
        ("blocker", {"gate.rate": 0.3, "frames": 2000}),
        ("predator-prey/easy", {"gate.rate": 0.2, "frames": 5000}),
        ("predator-prey/easy", {"channel.codebook": 4, "gate.bits": 4, "env.prey_is_agent": True}),
        ("traffic-junction/easy", {"gate.kind": "random", "gate.bits": 2000}),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_a_gate_meets_its_target_as_it_is_evaluated(task, settings):
    summary = api.train("immac", task, BRIEF, {"frames": 1}, settings, out="run", quiet=True)
    figure, name = (
        ("bits_per_step", "gate.bits") if "gate.bits" in settings else ("send_rate", "gate.rate")
    )
    assert summary[figure] == pytest.approx(settings[name], rel=0.1)
    assert api.evaluate("run")[figure] == summary[figure]


@pytest.mark.parametrize("kind", ["importance", "random", "learned"])
@pytest.mark.thorough
def test_every_gate_keeps_its_bits_when_the_coding_or_the_team_changes(kind):
    train_small(
        "immac", "beacon", BRIEF, {"gate": {"kind": kind, "bits": 100}, "frames": 200}, out="run"
    )
    for changes in ({}, {"channel.bits": 4}, {"env.agents": 9}):
        assert api.evaluate("run", changes)["bits_per_step"] == pytest.approx(100, rel=0.1)


@pytest.mark.thorough
def test_an_export_has_the_threshold_that_was_evaluated(tmp_path):
    pytest.importorskip("onnxscript")
    from commrl.pipelines.export.runtime import Agent

    train_small("immac", "beacon", BRIEF, {"gate.bits": 100, "frames": 200}, out="run")
    bits = outputs.export("run", {"channel.bits": 4}, out="export")["message"]["bits"]
    agent, seen = Agent("export", seed=0), envs.make("beacon", 60).rollout(8)[keys.OBSERVATION]
    sent = []
    for life in seen.transpose(1, 2).flatten(0, 1).numpy():
        agent.reset()
        for observation in life:
            sent.append(agent.send(observation) is not None)
            agent.act({})
    assert 4 * bits * sum(sent) / len(sent) == pytest.approx(100, rel=0.1)


def test_the_mode_is_chosen_recorded_and_exported():
    pytest.importorskip("vmas"), pytest.importorskip("onnxscript")
    task = "odd_tasks:Dither"
    summary = train_small("silent", task, {"frames": 1, "model.agent_id": False}, out="run")
    assert summary["greedy"] is False and summary["return"] > 10
    assert api.evaluate("run", task=task)["return"] == summary["return"]
    assert api.evaluate("run", {"eval.greedy": True}, task=task)["return"] < 5
    assert outputs.export("run", out="export", task=task)["greedy"] is False


def test_the_returns_interval_is_students_over_episodes(capsys):
    train_small("silent", "beacon", {"frames": 1}, out="run")
    assert main(["eval", "run", "--episodes", "300", "--json"]) == 0
    interval, (policy, config) = (
        json.loads(capsys.readouterr().out)["return_interval"],
        api.load("run"),
    )
    each = torch.cat([metrics.returns(batch) for batch in fresh_episodes(policy, config, 300, 0)])
    assert interval == pytest.approx(stats.ttest_1samp(each.double(), 0).confidence_interval())
    assert main(["eval", "run"]) == 0 and "return_interval" in capsys.readouterr().out
    assert api.evaluate("run", episodes=1)["return_interval"] is None


def test_an_unpaired_difference_is_welchs():
    first, second = [1.0, 2.5, 2.0], [0.0, 3.0, -4.0, 1.0]
    theirs = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert difference(first, second, paired=False)[0][1:] == pytest.approx(theirs)


@pytest.mark.parametrize(
    ("settings", "link"),
    [({}, {}), ({"model.agent_id": False, "env.gap": 0}, {"channel.noise": 0.3})],
    ids=["roles and ids", "noise"],
)
@pytest.mark.thorough
def test_a_defence_trusts_a_healthy_team_and_names_a_broken_sender(settings, link, capsys):
    pytest.importorskip("vmas")
    task = "odd_tasks:Roles"
    train_small("commnet", task, settings, {"frames": 1, "eval.greedy": True}, out="run")
    defended = link | {"defence": {"reliability": True, "alike": True, "rate": 0.02, "warmup": 12}}
    healthy = api.evaluate("run", defended, task=task)
    assert min(healthy[f"trust/{sender}"] for sender in range(4)) > 0.98
    flags = "--defence.reliability true --defence.rate 0.02 --defence.warmup 12 --env.broken b"
    assert main(["eval", "run", "--task", task, "--json", *flags.split()]) == 0
    printed = capsys.readouterr()
    trust = [json.loads(printed.out)[f"trust/{sender}"] for sender in range(4)]
    assert trust.pop(1) < 0.1 and "distrusts agent 1 (" in printed.err
    assert min(trust) > 0.6  # of a healthy agent's three judges, only the broken one doubts it


def swept(tmp_path, monkeypatch, seeds="[1, 2]", frames="64"):
    """The runs that a sweep found to do, which it then does in this process."""
    (tmp_path / "study.toml").write_text(STUDY.format(seeds=seeds, frames=frames))
    done = []

    def run_all(pool, jobs, folder, quiet):
        for job in jobs:
            sweep.work(job, folder.path / job.folder, "cpu", None)
            done.append(RunFolder(folder.path / job.folder))

    monkeypatch.setattr(sweep, "run_all", run_all)
    sweep.sweep("study.toml", out="out")
    return done


def test_a_new_seed_gets_its_siblings_settings(tmp_path, monkeypatch):
    first, _ = swept(tmp_path, monkeypatch)
    rules = resolve.__globals__["_rules"]()
    monkeypatch.setitem(rules, "tune", [*rules["tune"], {"optim": {"lr": 0.5}}])
    (third,) = swept(tmp_path, monkeypatch, "[1, 2, 3]")
    assert third.read_config()[0].optim.lr == first.read_config()[0].optim.lr != 0.5
    assert [len(row.seeds) for row in report("out").rows] == [3]


@pytest.mark.thorough
def test_an_extended_run_is_measured_again_and_never_pooled(tmp_path, monkeypatch):
    *_, last = swept(tmp_path, monkeypatch, "[1, 2, 3]")
    api.resume(last.path, frames=128, quiet=True)
    analysis = report("out")
    assert [(row.label, list(row.seeds)) for row in analysis.rows] == [
        ("commnet", [1, 2]),
        ("commnet frames=128", [3]),
    ]
    assert not analysis.rows[1].first.stress and "sweep again" in analysis.missing[0]
    assert [run.path for run in swept(tmp_path, monkeypatch, "[1, 2, 3]")] == [last.path]
    extended = report("out").rows[1].first
    assert extended.stress["none"]["return"] == extended.scores["return"]


@pytest.mark.parametrize(
    "spellings",
    [
        ("frames = 300", 'frames = "300"', "frames = 3e2"),
        ("gate.rate = 1", "gate.rate = 1.0", 'gate.rate = "1"'),
        ("env.agents = 3", 'env = {agents = "3"}'),
        ("model.shared = false", 'model.shared = "False"'),
    ],
)
def test_how_a_value_is_spelt_does_not_change_its_runs(tmp_path, spellings):
    def folder(line):
        text = f'methods = "immac"\ntasks = "beacon"\nseeds = [1]\n[settings]\n{line}'
        (tmp_path / "study.toml").write_text(text)
        return read_study(tmp_path / "study.toml").jobs()[0].folder

    assert len(set(map(folder, spellings))) == 1


@pytest.mark.parametrize("name", ["report.html", "report-scores.csv"])
@pytest.mark.thorough
def test_a_report_replaces_only_its_own_files(tmp_path, name):
    train_small("silent", "beacon", {"frames": 1}, out="all/run")
    mine, notes = tmp_path / "all" / name, tmp_path / "all" / "report-notes.png"
    notes.write_text("mine")
    for _ in range(2):  # first beside no report, and then over one
        mine.write_text("mine")
        with pytest.raises(InputError, match=f"{name} was not written by commrl"):
            report("all")
        assert mine.read_text() == notes.read_text() == "mine"
        mine.unlink()
        report("all")
    assert report("all").rows
