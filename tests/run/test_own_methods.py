"""A method as one file or one function, and a policy in place of a folder."""

import csv
import json
import re
import shutil
from dataclasses import dataclass, replace

import pytest
import relay_task
import torch
from support import FIELD, METHODS, SMALL, assert_same_run, build, flags, loss_for, train_small

from commrl.components import Chain, Loss, OpenGate, RandomGate
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.core.settings import Settings, setting
from commrl.pipelines.config import names, resolve
from commrl.pipelines.learning import Updater
from commrl.pipelines.learning.playing import play
from commrl.pipelines.policy.link import connect
from commrl.recipes import api, attack, commnet, outputs
from commrl.recipes.analyse import analyse
from commrl.recipes.cli.main import main
from commrl.recipes.sweep import sweep

SHORT = {"frames": 100}


@pytest.mark.parametrize("method", FIELD)
@pytest.mark.thorough
def test_a_method_copied_out_of_the_package_trains_the_same(tmp_path, root, method):
    source = root / "recipes" / f"{method}.py"
    assert len(source.read_text(encoding="utf-8").splitlines()) <= 150
    shutil.copy(source, mine := tmp_path / "mine.py")
    settings = SHORT | {"preset": "paper", "model.embedding": 8}
    ours = train_small(method, "beacon", settings, out=tmp_path / "ours")
    train_small(mine, "beacon", settings, out=tmp_path / "mine")
    assert_same_run(tmp_path / "ours", tmp_path / "mine")
    assert api.load(tmp_path / "mine", recipe=mine)[1].method == "mine"
    assert api.evaluate(tmp_path / "mine", recipe=mine)["return"] == ours["return"]


def test_a_files_settings_are_typed_listed_and_only_late_ones_change(tmp_path, root, capsys):
    text = (root / "recipes" / "maic.py").read_text(encoding="utf-8")
    (file := tmp_path / "mine.py").write_text(f'{text}NAME = "my-maic"\n', encoding="utf-8")
    train, out = ["train", str(file), "beacon", *flags(SMALL | SHORT)], str(tmp_path / "run")
    assert main([*train, "--help"]) == 0 and "--own.prune" in capsys.readouterr().out
    for wrong, why in [("--own.width=wide", "a whole number"), ("--own.wdth=3", "never reads")]:
        assert main([*train, wrong, "--out", out]) == 2 and why in capsys.readouterr().err
    assert main([*train, "--own.width", "2", "--out", out]) == 0
    assert "my-maic" in (tmp_path / "run" / "config.json").read_text()
    assert main(["eval", out]) == 2 and "--recipe" in capsys.readouterr().err
    scoring = ["eval", out, "--recipe", str(file), "--json"]
    for share, bits in [(1, 0), (0.5, 6 * 96)]:
        assert main([*scoring, "--own.prune", str(share), "--episodes", "200"]) == 0
        assert json.loads(capsys.readouterr().out)["bits_per_step"] == pytest.approx(bits, 0.1)
    assert main([*scoring, "--own.width", "3"]) == 2 and "fixed by" in capsys.readouterr().err


@pytest.mark.thorough
def test_a_pruning_curve_of_a_file_is_one_study(tmp_path, root):
    shutil.copy(root / "recipes" / "ndq.py", tmp_path / "mine.py")
    settings = "".join(f"{name} = {value}\n" for name, value in (SMALL | SHORT).items())
    (tmp_path / "study.toml").write_text(
        'methods = ["mine.py", "silent"]\ntasks = ["beacon"]\nseeds = [1]\n'
        f"[stress]\nown.prune = [0.5, 1]\n[settings]\n{settings}"
    )
    assert sweep(tmp_path / "study.toml", out=tmp_path / "out", workers=1, quiet=True) == {}
    mine, silent = json.loads((tmp_path / "out" / "study.json").read_text())["runs"]
    stress = json.loads((tmp_path / "out" / mine["folder"] / "stress.json").read_text())
    assert [x["send_rate"] for x in stress.values()] == pytest.approx([1, 0.5, 0], abs=0.1)
    assert (mine["label"], silent["label"]) == ("mine", "silent")


@dataclass(frozen=True, kw_only=True)
class Own(Settings):
    rate: float = setting(0.5, "how often to speak", 0, 1, late=True)


def chatter(config, env):
    return replace(commnet.parts(config, env), gate=RandomGate(config.own.rate))


chatter.Own, chatter.DEFAULTS = Own, {"message.width": 2, "learner": "vdn"}


def test_a_function_trains_on_a_local_class_and_its_policy_stands_for_the_run(tmp_path):
    class Local(relay_task.Relay):
        pass

    run = api.train(chatter, Local, SMALL, SHORT, {"own.rate": 1}, out=tmp_path / "a", quiet=True)
    assert run["send_rate"] == 1 and api.evaluate(run)["return"] == run["return"]
    assert api.evaluate(run.policy, {"own.rate": 0})["send_rate"] == 0
    assert api.evaluate(tmp_path / "a", recipe=chatter, task=Local)["return"] == run["return"]
    with pytest.raises(InputError, match="chatter"):
        api.evaluate(tmp_path / "a", task=Local)
    assert api.resume(run, frames=400, quiet=True)["frames"] >= 400


@pytest.mark.thorough
def test_what_is_done_to_a_policy_reaches_every_service(tmp_path):
    pytest.importorskip("onnxscript")
    policy = train_small("commnet", "beacon", SHORT, out=tmp_path / "run").policy
    name = next(name for name, x in policy.named_modules() if isinstance(x, OpenGate))
    policy.set_submodule(name, RandomGate(0))
    with torch.no_grad():
        for weights in policy.parameters():
            weights.zero_()
    scores = api.evaluate(policy, {"channel.loss": 0.5}, episodes=500)
    assert scores["send_rate"] == 0 and scores["return"] == scores["success"]  # all pick door 0
    assert api.evaluate(tmp_path / "run")["send_rate"] == 1
    found = analyse(policy, out=tmp_path / "analysis")
    assert found["intact"] == found["muted"]
    assert outputs.render(policy, out=tmp_path / "episode.gif") == 8
    assert outputs.export(policy, out=tmp_path / "export")["draws"] == 1
    report = attack.attack(policy, out=tmp_path / "attack", frames=100, quiet=True)
    assert report["liars"]["random"]["undefended"]["honest_send_rate"] == 0


def test_an_addressed_team_is_drawn_and_analysed(tmp_path):
    run = train_small("ndq", "beacon", SHORT, out=tmp_path / "run")
    assert outputs.render(run, out=tmp_path / "episode.gif") == 8
    found = analyse(tmp_path / "run")
    assert found["intact"] == pytest.approx(run["return"])
    assert found["send_rate_by_step"] == [[1] * 4] * 8


class Spy(Loss):
    def __init__(self):
        older = keys.lagged(keys.HIDDEN)
        super().__init__([keys.HIDDEN, older, keys.STATE, keys.TAKEN, keys.after(keys.REWARD)])

    def compute(self, hidden, older, state, taken, reward):
        assert hidden.requires_grad and not older.requires_grad
        return {
            "loss_drift": (hidden - older).square(),
            "clock": state[:, 3, 3].mean(),
            "choices": taken.sum(-1),
            "paid": reward,
        }


def spied(config, env):
    return replace(METHODS["silent"](config, env), losses=Spy())


@pytest.mark.parametrize("learner", names.LEARNERS)
def test_a_loss_reads_what_only_training_has_and_is_logged_by_name(tmp_path, learner):
    train_small(spied, "beacon", {"learner": learner, "frames": 200}, out=tmp_path)
    row = list(csv.DictReader((tmp_path / "metrics.csv").open()))[-1]
    assert float(row["train/clock"]) == float(row["train/choices"]) == 1
    assert 0 < float(row["train/paid"]) < 1 / 8
    # REINFORCE makes one update for each collection, so its copy is never behind.
    assert (float(row["train/loss_drift"]) > 1e-9) == (learner != "reinforce")


@pytest.mark.parametrize(
    ("reads", "gives", "why"),
    [
        (["weather"], lambda x: {}, "Odd reads weather"),
        ([keys.HIDDEN], lambda x: x.sum(), "must return named figures"),
        ([keys.HIDDEN], lambda x: {"loss_td": x.sum()}, "name is taken"),
        ([keys.HIDDEN], lambda x: {"loss_odd": x[:, 1:]}, "must be one number"),
    ],
)
def test_a_faulty_loss_is_named(reads, gives, why):
    class Odd(Loss):
        compute = staticmethod(gives)

    config, env, _ = build("silent", "beacon")
    parts = METHODS["silent"](config, env)
    policy = connect(replace(parts, head=Chain(parts.head, Odd(reads))), config, env)
    with pytest.raises(InputError, match=why):
        loss_for(config, env, policy)(play(env, policy, explore=True))


def test_iql_learns_each_agents_own_reward():
    config, env, policy = build("silent", "sensor", {"learner": "iql", "train.gamma": 0})
    loss, episodes = loss_for(config, env, policy), play(env, policy, explore=True)
    episodes[keys.after(keys.REWARD)][:] = torch.tensor([[-1.0], [0], [2]])
    updater = Updater(loss, config.optim)
    for _ in range(150):
        updater.update(episodes)
    value = policy.unroll(episodes, [keys.ACTION_VALUE])[keys.ACTION_VALUE]
    taken = value.gather(-1, episodes[keys.ACTION][..., None])[:, :-1].mean((0, 1)).flatten()
    assert taken.tolist() == pytest.approx([-1, 0, 2], abs=0.15)
    assert resolve("gin", "beacon", {"learner": "iql"}).value_based


def test_no_shared_code_knows_a_method_by_name(root):
    asks = re.compile(r"\.method (==|!=|in|not in) ?[(\"']|when.*method")
    for folder in ("core", "components", "envs", "pipelines", "recipes"):
        for path in [*(root / folder).rglob("*.py"), root / "pipelines/config/defaults.toml"]:
            assert not asks.search(path.read_text(encoding="utf-8")), path
