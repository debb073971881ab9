"""From a trained team to a fleet: faulty robots, a frontier, and C agents on a real socket."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import build, train_small

from commrl.core import keys
from commrl.core.errors import CommrlError, InputError
from commrl.pipelines.learning.playing import play
from commrl.recipes import api, outputs
from commrl.recipes.cli.main import main
from commrl.recipes.frontier import frontier

needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    settings = {"seed": 1, "model.width": 24, "eval": {"episodes": 200, "points": 1}}
    assert api.train("commnet", "beacon", settings, out=folder, quiet=True)["return"] > 0.95
    return folder


def seen_with(kind, task="predator-prey/easy", **more):
    faults = {"count": 1, "first": 1, "kind": kind, "after": 2} | more
    _, env, policy = build("commnet", task, {"faults": faults, "train.envs": 200})
    return play(env, policy, explore=True)[:, :6]


def test_a_sensor_fails_for_the_named_robot_from_the_named_step():
    blind, stuck = (seen_with(kind)[keys.OBSERVATION] for kind in ("blind", "stuck"))
    assert (
        not blind[:, 2:, 1].any() and blind[:, :2, 1].any(-1).all() and blind[:, :, 0].any(-1).all()
    )
    assert stuck[:, 2:, 1].eq(stuck[:, 2:3, 1]).all() and not stuck[:, 1, 1].equal(stuck[:, 2, 1])
    assert not stuck[:, 5, 0].equal(stuck[:, 2, 0])
    noisy = seen_with("noisy", "beacon", noise=0.05)[keys.OBSERVATION]
    error = noisy - noisy.round()
    assert error[:, 2:, 1].std() == pytest.approx(0.05, rel=0.05)
    assert not error[:, :2].any() and not error[:, :, [0, 2, 3]].any()


@pytest.mark.thorough
def test_a_robot_that_drops_out_sends_nothing_and_no_longer_follows_its_policy(team):
    episodes = seen_with("dropout", "beacon")
    assert episodes[keys.BITS][0, :, 1, 0].bool().tolist() == [True] * 2 + [False] * 4
    assert episodes[keys.after(keys.AGENT_TERMINATED)][0, :, 1, 0].nonzero().tolist() == [[1]]
    scores = api.evaluate(team, {"faults": {"count": 4, "kind": "dropout"}}, episodes=500)
    assert scores["return"] == scores["success"] == pytest.approx(0.2, abs=0.06)  # all pick door 0
    with pytest.raises(InputError, match="within the 4 agents"):
        api.evaluate(team, {"faults": {"count": 2, "first": 3}})


def test_evaluation_shows_each_robots_return(tmp_path, capsys):
    train_small("silent", "predator-prey/easy", {"frames": 100}, out=tmp_path)
    assert main(["eval", str(tmp_path), "--json", "--faults.count", "1", "--episodes", "64"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert len(set(scores["agent_returns"])) == 3
    assert np.mean(scores["agent_returns"]) == pytest.approx(scores["return"], abs=1e-5)


@pytest.mark.thorough
def test_a_frontier_spans_a_hundredfold_and_each_point_is_a_run(team, tmp_path):
    frontier(team, out=tmp_path, quiet=True)
    rows = list(csv.DictReader((tmp_path / "frontier.csv").open()))
    bits, earned = (np.array([float(row[x]) for row in rows]) for x in ("bits_per_step", "return"))
    assert bits[-1] == 4 * 24 * 32 > 100 * bits[0] and (np.diff(bits) > 0).all()
    assert (np.diff(earned) > -0.1).all() and earned[bits <= 32].max() > 0.9 > earned[0]
    again = api.evaluate(tmp_path / rows[1]["folder"], episodes=200, seed=1 ^ 1)
    assert (again["return"], again["bits_per_step"]) == (earned[1], bits[1])
    whole, source = (api.load(x)[0].state_dict() for x in (tmp_path / rows[-1]["folder"], team))
    torch.testing.assert_close(whole, source, rtol=0, atol=0)
    assert (tmp_path / "frontier.png").is_file()
    with pytest.raises(InputError, match="already in use"):
        frontier(team, out=tmp_path)


@pytest.mark.thorough
def test_one_export_serves_any_fleet_up_to_its_size_and_names_whom_it_distrusts(tmp_path):
    pytest.importorskip("onnxscript")
    from commrl.pipelines.export.runtime import Agent

    settings = {"frames": 200, "env.agents": 2, "model.agent_id": True, "channel.loss": 0.1}
    run = train_small("commnet", "beacon", settings, out=tmp_path / "run")
    guarded = {"env.agents": 4, "defence": {"reliability": True, "warmup": 8, "rate": 0.05}}
    manifest = outputs.export(run["folder"], guarded, out=tmp_path / "export")
    assert manifest["agents"] == 4 and manifest["trained_on"]["loss"] == 0.1
    agents, alive = [Agent(tmp_path / "export", i) for i in range(3)], [True, True, True, False]
    chance = np.random.default_rng(0)
    for _ in range(100):
        said = {i: x.send(np.eye(17)[chance.integers(12)], alive) for i, x in enumerate(agents)}
        said[2] = np.full(12, 0.5, "<f4").tobytes()
        actions = [agent.act(said) for agent in agents]
    assert 2 in agents[0].distrusted and 3 not in agents[0].distrusted and len(actions) == 3


@needs_c
@pytest.mark.thorough
def test_c_agents_over_udp_score_as_eval_does_and_the_check_notices_a_fault(team, tmp_path, root):
    pytest.importorskip("emx_onnx_cgen")
    from commrl.pipelines.export import to_c

    coded, folder = {"channel.bits": 4}, tmp_path / "export"
    outputs.export(team, coded, out=folder, c=True)
    fleet = [sys.executable, root / "examples" / "udp_fleet.py", folder, "300", "0.6", "2"]
    ran = json.loads(subprocess.run(fleet, capture_output=True, check=True).stdout)
    radio = {"channel.loss": 0.6, "channel.delay": 2}
    expected = api.evaluate(team, coded, radio, episodes=2000)["return"]
    assert ran["return"] == pytest.approx(expected, abs=0.06) and 0.4 < expected < 0.9
    assert not any("alloc(" in path.read_text() for path in (folder / "c").iterdir())
    source = folder / "c" / "agent.c"
    source.write_text(source.read_text().replace("COMMRL_CLEARED * sizeof(float)", "0"))
    with pytest.raises(CommrlError, match="step 5 differs"):
        to_c._checked(folder / "c")
