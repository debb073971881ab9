"""PettingZoo and VMAS environments behind the built-in keys."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import assert_same_run, build, train_small
from torch.testing import assert_close
from torchrl.envs.utils import check_env_specs

from commrl import envs
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.core.settings import Flag
from commrl.pipelines.config import resolve
from commrl.pipelines.learning.playing import play
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api
from commrl.recipes.cli.main import main

RELAY = "relay_task:Relay"
SPREAD = "pettingzoo/mpe2.simple_spread_v4"
vmas, _ = pytest.importorskip("vmas"), pytest.importorskip("mpe2")


@pytest.fixture(autouse=True)
def beside_the_users_module(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("relay_task.py"), tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["vmas/navigation", SPREAD])
def test_specs_hold(name):
    check_env_specs(envs.make(name, 3, horizon=2), break_when_any_done=False)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_lives_masks_padding_and_endings(ending):
    _, env, policy = build("commnet", RELAY, {"env.ending": ending, "env.answers": 4})
    episode = play(env, policy, explore=True)[0]

    def flags(key):
        return episode[key][..., 0].int().tolist()

    cut = int(ending == "truncated")
    assert flags(keys.ALIVE) == [[1, 1, 0], [0, 1, 1], [0, 1, 1], [0, cut, cut]]
    assert flags(keys.IS_INIT)[1:3] == [[0, 0, 1], [0, 0, 0]]
    assert flags(keys.after(keys.AGENT_TERMINATED))[:3] == [
        [1, 0, 0],
        [0] * 3,
        [0, 1 - cut, 1 - cut],
    ]
    assert flags(keys.after(keys.TERMINATED)) == [0, 0, 1 - cut, 0] and flags(keys.VALID)[2:] == [
        1,
        0,
    ]
    assert episode[keys.ACTION_MASK][1].int().tolist() == [
        [1, 0, 0, 0, 0, 1, 0, 0, 0, 0],
        [0, 1, 1, 1, 1, 1, 0, 0, 0, 0],
        [1, 1, 0, 0, 0, 1, 1, 1, 0, 0],
    ]
    assert_close(
        episode[keys.OBSERVATION][1], torch.tensor([[0] * 4, [1, 0.2, 0, 0], [-1, 0, 0, 0]])
    )
    sent = env.task._copies._games[0].env.last["helper"]
    assert sent.tolist() == episode[keys.ACTION][2, 2].tolist()


def test_vmas_steps_as_it_does_alone_and_copies_do_not_disturb_each_other():
    def rollout(disturbed):
        env = envs.make("vmas/navigation", 4, seed=1, n_agents=2, horizon=3, discrete=True)
        now = env.reset()
        for _ in range(3):
            if disturbed:
                envs.make("vmas/navigation", 2, seed=9).reset()
            now = env.step(now.set(keys.ACTION, torch.full((4, 2), 4)))["next"]
        now.set("_reset", torch.tensor([[True], [False], [False], [False]]))
        return now.clone(), env.reset(now)[keys.OBSERVATION]

    (last, restarted), (_, disturbed) = rollout(False), rollout(True)
    assert torch.equal(restarted, disturbed) and last[keys.TRUNCATED].all()
    assert (restarted != last[keys.OBSERVATION]).any((1, 2)).tolist() == [True, False, False, False]
    seed = int(torch.randint(2**31, (1,), generator=torch.Generator().manual_seed(1)))
    alone = vmas.make_env("navigation", 4, continuous_actions=False, seed=seed, n_agents=2)
    for _ in range(3):
        seen, rewards, _, _ = alone.step([torch.full((4,), 4)] * 2)
    assert torch.equal(last[keys.OBSERVATION], torch.stack(seen, 1))
    assert torch.equal(last[keys.REWARD][..., 0], torch.stack(rewards, 1))


@pytest.mark.parametrize(
    ("name", "options", "agents"),
    [
        (SPREAD, {"env.N": 2, "env.max_cycles": 5, "learner": "qmix"}, 2),
        ("vmas.scenarios.navigation:Scenario", {"env.n-agents": 3, "env.horizon": 5}, 3),
    ],
)
@pytest.mark.thorough
def test_options_reach_the_task_and_a_run_resumes_exactly(tmp_path, name, options, agents):
    assert build("immac", name, options)[1].n_agents == agents
    settings = options, {"frames": 90}
    train_small("immac", name, *settings, out="whole")
    with pytest.raises(Interrupted):
        train_small("immac", name, *settings, out="broken", seconds=0)
    api.resume("broken", task=name, quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.thorough
def test_a_users_task_goes_from_a_study_to_a_picture(tmp_path, capsys):
    study = f'methods = ["commnet", "silent"]\ntasks = ["{RELAY}"]\nseeds = [1]\nstress = {{}}\n'
    Path("study.toml").write_text(study + "settings = {frames = 8000, eval.points = 1}")
    assert main(["sweep", "study.toml", "--out", "out", "--quiet"]) == 0
    talking, silent = sorted(tmp_path.rglob("summary.json"))
    # Two of the three slots are paid for a right answer.
    assert (
        json.loads(talking.read_text())["return"]
        > 0.65
        > 0.3
        > json.loads(silent.read_text())["return"]
    )

    command = ["render", str(talking.parent), "--out", "a.gif"]
    assert main(command) == 2 and "name it with --task" in capsys.readouterr().err
    assert main([*command, "--task", RELAY]) == 0
    with Image.open("a.gif") as gif:
        gif.seek(2)
        assert gif.convert("RGB").getpixel((200, 200)) == pytest.approx((120,) * 3, abs=6)


def test_opening_a_run_never_imports_the_module_that_it_names(tmp_path):
    train_small("silent", SPREAD, {"frames": 1, "env.max_cycles": 2}, out="run")
    assert api.evaluate("run")["length"] == 2
    Path("planted.py").write_text("open('imported', 'w')")
    original = (config := tmp_path / "run" / "config.json").read_text()
    for task in ("planted:make", "pettingzoo/planted"):
        config.write_text(original.replace(SPREAD, task))
        with pytest.raises(InputError, match="never imports"):
            api.evaluate("run")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        ("vmas/navigaton", {}, "did you mean 'navigation'"),
        ("absent:make", {}, "cannot import absent"),
        ("relay_task:Rely", {}, "has no Rely"),
        ("builtins:dict", {}, "gave a dict, which is not a PettingZoo"),
        (RELAY, {"env.answrs": 2}, "answrs"),
        (SPREAD, {"env.continuous_actions": True, "learner": "vdn"}, "needs discrete actions"),
        ("vmas/simple_tag", {"liars.count": 1}, "one team"),
    ],
)
def test_what_cannot_train_says_why(task, options, cause):
    with pytest.raises(InputError, match=cause):
        api.train("silent", task, options, out="run")
    assert not Path("run").exists()


def test_flags_are_read_as_their_types():
    flags = {"env.a": "3", "env.b": "0.5", "env.c": "True", "env.d": "[1, 2]", "env.e": "word"}
    env = resolve("silent", RELAY, {name: Flag(text) for name, text in flags.items()}).env
    assert [repr(getattr(env, name)) for name in "abcde"] == [
        "3",
        "0.5",
        "True",
        "[1, 2]",
        "'word'",
    ]
