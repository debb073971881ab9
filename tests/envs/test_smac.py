"""The SMAC adapter, against a stand-in that enforces the protocol. No test needs the game."""

import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
from support import build, is_alive, train_small

from commrl import envs
from commrl.core import keys
from commrl.core.errors import InputError, TaskError
from commrl.pipelines.learning.playing import play
from commrl.recipes import api

STAND_IN = Path(__file__).with_name("stand_in.py")
INLINE = {"env.workers": 0}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """Packages laid out as smac, smacv2 and pysc2 are, round the stand-in."""
    files = {
        "pysc2/__init__.py": "",
        "pysc2/run_configs.py": "import os, types\ndef get():\n"
        "    return types.SimpleNamespace(data_dir=os.environ['SC2PATH'])",
    }
    for package in ("smac", "smacv2"):
        files[f"{package}/__init__.py"] = files[f"{package}/env/starcraft2/__init__.py"] = ""
        files[f"{package}/env/__init__.py"] = STAND_IN.read_text()
        files[f"{package}/env/starcraft2/maps/__init__.py"] = "from . import smac_maps"
        files[f"{package}/env/starcraft2/maps/smac_maps.py"] = (
            "get_smac_map_registry = lambda: {'3m': {}}"
        )
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "game/Maps/SMAC_Maps").mkdir(parents=True)
    shutil.copy(STAND_IN, tmp_path)
    monkeypatch.setenv("SC2PATH", str(tmp_path / "game"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    for name in [n for n in sys.modules if n.partition(".")[0] in ("smac", "smacv2", "pysc2")]:
        del sys.modules[name]


def logged(word):
    lines = Path("log").read_text().splitlines() if Path("log").exists() else []
    return [line.split() for line in lines if line.startswith(word)]


@pytest.mark.parametrize(
    "task",
    ["smac/3m", "smacv2/protoss_5_vs_5", "stand_in:StarCraft2Env", "stand_in:EPyMARLWrapper"],
)
def test_time_limits_defeats_wins_and_dead_agents(task):
    env = envs.make(task, 3, workers=0)
    number = env.reset()[keys.STATE][:, 0].long()
    first = env.advance(torch.ones(3, 2, dtype=torch.long))
    assert first[keys.ALIVE][..., 0].tolist() == [[True, False]] * 3
    assert first[keys.AGENT_TERMINATED][..., 0].tolist() == [[False, True]] * 3
    # The dead agent's illegal 1 must not reach the game.
    action = torch.stack([2 + number[0], 3 - number[1], torch.tensor(1)])
    env.advance(torch.stack([action, torch.ones(3, dtype=torch.long)], 1))
    last = env.advance(torch.ones(3, 2, dtype=torch.long), torch.tensor([False, False, True]))
    assert last[keys.SUCCESS].flatten().tolist() == [True, False, False]
    assert last[keys.TERMINATED].flatten().tolist() == [True, True, False]
    assert last[keys.TRUNCATED].flatten().tolist() == [False, False, True]
    assert last[keys.STATS, "dead_allies"].flatten().tolist() == [1, 2, 1]


def test_smacv2_gets_its_papers_teams():
    env = envs.make("smacv2/zerg_10_vs_11", workers=0, conic_fov=True)
    options = env.task._sample.env.options
    teams = options["capability_config"]
    assert (teams["n_units"], teams["n_enemies"], options["conic_fov"]) == (10, 11, True)
    assert teams["team_gen"]["exception_unit_types"] == ["baneling"] and options["obs_own_pos"]


def test_smacv2s_empty_maps_get_generated_teams():
    options = envs.make(
        "smacv2/10gen_terran", workers=0, game_version="4.10"
    ).task._sample.env.options
    assert options["capability_config"]["n_units"] == 10 and options["game_version"] == "4.10"


def test_the_reset_trap_is_never_sprung():
    env = envs.make("smac/3m", 2, workers=0, log="log")
    assert not logged("launch")  # the specs need no game
    assert torch.equal(env.reset()[keys.STATE], env.reset()[keys.STATE])
    assert len(logged("launch")) == 2
    env.step(env.rand_action(env.reset()))
    env.reset()  # the first episodes are abandoned
    assert (len(logged("launch")), len(logged("close"))) == (4, 2)
    env.rollout(3, break_when_any_done=False, break_when_all_done=True)
    env.step(env.rand_action(env.reset()))
    env.reset()
    env.close()
    assert len(logged("launch")) == len(logged("close")) == 4


@pytest.mark.parametrize("task", ["smac/3m", "stand_in:EPyMARLWrapper"])
def test_a_lost_connection_is_dropped_and_counted(task):
    _, env, policy = build("silent", task, INLINE, {"env.lose_every": 7, "train.envs": 4})
    batches = [play(env, policy, explore=True) for _ in range(12)]
    episodes = sum(map(len, batches))
    counted = sum(batch[keys.STATS, "dropped"][:, 0].sum().item() for batch in batches)
    assert 0 < 12 * 4 - episodes <= round(counted)
    # Every real episode of the stand-in has two or three steps, and a death.
    assert all((batch[keys.VALID].sum(1) >= 2).all() for batch in batches)
    assert all((batch[keys.STATS, "dead_allies"][:, -1] >= 1).all() for batch in batches)

    _, env, policy = build("silent", "smac/3m", INLINE, {"env.lose_every": 1})
    with pytest.raises(TaskError, match="lost its connection in each of 30"):
        play(env, policy, explore=True)


def test_a_connection_lost_in_the_first_reset_gets_a_new_game():
    _, env, policy = build("silent", "smac/3m", INLINE, {"env.fails_first": "failed"})
    assert len(play(env, policy, explore=True)) == 6 and Path("failed").exists()


@pytest.mark.thorough
def test_a_run_learns_in_parallel_games_and_closes_them_all():
    settings = {
        "frames": 1000,
        "train.gamma": 0.5,
        "optim.lr": 0.02,
        "env.log": "log",
        "env.lose_every": 53,
        "train.envs": 4,
    }
    summary = train_small(
        "immac", "smac/3m", settings, {"eval.episodes": 150}, out="run", quiet=True
    )
    assert summary["success"] == summary["return"] == 1 and summary["episodes"] == 150
    assert 0 < summary["dropped"] < 0.1
    # Evaluation borrowed the four games, each of which had a process of its own.
    assert list(Counter(pid for _, pid in logged("launch")).values()) == [1] * 4
    assert len(logged("close")) == 4
    assert not any(psutil.pid_exists(int(pid)) for _, pid in logged("launch"))
    assert api.evaluate("run", episodes=9)["success"] == 1 and len(logged("close")) == 8


def test_games_end_with_a_run_that_is_killed():
    code = (
        "from commrl import envs; env = envs.make('smac/3m', 2, log='log', real_process=True); "
        "env.reset(); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as run:
        run.stdout.readline()
        left = [psutil.Process(int(pid)) for line in logged("pid") for pid in line[1:]]
        run.kill()
    deadline = time.monotonic() + 60
    while any(map(is_alive, left)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert len(left) == 4 and len(logged("close")) == 2


def test_epymarls_interface():
    env = envs.make("stand_in:EPyMARLEnv", 2)
    first = env.reset()
    env.set_seed(0)
    assert torch.equal(first[keys.OBSERVATION], env.reset()[keys.OBSERVATION])
    env.advance(torch.tensor([[1], [0]]))
    last = env.advance(torch.tensor([[0], [0]]))
    assert last[keys.TERMINATED].flatten().tolist() == [True, False] and last[keys.DONE].all()
    assert last[keys.ALIVE][1].item()  # it may only wait, but it sees


@pytest.mark.parametrize(
    ("remove", "cause"),
    [
        ("smac", "smac package is not installed"),
        ("smac/env", "unrelated AutoML"),
        ("pysc2", "cannot start"),
        ("game/Maps", "there is no .*SMAC_Maps"),
    ],
)
def test_one_message_says_how_to_install(remove, cause):
    shutil.rmtree(remove)
    with pytest.raises(InputError, match=f"(?s){cause}.*pip install git.*SC2PATH.*SMAC_Maps"):
        envs.make("smac/3m")


def test_an_unknown_map_is_named():
    with pytest.raises(InputError, match="did you mean '3m'"):
        envs.make("smac/3mm")
