"""Absurd sizes are refused at once, in a process that has little memory."""

import multiprocessing
import resource
import shlex
import sys

import psutil
import pytest

from commrl.recipes.cli import commands  # noqa: F401  loaded before the cap
from commrl.recipes.cli.main import main

ROOM, CPU_SECONDS = 1_500_000_000, 20
STUDY = 'methods = ["silent"]\ntasks = ["beacon"]\n'
ONE = "train immac beacon --train.envs 1 --q.batch 1 --q.buffer 1"
WHOLE = f"{ONE} --train.window none"
HUNT = "train gin predator-prey/easy"
FILES = {
    "billion.toml": STUDY + "seeds = 1_000_000_000",
    "grid.toml": STUDY + f"seeds = {[*range(1000)]}\ngrid.q.batch = {[*range(1, 1001)]}",
    "deep.toml": "frames = " + "[" * 5000 + "]" * 5000,
    "wide.toml": "".join(f"env.option_{i} = 1\n" for i in range(40_000)),
}


def capped(words, errors):
    sys.stderr = errors.open("w", buffering=1)
    size = psutil.Process().memory_info().vms + ROOM
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    sys.exit(main(words))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("train immac beacon --env.agents 1000000", "env.agents"),
        ("train immac combat/3m --env.allies '1000000 marine'", "128"),
        ("train immac vmas/navigation --env.n_agents 1000000", "n_agents"),
        ("train immac pettingzoo/mpe2.simple_spread_v4 --env.N 1000000", "env.N"),
        ("train immac beacon --train.envs 1000000000", "train.envs"),
        ("train immac beacon --frames 1e30", "frames"),
        ("train immac beacon --q.buffer 1000000", "q.buffer"),
        ("train immac beacon --env.agents 1024 --train.envs 65536", "envs"),
        (f"{ONE} --env.agents 20 --model.shared false --model.width 4096", "weights"),
        (f"{HUNT} --env.size 100 --env.vision 5 --model.embedding 256", "weights"),
        ("train tarmac beacon --env.agents 1024 --model.width 4 --learner reinforce", "train.envs"),
        ("train commnet beacon --env.agents 64 --channel.delay 256 --message.width 999", "envs"),
        (f"{WHOLE} --env.agents 256 --env.horizon 1000 --env.doors 256", "train.envs"),
        ("train immac beacon --config huge.toml", "too large"),
        ("train immac beacon --config /dev/zero", "too large"),
        ("train immac beacon --config deep.toml", "deep.toml"),
        ("train immac vmas/navigation --config wide.toml", "options"),
        ("sweep billion.toml", "seeds"),
        ("sweep grid.toml", "100,000"),
    ],
)  # fmt: skip
def test_an_absurd_size_is_refused_by_name(tmp_path, monkeypatch, command, named):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("commrl.recipes.cli.main.worker_context", lambda module: None)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    with (tmp_path / "huge.toml").open("wb") as file:
        file.truncate(10**11)
    words, errors = [*shlex.split(command), "--out", "out"], tmp_path / "errors"
    process = multiprocessing.get_context("fork").Process(target=capped, args=(words, errors))
    process.start()
    process.join()
    (tmp_path / "huge.toml").unlink()
    message = errors.read_text()
    assert process.exitcode == 2 and named in message and message.count("\n") == 1, message[-500:]
    assert not (tmp_path / "out").exists()
