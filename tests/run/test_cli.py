import json
import shlex
import shutil
import subprocess
import sys

import pytest
from support import METHODS, SMALL, assert_same_run, flags, small

from commrl import envs
from commrl.pipelines.config import names
from commrl.pipelines.run.metrics import HEADLINE
from commrl.recipes.cli.main import main

TINY = flags(SMALL | {"frames": 200})


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian immac blocker", "did you mean 'train'"),
        ("train imac blocker", "unknown method 'imac'; did you mean 'immac'"),
        ("train immac predator-prey/esy", "did you mean 'predator-prey/easy'"),
        ("train immac blocker --learner qmx", "did you mean 'qmix'"),
        ("train immac blocker --preset papr", "did you mean 'paper'"),
        ("train immac blocker --gate.kind lerned", "did you mean 'learned'"),
        ("train immac blocker --gate.rat 0.1", "did you mean 'gate.rate'"),
        ("train immac blocker --lr 0.1", "did you mean 'liars.lr' or 'novelty.lr' or 'optim.lr'"),
        ("train immac blocker --config misspelt.toml", "did you mean 'gate.rate'"),
        ("train immac blocker --config absent.toml", "absent.toml"),
        ("train immac blocker --recipe absent.py", "absent.py"),
        ("train immac blocker --gate.rate 1.5", "gate.rate must be finite and in [0, 1], got 1.5"),
        ("train immac blocker --optim.lr nan", "optim.lr must be finite"),
        ("train immac blocker --frames 0", "frames must be"),
        ("train immac blocker --seed -1", "seed must be"),
        ("train immac blocker --seed 1.5", "seed must be a whole number"),
        ("train immac blocker --seed", "--seed needs a value"),
        ("train immac blocker --gate.rate 0.1 --gate.threshold 1", "not both"),
        ("train immac blocker --gate.kind open --gate.rate 0.1", "gate.rate needs"),
        ("train immac blocker --device cuda:99", "'cuda:99' is not available"),
        ("train immac blocker --device gpu", "unknown device 'gpu'"),
        ("train immac predator-prey/hard --learner vdn --q.buffer 1e8", "would fit"),
        ("train immac traffic-junction/hard --train.envs 60000 --env.horizon 9000", "would fit"),
        ("train immac predator-prey/easy --env.prey-is-agent true --liars.count 1", "one team"),
        ("train gin blocker --learner qmix", "cancels in a team reward"),
        ("train curious-gin blocker --learner vdn", "cancels in a team reward"),
        ("train gin blocker --pg.returns team", "cancels in a team reward"),
        ("train immac", "name a METHOD and a TASK"),
        ("eval nowhere", "not a run folder"),
        ("resume nowhere", "not a run folder"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(tmp_path, capsys, command, message):
    (tmp_path / "misspelt.toml").write_text("[gate]\nrat = 0.1")
    assert main(shlex.split(command)) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out
    assert [path.name for path in tmp_path.iterdir()] == ["misspelt.toml"]


def test_list_names_everything(capsys):
    assert main(["list"]) == 0
    assert {*METHODS, *names.LEARNERS, *envs.TASKS} <= set(capsys.readouterr().out.split())


def test_help_shows_the_values_for_the_run(capsys):
    assert main(["train", "gin", "traffic-junction/hard", "--seed", "77", "--help"]) == 0
    rows = {
        words[0]: words[1]
        for line in capsys.readouterr().out.splitlines()
        if len(words := line.split()) > 1
    }
    assert (rows["--env.slots"], rows["--gate.kind"], rows["--seed"]) == ("20", "learned", "77")


def test_top_level_help_does_not_load_torch():
    code = "from commrl.recipes.cli import main, parser; import sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_train_eval_resume(tmp_path, capsys):
    (tmp_path / "my.toml").write_text("seed = 4\n[gate]\nrate = 0.3")
    out = "[bold] run :smile:"
    assert (
        main(["train", "immac", "beacon", "--config", "my.toml", "--seed=5", "--out", out, *TINY])
        == 0
    )
    progress = capsys.readouterr().err
    assert all(text in progress for text in ("100%", "/s", "left", "seed 5", out))
    assert main(["eval", out, "--json", "--episodes", "50"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert {*HEADLINE, "episodes", "return_interval", "agent_returns", "greedy"} == scores.keys()
    assert scores["episodes"] == 50
    assert scores["send_rate"] == pytest.approx(0.3, abs=0.1)
    assert main(["resume", out, "--frames", "480", "--quiet"]) == 0
    assert not capsys.readouterr().err
    assert json.loads((tmp_path / out / "summary.json").read_text())["frames"] == 480


@pytest.mark.parametrize(
    ("recipe", "same_as"),
    [
        ("immac", "immac blocker"),
        ("gin", "gin predator-prey/easy-competitive"),
        ("qmix", "immac blocker --learner qmix"),
        ("vdn", "immac beacon --learner vdn"),
        ("reinforce", "gin predator-prey/easy-competitive --learner reinforce"),
        ("mappo", "commnet predator-prey/easy --learner mappo"),
    ],
)
@pytest.mark.thorough
def test_a_recipe_as_a_script_is_the_command(root, tmp_path, recipe, same_as):
    tiny = TINY if same_as.startswith("immac") else flags(small("gin", "beacon") | {"frames": 200})
    script = [sys.executable, root / "recipes" / f"{recipe}.py", "--out", "script", *tiny]
    assert b"leaked" not in subprocess.run(script, check=True, capture_output=True).stderr
    assert main(["train", *same_as.split(), "--out", "command", *tiny]) == 0
    assert_same_run(tmp_path / "script", tmp_path / "command")
    assert main(["eval", "script"]) == 0


def test_a_copied_recipe_gets_every_service_once_it_is_named(root, tmp_path, capsys):
    mine = shutil.copy(root / "recipes" / "reinforce.py", tmp_path / "mine.py")
    mine.write_text(mine.read_text().replace("run.log(", "run.log({'mine': 7}); run.log("))
    tiny = flags(small("gin", "beacon") | {"frames": 200})
    assert main(["train", "gin", "beacon", "--recipe", "mine.py", "--out", "run", *tiny]) == 0
    assert "train/mine" in (tmp_path / "run" / "metrics.csv").read_text()
    assert main(["resume", "run"]) == 2
    assert "'mine.py'" in capsys.readouterr().err
    assert main(["resume", "run", "--recipe", "mine.py", "--frames", "300"]) == 0
    assert main(["eval", "run", "--recipe", "mine.py"]) == 0
