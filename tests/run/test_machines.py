"""Batch systems, containers and other people's computers."""

import dataclasses
import errno
import os
import signal
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from support import assert_same_run, train_small
from torch.utils._python_dispatch import TorchDispatchMode

from commrl.core import compiling, devices, products
from commrl.core.errors import InputError, TaskError
from commrl.envs import TaskEnv
from commrl.pipelines.learning.liar_trainer import LiarTrainer
from commrl.pipelines.learning.muon import orthogonalised
from commrl.pipelines.run import RunFolder
from commrl.pipelines.stopping import Interrupted
from commrl.pipelines.study import schedule
from commrl.pipelines.study.folder import StudyFolder
from commrl.pipelines.study.plan import Job
from commrl.pipelines.study.pool import Outcome, attempt
from commrl.recipes import api, sweep
from commrl.recipes.attack import attack

COMMRL = Path(sys.executable).with_name("commrl")
ENDLESS = "frames = 1e9\ntrain.schedule_frames = 200\neval.points = 1\neval.curve_episodes = 4\n"
JOB = Job("mine", "beacon", 3, "silent", "beacon", {}, None, (), "runs/a")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "sweep study.toml --workers 1",
        "train silent own_tasks:Dials --env.workers 1 --config endless.toml",
    ],
)
@pytest.mark.thorough
def test_sigterm_to_every_process_of_a_job_saves_it(tmp_path, root, command):
    pytest.importorskip("pettingzoo")
    lists = 'methods = "silent"\ntasks = "beacon"\nseeds = [1]\nstress = {}\n[settings]\n'
    Path("study.toml").write_text(lists + ENDLESS), Path("endless.toml").write_text(ENDLESS)
    found = os.environ | {"PYTHONPATH": str(root / "tests" / "envs")}
    words = [COMMRL, *command.split(), "--out", "out", "--quiet"]
    process = psutil.Popen(words, env=found, stderr=subprocess.PIPE, text=True)
    try:
        while not (summaries := list(tmp_path.rglob("summary.json"))):
            assert process.poll() is None
            time.sleep(0.05)
    finally:
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.terminate()
    assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    assert RunFolder(summaries[0].parent).read_checkpoint()["history"]["frames"] > 0


def test_a_simulator_that_dies_of_the_same_signal_loses_only_its_collection(tmp_path, monkeypatch):
    train_small("immac", "beacon", {"frames": 300}, out="whole")
    calls, step = [], TaskEnv.move

    def dying(*arguments):
        calls.append(None)
        if len(calls) == 12:
            signal.raise_signal(signal.SIGTERM), signal.raise_signal(signal.SIGTERM)
            raise TaskError("its process ended")
        return step(*arguments)

    monkeypatch.setattr(TaskEnv, "move", dying)
    with pytest.raises(Interrupted, match="saved at 48 frames"):
        train_small("immac", "beacon", {"frames": 300}, out="broken")
    api.resume("broken", quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.thorough
def test_a_stopped_attack_is_finished_by_the_same_command_and_by_no_other(monkeypatch):
    for seed in (0, 1):
        train_small("commnet", "beacon", {"frames": 1, "seed": seed}, out=f"team{seed}")
    options = {"frames": 600, "seed": 5, "quiet": True}
    whole, step = attack("team0", out="whole", **options), LiarTrainer.step
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="same command"):
        patch.setattr(
            LiarTrainer, "step", lambda *x: signal.raise_signal(signal.SIGINT) or step(*x)
        )
        attack("team0", out="broken", **options)
    for team, changes in [("team1", {}), ("team0", {"frames": 700})]:
        with pytest.raises(InputError, match="part of another attack"):
            attack(team, out="broken", **options | changes)
    assert attack("team0", out="broken", **options) == whole
    with pytest.raises(InputError, match="already in use"):
        attack("team0", out="broken", **options)


@pytest.mark.parametrize(
    "damage", [lambda x: x[:100], lambda x: b"", lambda x: x[:45] + b"?" + x[46:]]
)
def test_a_damaged_file_in_the_compile_cache_is_built_again(tmp_path, monkeypatch, damage):
    path, builds = tmp_path / "step.pt2", []

    def build():
        builds.append(None)
        with compiling.zipfile.ZipFile(path, "w") as package:
            package.writestr("model", "code" * 50)

    cpu = torch.device("cpu")
    monkeypatch.setattr(torch._C._aoti, "AOTIModelPackageLoader", lambda *arguments: object())
    assert (
        compiling._load(path, cpu, build) and compiling._load(path, cpu, build) and len(builds) == 1
    )
    path.write_bytes(damage(path.read_bytes()))
    assert compiling._load(path, cpu, build) and len(builds) == 2


@pytest.mark.parametrize("name", ["metrics.csv", "curves.png", "summary.json"])
def test_training_goes_on_while_another_program_holds_a_file(tmp_path, monkeypatch, caplog, name):
    replace = Path.replace

    def held(self, target):
        if target.name == name:
            raise PermissionError(errno.EACCES, "Access is denied", str(self), None, str(target))
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", held)
        summary = train_small("silent", "beacon", {"frames": 200}, out=tmp_path / "run")
    assert summary["finished"] and caplog.text.count(f"{name} cannot be replaced") == 1
    assert api.resume(tmp_path / "run", quiet=True)["return"] == summary["return"]
    assert (tmp_path / "run" / name).is_file()


def test_help_prints_in_an_encoding_that_lacks_its_symbols():
    command = [COMMRL, "train", "immac", "blocker", "--help"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert b"--gate.threshold" in printed


@pytest.mark.parametrize("device", ["mps", "xpu", "cuda"])
def test_a_checkpoint_with_another_machines_generator_resumes(device):
    train_small("silent", "beacon", {"frames": 1}, out="run")
    state, generator = RunFolder("run").read_checkpoint(), torch.get_rng_state()[:16]
    if torch.accelerator.is_available():
        pytest.skip("this machine has a device of its own")
    state["generators"][f"torch_{device}"] = generator if device == "mps" else [generator]
    RunFolder("run").write_checkpoint(state)
    assert api.resume("run", frames=100, quiet=True)["finished"]


def test_no_product_is_in_bfloat16_where_it_would_be_emulated(monkeypatch):
    class Types(TorchDispatchMode):
        seen = set()  # noqa: RUF012

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.seen.add((result := function(*arguments, **options or {})).dtype)
            return result

    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    with Types():
        orthogonalised(torch.randn(1, 256, 256))
    assert not products.has_bfloat16() and Types.seen == {torch.float32}


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "350000 100000", "job/step/cpu.max": "max 100000"}),
        (
            "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n0::/",
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_a_containers_limits_count_under_either_version(tmp_path, monkeypatch, listing, files):
    limit = str(psutil.Process().memory_info().rss + 10**8)
    files |= {"job/memory.max": limit, "memory/memory.limit_in_bytes": limit, "cgroup": listing}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(devices, "_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(devices, "_HIERARCHY", tmp_path)
    monkeypatch.setattr(devices, "_group_values", devices._group_values.__wrapped__)
    assert devices.usable_cores() == 3
    assert sys.platform != "linux" or devices.free_memory() < 2 * 10**8


def test_a_sweeps_worker_uses_only_its_share_of_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_shares", [sys.maxsize]), monkeypatch.setattr(sys, "path", [])
    seen = []
    attempt(lambda *_: seen.append(devices.usable_cores()), JOB, tmp_path, tmp_path, "cpu", 1)
    assert seen == [1]


@pytest.mark.parametrize(("progress", "fails"), [(100, False), (0, True)])
def test_only_deaths_without_progress_fail_a_run(tmp_path, progress, fails):
    class Preempted:
        size, outcomes, frames = 1, deque(["died"] * 5 + ["done"]), 0

        def start(self, job, folder):
            self.frames += progress
            folder.mkdir(parents=True, exist_ok=True)
            RunFolder(folder).write_checkpoint({"history": {"frames": self.frames}})
            RunFolder(folder).write_summary({"return": 0})

        def wait(self, seconds):
            return [(JOB, Outcome(self.outcomes.popleft()))]

    assert bool(schedule.run_all(Preempted(), [JOB], StudyFolder(tmp_path), quiet=True)) == fails


def test_wandb_names_and_groups_a_studys_runs(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    runs, start = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: runs.append(options) or start(**options))
    settings = {"frames": 1, "eval.episodes": 4, "log.wandb": "offline"}
    sweep.work(dataclasses.replace(JOB, settings=settings), tmp_path / "seed-3", "cpu", None)
    assert (runs[0]["name"], runs[0]["group"]) == ("mine on beacon, seed 3", "mine on beacon")
