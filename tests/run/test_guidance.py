"""Starting from a trained run, yardsticks, the general preset, and what a run finds at its end."""

import csv
import json
from dataclasses import replace

import pytest
import torch
from support import assert_same_run, train_small

from commrl.components import RandomGate, Scripted
from commrl.core.errors import InputError
from commrl.core.settings import as_record
from commrl.pipelines.config import resolve
from commrl.pipelines.policy import Parts
from commrl.pipelines.run.findings import _late_rise
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api, commnet
from commrl.recipes.cli.main import main

BRIEF = {"eval": {"episodes": 256, "points": 1}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    settings = {"model.width": 24, "model.agent_id": True, "seed": 1}
    summary = api.train("commnet", "beacon", BRIEF, settings, out=folder, quiet=True)
    assert summary["return"] > 0.95 and summary["findings"] == []
    return folder


@pytest.mark.parametrize("change", [{}, {"env.agents": 5}, {"channel.bits": 3}], ids=str)
@pytest.mark.thorough
def test_a_run_that_starts_from_a_team_never_falls_far_below_it(trained, tmp_path, change):
    settings = {"frames": 6000, "eval": {"points": 6, "episodes": 128}}
    api.train("commnet", "beacon", settings, change, init=trained, out=tmp_path, quiet=True)
    curve = [float(row["return"]) for row in csv.DictReader((tmp_path / "metrics.csv").open())]
    assert min(curve) > 0.85 and curve[-1] > 0.9


def test_it_resumes_exactly_without_its_source_and_refuses_another_method(tmp_path):
    source = train_small("gin", "beacon", {"frames": 100}, out=tmp_path / "source")["folder"]
    settings = {"frames": 300, "init": source}
    train_small("gin", "beacon", settings, out=tmp_path / "whole")
    with pytest.raises(Interrupted):
        train_small("gin", "beacon", settings, out=tmp_path / "broken", seconds=0)
    with pytest.raises(InputError, match="holds a team of gin, not of commnet"):
        api.train("commnet", "beacon", init=source, out=tmp_path / "other")
    with pytest.raises(InputError, match="does not fit"):
        api.train("gin", "blocker", init=source, out=tmp_path / "other")
    assert not (tmp_path / "other").exists()
    (tmp_path / "source").rename(tmp_path / "gone")
    api.resume(tmp_path / "broken", quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def first_door(config, env):
    return Parts(head=Scripted(lambda seen: torch.zeros_like(seen[..., 0]).long(), env.obs_size))


def test_yardsticks_play_a_runs_episodes_and_are_runs_themselves(trained, tmp_path, capsys):
    scores = api.evaluate(trained, episodes=2000, beside=["random-play", first_door])
    assert scores["beside/random-play"] == pytest.approx(1 / 5, abs=0.02)
    settings = {"seed": 1, "eval.episodes": 2000}
    alone = api.train(first_door, "beacon", settings, out=tmp_path, quiet=True)
    assert alone["return"] == alone["success"] == scores["beside/first_door"] and alone["finished"]
    assert main(["eval", str(trained), "--json", "--beside", "random-play"]) == 0
    assert "beside/random-play" in json.loads(capsys.readouterr().out)
    for method, why in [("silent", "no yardstick"), ("heuristic", "no heuristic")]:
        with pytest.raises(InputError, match=why):
            api.evaluate(trained, beside=[method])


def test_a_scenarios_heuristic_scores_as_it_does_in_vmas(tmp_path):
    vmas = pytest.importorskip("vmas")
    from vmas.scenarios.balance import HeuristicPolicy

    env, policy, earned = vmas.make_env("balance", 256, seed=0), HeuristicPolicy(True), 0
    seen, running = env.reset(), torch.ones(256, dtype=torch.bool)
    for _ in range(40):
        actions = [
            policy.compute_action(x, a.u_range) for x, a in zip(seen, env.agents, strict=True)
        ]
        seen, rewards, done, _ = env.step(actions)
        earned, running = earned + torch.stack(rewards).mean(0) * running, running & ~done
    settings = {"env.horizon": 40, "eval.episodes": 256}
    found = api.train("heuristic", "vmas/balance", settings, out=tmp_path, quiet=True)
    assert found["return"] == pytest.approx(
        earned.mean().item(), abs=4 * earned.std().item() / 256**0.5 * 2**0.5
    )


def test_a_script_reports_its_score_and_no_training(tmp_path, capsys):
    api.train(first_door, "beacon", {"eval.episodes": 8}, out=tmp_path)
    said = capsys.readouterr().err
    assert "nothing to learn" in said and "\nreturn " in said and " frames" not in said


def deaf(config, env):
    return replace(commnet.parts(config, env), gate=RandomGate(0))


@pytest.mark.parametrize(
    ("method", "settings", "said"),
    [
        ("silent", {"optim.lr": 0, "frames": 100}, "no better than random play"),
        (deaf, {"frames": 100}, "gates have closed"),
        ("commnet", {"channel.loss": 1, "frames": 30_000}, "messages are not used"),
    ],
)
@pytest.mark.thorough
def test_a_run_ends_with_what_applies(tmp_path, method, settings, said):
    summary = api.train(method, "beacon", BRIEF, settings, out=tmp_path, quiet=True)
    assert said in " ".join(summary["findings"])
    assert json.loads((tmp_path / "summary.json").read_text())["findings"] == summary["findings"]


def test_only_a_clear_late_rise_counts():
    def rise(scores):
        return _late_rise([{"frames": i, "return": x} for i, x in enumerate(scores.tolist())])

    assert rise(torch.arange(21.0)) == pytest.approx(6)
    assert rise(torch.arange(21.0).clamp(max=12)) == pytest.approx(0, abs=1e-9)
    assert sum(rise(torch.randn(21)) > 0 for _ in range(200)) < 15


@pytest.mark.parametrize("learner", ["qmix", "ippo"])
def test_the_general_preset_gives_every_task_what_an_unknown_one_gets(learner):
    def settings(task, preset):
        record = as_record(resolve("immac", task, {"preset": preset, "learner": learner}))
        return {name: x for name, x in record.items() if name not in ("env", "task", "preset")}

    unknown = settings("mine:make", "tuned")
    assert settings("blocker", "general") == settings("combat/3m", "general") == unknown
    assert settings("blocker", "tuned") != unknown
