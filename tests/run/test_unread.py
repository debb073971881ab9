"""A setting that was given and never read is refused, wherever it was given."""

import pytest
from support import train_small

from commrl.core.errors import InputError
from commrl.core.reading import UnreadError
from commrl.pipelines.study.folder import StudyFolder
from commrl.recipes import api
from commrl.recipes.attack import attack
from commrl.recipes.cli.main import main
from commrl.recipes.sweep import sweep

OWN_GATE = """
from dataclasses import replace
from commrl.components import OpenGate
from commrl.recipes import immac

def parts(config, env):
    assert getattr(config.own, "factor", 2) > 0
    return replace(immac.parts(config, env), gate=OpenGate(), rounds=1)
"""
LATE = """
from commrl.pipelines.learning import *

def train(run):
    config, env, policy = run.config, run.env, run.policy
    buffer = EpisodeBuffer(env, 64, 4)
    loss = EpisodeQLoss(policy, ScaledQMixer(env, 4), config.train, config.q)
    updater = Updater(loss, config.optim)
    for episodes in run.collections(EpisodeCollector(env, policy), buffer=buffer, loss=loss):
        buffer.extend(episodes)
        if len(buffer) > 12:
            updater.step(loss(buffer.sample()))
    assert config.own.at_the_end == 1
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gate.py").write_text(OWN_GATE)


@pytest.mark.parametrize(
    ("method", "idle", "switch"),
    [
        ("commnet", {"liars.kind": "random"}, {"liars.count": 1}),
        ("commnet", {"liars.lag": 2}, {"liars.count": 1, "liars.kind": "replaying"}),
        ("commnet", {"channel.burst": 4}, {"channel.loss": 0.2}),
        ("commnet", {"channel.bid_bits": 4}, {"channel.budget": 1}),
        ("commnet", {"defence.trim": 1}, {"defence.average": "trimmed"}),
        ("commnet", {"defence.warmup": 1}, {"defence.alike": True}),
        ("commnet", {"defence.clip": 0.5}, {"receiver.kind": "importance"}),
        ("commnet", {"receiver.signature": 8}, {"receiver.kind": "tarmac"}),
        ("commnet", {"novelty.lr": 0.1}, {"gate.kind": "importance"}),
        ("commnet", {"ppo.epochs": 2}, {"learner": "ippo"}),
        ("commnet", {"eval.greedy": False}, {"learner": "reinforce"}),
        ("commnet", {"optim.smoothing": 0.5}, {"optim.kind": "rmsprop"}),
        ("commnet", {"q.mixer": 8, "learner": "vdn"}, {"learner": "qmix"}),
        ("commnet", {"gin.eta": 1}, None),
        ("commnet", {"channel.teams": "shared"}, None),
        ("commnet", {"log.project": "mine"}, None),
        ("gin", {"pg.action_scale": 1}, None),
        ("silent", {"channel.loss": 0.2}, None),
    ],
)
def test_a_setting_is_refused_until_something_reads_it(method, idle, switch, tmp_path):
    with pytest.raises(UnreadError, match=f"^{next(iter(idle))} was given"):
        train_small(method, "beacon", idle, {"frames": 10**9}, out="run")
    assert not (tmp_path / "run").exists()
    if switch:
        assert train_small(method, "beacon", idle, switch, {"frames": 1}, out="run")["finished"]


def test_values_that_turn_something_off_or_are_overridden_are_accepted():
    off = {"channel.loss": 0, "liars.count": 0, "defence.reliability": False, "frames": 1}
    layers = {"gate.rate": 0.3, "channel.burst": "none"}, {"gate.kind": "open"}
    assert train_small("immac", "beacon", off, *layers, out="run")["send_rate"] == 1


@pytest.mark.parametrize("idle", ["own.factr", "gate.rate", "message.rounds"])
def test_a_recipe_must_read_its_own_settings_and_keep_the_parts_that_read_ours(idle, capsys):
    command = ["train", "immac", "beacon", "--recipe", "gate.py", "--own.factor", "3"]
    assert main([*command, f"--{idle}", "1" if idle == "gate.rate" else "3", "--quiet"]) == 2
    assert f"{idle} was given, but gate.py on beacon" in capsys.readouterr().err


def test_a_loop_may_warm_up_and_read_a_setting_late(tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    settings = {"train.envs": 6, "train.gamma": 0.5, "own.at_the_end": 1, "frames": 200}
    settings |= {"eval.episodes": 4, "eval.points": 1}
    assert api.train("silent", "beacon", settings, recipe="late.py", quiet=True)["finished"]


def test_a_config_file_is_held_to_the_same_rule(tmp_path, capsys):
    (tmp_path / "a.toml").write_text("[ppo]\nclip = 0.1\nepochs = 2")
    (tmp_path / "empty").mkdir()
    assert main(["train", "immac", "beacon", "--config", "a.toml", "--out", "empty"]) == 2
    assert "ppo.clip and ppo.epochs were given" in capsys.readouterr().err
    assert not list((tmp_path / "empty").iterdir())


def test_commands_that_open_a_run(tmp_path, capsys):
    train_small("commnet", "beacon", {"frames": 1}, out="run")
    for command in ("eval", "render --out a.gif", "export --out export"):
        name, *rest = command.split()
        assert main([name, "run", *rest, "--channel.burst", "4"]) == 2
        assert "channel.burst was given" in capsys.readouterr().err
    with pytest.raises(UnreadError, match=r"^defence.clip was given"):
        attack("run", {"defence.clip": 0.5, "liars.lr": 0.1, "liars.lag": 2}, out="attack")
    assert not (tmp_path / "attack").exists()


@pytest.mark.parametrize(
    ("text", "idle"),
    [
        ('methods = ["silent", "commnet"]\nsettings.receiver.signature = 8', "receiver.signature"),
        ('methods = ["silent", "commnet"]\ngrid.ppo.clip = [0.1, 0.2]', "ppo.clip"),
        ('methods = ["immac", {method = "silent", settings.novelty.lr = 0.1}]', "novelty.lr"),
        ('methods = [{method = "immac", recipe = "gate.py"}]\ngrid.own.factr = [1]', "own.factr"),
        ('methods = ["commnet"]\nstress.channel.burst = [4]', "channel.burst"),
    ],
)
def test_a_study_refuses_what_none_of_its_runs_reads(text, idle, tmp_path):
    (tmp_path / "study.toml").write_text(f'tasks = ["beacon"]\nseeds = [1]\n{text}')
    with pytest.raises(InputError, match=f"{idle} was given"):
        sweep("study.toml", out="out")
    assert not (tmp_path / "out").exists()


def test_a_studys_settings_need_one_reader_and_its_grid_multiplies_only_readers(
    tmp_path, monkeypatch
):
    (tmp_path / "study.toml").write_text("""
        methods = ["silent", "tarmac", "gin"]
        tasks = ["beacon"]
        seeds = [1]
        settings = { q.batch = 4, pg.entropy = 0.1 }
        grid = { receiver.signature = [4, 8], env.agents = [3, 5] }
        stress.channel.loss = [0.5]
    """)
    monkeypatch.setattr("commrl.recipes.sweep.run_all", lambda *arguments: {})
    sweep("study.toml", out="out")
    runs = StudyFolder("out").read_manifest()["runs"]
    labels = ["silent", "tarmac receiver.signature=4", "tarmac receiver.signature=8", "gin"]
    arenas = ["beacon env.agents=3", "beacon env.agents=5"]
    assert [(run["label"], run["arena"]) for run in runs] == [
        (x, y) for x in labels for y in arenas
    ]
