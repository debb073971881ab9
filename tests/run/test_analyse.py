"""`commrl analyse`: scripted teams with known answers, and trained ones of every kind."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from support import METHODS, SMALL, quick_options

from commrl.core.errors import InputError
from commrl.pipelines.config import resolve
from commrl.pipelines.messages.influence import jackknifed_information
from commrl.pipelines.messages.measuring import measure
from commrl.pipelines.report.writing import report
from commrl.pipelines.run.restoring import assemble
from commrl.recipes import api
from commrl.recipes.analyse import analyse, analyse_all
from commrl.recipes.cli.main import main


def findings(parts, partner=None, **settings):
    config = resolve("commnet", "copying_task:Coins", {"eval.greedy": True}, settings)
    policy, env = assemble(config, parts)
    return measure(policy, config, env, 256, 0, partner=partner and assemble(config, partner)[0])


@pytest.fixture(scope="module")
def scripted():
    pytest.importorskip("pettingzoo")
    from copying_task import scripted

    return scripted


def test_a_team_that_obeys_a_fair_bit_has_one_bit_of_influence(scripted):
    found, dump, _ = findings(scripted())
    assert found["influence"] == pytest.approx(1, abs=0.02) and found["influence_control"] == 0
    assert found["intact"] == 2 and found["intact_interval"] == [2, 2]
    assert [found["muted"], found["shuffled"]] == pytest.approx([1, 1], abs=0.12)
    assert [x["return"] for x in found["muted_sender"]] == pytest.approx([1.5, 1.5], abs=0.08)
    # What it says is its own coin, and what it does follows the other's.
    assert found["consistency"] == pytest.approx(0, abs=0.02)
    assert found["probes"]["info/first_coin"]["score"] == 1
    assert found["probes"]["next action"]["score"] < 0.6
    assert found["attention"] == [[0, 1], [1, 0]] and found["send_rate_by_step"] == [[1, 1]] * 2
    assert torch.equal(dump["message"], 2 * dump["observation"] - 1)
    assert torch.equal(dump["action"], dump["observation"][..., 0].flip(-1).long())


def test_a_team_that_ignores_its_inbox_has_no_influence_and_loses_nothing(scripted):
    found = findings(scripted(own=True)).figures
    assert found["influence"] == 0 and found["intact"] == found["muted"] == found["shuffled"]
    assert found["shuffled_change_interval"] == [0, 0]
    assert found["consistency"] == pytest.approx(1, abs=0.02)  # it is high, though nobody listens


def test_a_doubtful_listener_takes_what_a_noisy_channel_would_carry(scripted):
    wrong = 1 / (1 + math.e)
    carried = 1 + wrong * math.log2(wrong) + (1 - wrong) * math.log2(1 - wrong)
    assert findings(scripted(trust=1)).figures["influence"] == pytest.approx(carried, abs=0.03)


def test_influence_is_that_of_what_arrives_over_the_link(scripted):
    late = findings(scripted(), **{"channel.delay": 1}).figures  # nothing arrives in the first step
    assert late["influence"] == pytest.approx(0.5, abs=0.02)
    assert findings(scripted(), **{"channel.graph": "0>1"}).figures[
        "influence_on"
    ] == pytest.approx([0, 1], abs=0.03)


def test_cross_play_fails_between_dialects_that_each_work_alone(scripted):
    assert findings(scripted(), partner=scripted()).figures["cross_play"] == 2
    found = findings(scripted(-1), partner=scripted()).figures
    assert (found["intact"], found["cross_play"], found["cross_play_change"]) == (2, 0, -2)


def test_the_estimate_is_right_for_gaussian_actions():
    torch.manual_seed(0)
    mean = torch.randn(4000, 16)
    likelihoods = torch.distributions.Normal(mean[:, None], 1).log_prob(
        torch.normal(mean, 1)[..., None]
    )
    assert jackknifed_information(likelihoods).mean() == pytest.approx(0.5, abs=0.02)


@pytest.fixture(scope="module")
def beacon(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "beacon"
    api.train("immac", "beacon", {"gate.rate": 0.1, "frames": 40_000}, out=out, quiet=True)
    return out


@pytest.mark.thorough
def test_the_command_finds_beacons_door_after_the_cue_and_changes_nothing(beacon, capsys):
    before = {path: path.read_bytes() for path in beacon.rglob("*") if path.is_file()}
    assert main(["analyse", str(beacon), "--json", "--with", str(beacon)]) == 0
    found = json.loads(capsys.readouterr().out)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert (
        found["intact"]
        == found["cross_play"]
        == api.evaluate(beacon, episodes=512)["return"]
        > 0.95
    )
    assert found["muted"] < 0.45 and found["shuffled"] < 0.45 and found["influence"] > 0.05
    assert found["probes"]["door, after the cue"]["score"] > 0.95
    assert found["probes"]["door, before the cue"]["score"] < 0.3
    dump = np.load(beacon / "analysis" / "analysis-episodes.npz")
    assert dump["message"].shape[:3] == dump["observation"].shape[:3] == (512, 8, 4)
    assert dump["sent"].mean() == pytest.approx(0.1, abs=0.015)
    assert not dump["message"][~dump["sent"]].any()
    assert dump["reward"].mean(2).sum(1).mean() == pytest.approx(found["intact"])
    assert len(list((beacon / "analysis").glob("*.pdf"))) == 6


@pytest.mark.parametrize(
    ("method", "task", "settings"),
    [
        ("silent", "blocker", {}),
        (
            "gin",
            "traffic-junction/easy",
            {"channel.loss": 0.2, "defence.reliability": True, "defence.warmup": 1},
        ),
        ("tarmac", "combat/3m", {"channel.codebook": 3}),
        ("ic3net", "predator-prey/easy", {"env.prey_is_agent": True, "model.shared": False}),
        ("commnet", "beacon", {"liars.count": 1, "liars.kind": "gradient", "learner": "ippo"}),
        ("immac-tarmac", "hallway", {"env.delay": 3, "learner": "vdn"}),
        ("commnet", "switch", {}),
        ("commnet", "vmas/navigation", {"env.horizon": 5}),
    ],
)
@pytest.mark.thorough
def test_any_team_plays_as_it_is_evaluated_and_with_its_twin(method, task, settings):
    from commrl.pipelines.run import evaluate

    if task.startswith("vmas"):
        pytest.importorskip("vmas")
    config = resolve(
        method, task, SMALL, {"env": quick_options(task), "eval.greedy": True}, settings
    )
    (policy, env), twin = assemble(config, METHODS[method]), assemble(config, METHODS[method])[0]
    scores = evaluate(policy, config, 16, 3, env=env)
    found = measure(policy, config, env, 16, 3, partner=twin).figures
    expected = scores.get("team_return/0", scores.get("honest_return", scores["return"]))
    assert found["intact"] == pytest.approx(expected, abs=1e-5)
    if method in ("silent", "tarmac", "commnet"):  # others draw, and a twin draws again
        assert found["cross_play"] == pytest.approx(found["intact"], abs=1e-5)
    json.dumps(found, allow_nan=False)


def test_runs_that_differ_cannot_be_mixed(beacon, tmp_path):
    api.train("commnet", "beacon", SMALL, {"frames": 64}, out=tmp_path / "other", quiet=True)
    with pytest.raises(InputError, match="same parts"):
        analyse(beacon, partner=tmp_path / "other", out=tmp_path / "found")
    with pytest.raises(InputError, match="no team 1"):
        analyse(beacon, team=1, out=tmp_path / "found")
    assert not (tmp_path / "found").exists()


@pytest.mark.thorough
def test_seeds_cross_play_and_a_report_shows_only_current_analyses(beacon, tmp_path):
    shutil.copytree(beacon, tmp_path / "a")
    api.train(
        "immac",
        "beacon",
        {"gate.rate": 0.1, "frames": 40_000, "seed": 1},
        out=tmp_path / "b",
        quiet=True,
    )
    found, missing = analyse_all(tmp_path, episodes=64)
    assert not missing and len(found) == 2
    assert all(run["cross_play"] < run["intact"] - 0.1 for run in found.values())
    (row,) = report(tmp_path).rows
    assert row.messages["cross_play"] == [run["cross_play"] for run in found.values()]
    assert (tmp_path / "report-analysis.tex").exists()
    analyse(tmp_path / "b", {"channel.loss": 0.5}, episodes=8)
    again = report(tmp_path)
    assert not again.rows[0].messages and "changed settings" in again.missing[0]
    assert not (tmp_path / "report-analysis.tex").exists()
