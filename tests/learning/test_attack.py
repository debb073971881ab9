"""Liars do harm, and what a poor link teaches: small runs with values to check."""

import json

import pytest

from commrl import envs
from commrl.core.errors import InputError
from commrl.pipelines.run import RunFolder
from commrl.recipes import api
from commrl.recipes.attack import attack

FEW = {"eval.episodes": 256, "eval.points": 1}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    out = tmp_path_factory.mktemp("team")
    gated = {"gate.rate": 0.1, "novelty.kind": "rnd"}
    assert api.train("immac", "beacon", FEW, gated, out=out, quiet=True)["return"] > 0.97
    return out


@pytest.mark.thorough
def test_an_attack_trains_a_harmful_liar_and_leaves_the_team_alone(team, tmp_path):
    before = RunFolder(team).checkpoint.read_bytes()
    report = attack(team, {"defence.clip": 0.9}, out=tmp_path, frames=20_000, quiet=True)
    assert report == json.loads((tmp_path / "attack.json").read_text())
    score = {name: row["undefended"]["honest_return"] for name, row in report["liars"].items()}
    # Muted, the liar keeps its cue to itself in a quarter of the episodes.
    assert score["muted"] == pytest.approx(0.75 + 0.25 / 5, abs=0.08)
    assert score["learned"] < score["muted"] - 0.3 and score["inflating"] < score["muted"]
    worst = report["worst"]["undefended"]
    assert report["damage"]["undefended"] == score["muted"] - score[worst]
    # How much inflating harms a team differs sevenfold between seeds. The clip undoes most of it.
    regained = report["liars"]["inflating"]["defended"]["honest_return"] - score["inflating"]
    assert regained > (score["muted"] - score["inflating"]) / 2

    assert RunFolder(team).checkpoint.read_bytes() == before
    frozen, trained = (
        RunFolder(p).read_checkpoint()["policy"] for p in (tmp_path / "learned", team)
    )
    trained |= RunFolder(team).read_checkpoint()["history"]["settled"]
    assert all(frozen[name].equal(weights) for name, weights in trained.items())


def test_a_trained_team_meets_links_that_it_never_saw(team):
    def score(settings):
        return api.evaluate(team, settings)["return"]

    assert score({"channel.bits": 8}) > 0.97 and score({"channel.loss": 1}) < 0.46
    # The witness knows, and each of the others hears the cue or guesses; some hear it second-hand.
    assert 0.25 + 0.75 * (0.5 + 0.5 / 5) < score({"channel.loss": 0.5}) < 0.9
    with pytest.raises(InputError, match="holds no such learned liar"):
        score({"liars.count": 1})


def test_a_budget_added_to_a_method_with_no_importance_finds_the_cue(tmp_path):
    api.train("commnet", "beacon", FEW, {"frames": 1}, out=tmp_path, quiet=True)
    policy, _ = api.load(tmp_path, {"channel.budget": 1})
    steps = envs.make("beacon", 200).rollout(4, policy)
    cued = steps["agents", "observation"][..., -5:].any(-1)
    assert steps["agents", "sent"][cued].float().mean() > 0.8  # by lot, it would be 0.25


@pytest.mark.thorough
def test_messages_learn_with_no_reward_by_guessing_observations(tmp_path):
    settings = {"train.task_weight": 0, "train.guess_observations": 1, "frames": 60_000}
    errors = {}
    for method in ("gin", "silent"):
        more = {"learner": "reinforce", "train.envs": 32, "eval.points": 4}
        api.train(method, "beacon", FEW, settings, more, out=tmp_path / method, quiet=True)
        last = RunFolder(tmp_path / method).read_checkpoint()["history"]["rows"][-1]
        errors[method] = last["train/loss_observations"]
    # Unheard, the mean of three agents' symbols has a variance of ¾ / 3.
    assert errors["gin"] < 0.15 < 0.24 < errors["silent"]
