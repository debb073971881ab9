"""Default settings learn. The quick cases run by default, and the rest with `-m slow`."""

import pytest
from support import PAIRS

from commrl.recipes import api

QUICK = [
    ("immac", "vdn"),
    ("gin", "reinforce"),
    ("tarmac", "mappo"),
    ("ic3net", "qmix"),
    ("silent", "qmix"),
]


def train(out, method, task, settings):
    return api.train(method, task, {"seed": 7, "eval.points": 1}, settings, out=out, quiet=True)


@pytest.mark.parametrize(
    ("method", "learner"),
    [pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow) for pair in PAIRS],
)
@pytest.mark.thorough
def test_beacon_is_solved_by_messages_and_only_by_them(tmp_path, method, learner):
    score = train(tmp_path, method, "beacon", {"learner": learner})["return"]
    assert 0.3 < score <= 0.42 if method == "silent" else score >= 0.9


@pytest.mark.thorough
def test_novelty_finds_the_cue_where_a_random_gate_does_not(tmp_path):
    novelty, chance = (
        train(tmp_path / kind, "immac", "beacon", {"gate.kind": kind, "gate.rate": 0.1})
        for kind in ("importance", "random")
    )
    assert novelty["return"] >= 0.97 and chance["return"] < 0.7
    assert novelty["send_rate"] <= 0.12 and chance["send_rate"] == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("method", "task", "target"),
    [
        ("immac", "blocker", -2.45),
        pytest.param("gin", "predator-prey/easy-competitive", -0.13, marks=pytest.mark.slow),
    ],
)
@pytest.mark.thorough
def test_the_readmes_commands_reach_their_scores(tmp_path, method, task, target):
    assert train(tmp_path, method, task, {})["return"] >= target
