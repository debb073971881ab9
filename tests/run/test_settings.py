from dataclasses import asdict

import pytest
from support import METHODS

from commrl import envs
from commrl.core.errors import InputError
from commrl.pipelines.config import names, read_toml, resolve
from commrl.recipes import catalog


def test_every_name_has_a_recipe():
    for learner in names.LEARNERS:
        assert catalog.find_recipe(resolve("immac", "beacon", {"learner": learner})).train


@pytest.mark.parametrize("preset", names.PRESETS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.thorough
def test_every_task_has_defaults_that_survive_storage(method, preset):
    for task in envs.TASKS:
        config = resolve(method, task, {"preset": preset})
        assert resolve(method, task, asdict(config)) == config


def test_later_layers_win_and_text_is_read_by_type():
    config = resolve(
        "immac",
        "blocker",
        {"seed": 1, "optim": {"lr": 0.5, "final-lr-share": 1}, "learner": "qmix"},
        {"seed": "2", "frames": "1e6", "env.fresh": "FALSE", "learner": "vdn", "log.project": "1"},
    )
    assert (config.seed, config.frames, config.env.fresh, config.learner) == (
        2,
        10**6,
        False,
        "vdn",
    )
    assert (config.optim.lr, config.optim.final_lr_share, config.log.project) == (0.5, 1.0, "1")


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([{"gate.rate": 0.2}, {"gate.threshold": 0.1}], ("importance", None, 0.1)),
        ([{"preset": "paper"}, {"gate.rate": 0.2}], ("importance", 0.2, None)),
        ([{"gate.rate": 0.2}, {"gate.kind": "random"}], ("random", 0.2, None)),
        ([{"preset": "paper"}, {"gate.kind": "learned"}], ("learned", None, None)),
    ],
)
def test_a_choice_of_gate_replaces_the_one_before(layers, expected):
    gate = resolve("immac", "blocker", *layers).gate
    assert (gate.kind, gate.rate, gate.threshold) == expected


def test_paper_presets():
    immac = resolve("immac", "blocker", {"preset": "paper"})
    assert (immac.learner, immac.gate.threshold, immac.novelty.weight_decay) == ("qmix", 0, 0)
    assert immac.receiver.count_silent and not immac.receiver.standardise
    assert not immac.message.remember and immac.message.width is None
    gin = resolve("curious-gin", "traffic-junction/easy", {"preset": "paper"})
    assert (gin.gin.eta, gin.gin.centred, gin.gin.update_each_round) == (-10, False, True)
    assert not gin.model.shared
    assert -1 < resolve("curious-gin", "beacon").gin.eta < 0 < resolve("gin", "beacon").gin.eta


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    path = tmp_path / "settings.toml"
    path.write_text("# δ\nseed = 3\n\n[gate]\nrate = 0.1", encoding=encoding, newline=newline)
    assert read_toml(path) == {"seed": 3, "gate": {"rate": 0.1}}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"seed = 1\nrate = 0,1", "line 2"),
        ("a = 1".encode("utf-16"), "UTF-8"),
        (b"#" * 2**20, "large"),
    ],
    ids=["comma", "utf-16", "huge"],
)
def test_unreadable_files(tmp_path, data, message):
    (tmp_path / "settings.toml").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_toml(tmp_path / "settings.toml")
