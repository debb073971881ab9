"""Killed processes, failing disks and spoilt files."""

import gc
import io
import json
import multiprocessing
import os
import random
import resource
import shutil
import time
import zipfile

import numpy as np
import psutil
import pytest
import torch
from support import PAIRS, assert_same_run, train_small

from commrl.core.errors import InputError
from commrl.pipelines.config import names
from commrl.pipelines.run import RunFolder, archive
from commrl.pipelines.run.run import Run
from commrl.recipes import api
from commrl.recipes.cli.main import main

FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train_small("immac", "beacon", {"frames": 200}, out=out)
    return out


@pytest.fixture
def run(original, tmp_path):
    return RunFolder(shutil.copytree(original, tmp_path / "run"))


def train_or_resume(folder, method, task, settings):
    if (folder / "config.json").exists():
        return api.resume(folder, quiet=True)
    return train_small(method, task, {"log.checkpoint_seconds": 0}, settings, out=folder)


@pytest.mark.parametrize(
    "number", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 50))]
)
def test_a_run_killed_at_random_and_while_saving_ends_the_same(tmp_path, number):
    luck, (method, learner) = random.Random(number), PAIRS[5 * number % len(PAIRS)]
    task, settings = luck.choice(["beacon", "traffic-junction/easy"]), {"learner": learner}
    if number % 10 == 9:
        method, task, settings = "commnet", "beacon", {"learner": "vdn", "train.compile": True}
    settings |= {"frames": 600 if task == "beacon" else 1200, "seed": number}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train_or_resume(whole, method, task, settings)
    partial = broken / "checkpoint" / "state.npz.partial"
    for while_saving in (False, True):
        partial.unlink(missing_ok=True)
        process = FORK.Process(target=train_or_resume, args=(broken, method, task, settings))
        process.start()
        time.sleep(luck.uniform(0.02, 0.15))
        while while_saving and process.is_alive() and not partial.exists():
            pass
        process.kill()
        process.join()
        assert process.exitcode < 0, "the run ended before it could be killed"
    train_or_resume(broken, method, task, settings)
    assert_same_run(whole, broken)


def resume_with_little_disk(folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    os._exit(main(["resume", str(folder), "--frames", "400", "--quiet"]))


def test_a_full_disk_is_named_and_changes_nothing(run, capfd):
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    process = FORK.Process(target=resume_with_little_disk, args=(run.path,))
    process.start()
    process.join()
    assert process.exitcode == 1 and str(run.checkpoint) in capfd.readouterr().err
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == before
    assert api.resume(run.path, frames=400, quiet=True)["frames"] >= 400


def as_a_reader(folder):
    os.chdir(folder)
    if os.getuid() == 0:
        os.setuid(65534)
    os._exit(main(["resume", ".", "--frames", "400", "--quiet"]))


def test_a_read_only_folder_is_refused_and_unchanged(run):
    paths = [run.path, *run.path.rglob("*")]
    before = {path: path.read_bytes() for path in paths if path.is_file()}
    for path in paths:
        path.chmod(0o555)
    process = FORK.Process(target=as_a_reader, args=(run.path,))
    process.start()
    process.join()
    assert process.exitcode == 1 and api.evaluate(run.path)["episodes"] == 16
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == before


def test_two_processes_cannot_write_one_run(run):
    options = {"frames": 10**9, "quiet": True}
    process = FORK.Process(target=api.resume, args=(run.path,), kwargs=options)
    process.start()
    try:
        while process.is_alive() and run.read_config()[0].frames < 10**9:
            time.sleep(0.01)
        with pytest.raises(InputError, match="another process"):
            api.resume(run.path, quiet=True)
    finally:
        process.kill()
        process.join()
    with run.locked():  # the lock ended with its process
        assert api.evaluate(run.path)["episodes"] == 16


def rewritten(run, change):
    with zipfile.ZipFile(run.checkpoint) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(run.checkpoint, "w", change(members) or zipfile.ZIP_STORED) as new:
        for name, data in members.items():
            new.writestr(name, data)


def with_tree(text):
    np.save(file := io.BytesIO(), np.frombuffer(text.encode(), np.uint8))
    return lambda members: members.update({"tree.npy": file.getvalue()})


def claiming_a_petabyte(members):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**15,)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    members["tree.npy"] = file.getvalue()


@pytest.mark.parametrize("command", [api.evaluate, api.resume])
@pytest.mark.parametrize(
    "change",
    [
        with_tree("[]"),
        with_tree("{}"),
        with_tree("7"),
        with_tree("[" * 100_000),
        with_tree('{"policy": 3, "env": 3, "history": 3}'),
        claiming_a_petabyte,
        lambda members: members.clear(),
        lambda members: zipfile.ZIP_DEFLATED,  # which could unpack to any size
    ],
)
def test_a_foreign_checkpoint_gets_a_message(run, command, change):
    rewritten(run, change)
    with pytest.raises(InputError, match="checkpoint"):
        command(run.path)


@pytest.mark.parametrize("lost", ["setup", "history", "buffer", "updater", "generators"])
@pytest.mark.parametrize("instead", [None, {}, [1]])
def test_a_checkpoint_with_a_part_missing_gets_a_message(run, lost, instead):
    run.write_checkpoint(run.read_checkpoint() | {lost: instead})
    with pytest.raises(InputError, match="checkpoint"):
        api.resume(run.path, frames=400)


def test_no_changed_byte_gives_a_traceback_or_another_policy(run):
    luck, data, weights = (
        random.Random(0),
        run.checkpoint.read_bytes(),
        archive.read(run.checkpoint),
    )
    for _ in range(150):
        # Half fall in the zip's directory, which no checksum covers.
        place = len(data) - 1 - luck.randrange(luck.choice([len(data), 8000]))
        run.checkpoint.write_bytes(data[:place] + bytes([luck.randrange(256)]) + data[place + 1 :])
        try:
            read = run.read_checkpoint(["policy"])
        except InputError:
            continue
        assert all(value.equal(weights["policy"][name]) for name, value in read["policy"].items())


@pytest.mark.parametrize("text", ["[" * 100_000, " " * 20_000_000, '{"format": "1"}', "\0"])
def test_a_foreign_config_gets_a_message(run, text):
    run.config.write_text(text)
    with pytest.raises(InputError, match=r"config\.json"):
        api.evaluate(run.path)


def test_a_config_saved_by_an_editor_still_opens(run):
    scores, record = api.evaluate(run.path), json.loads(run.config.read_text())
    run.config.write_text(json.dumps(record, indent=4), encoding="utf-8-sig", newline="\r\n")
    assert api.evaluate(run.path) == scores


@pytest.mark.parametrize("learner", names.LEARNERS)
@pytest.mark.thorough
def test_no_tensor_outlives_its_use(tmp_path, monkeypatch, learner):
    counts, count = [], Run._can_check_reads  # which follows every collection

    def counted(run, *arguments):
        assert not count(run, *arguments) or run.history.frames < 480
        if run.history.frames in (480, 1440):
            gc.collect()
            counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))

    monkeypatch.setattr(Run, "_can_check_reads", counted)
    settings = {"learner": learner, "frames": 1500}
    train_small("immac", "beacon", settings, out=tmp_path)
    assert counts[1] <= counts[0]


def memory_by_collection(folder, method, task, settings, results):
    sizes, count = [], Run._can_check_reads

    def counted(*arguments):
        count(*arguments)
        sizes.append(psutil.Process().memory_info().rss)

    Run._can_check_reads = counted
    api.train(method, task, settings, out=folder, quiet=True)
    results.put(sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "task", "frames"), [("immac", "beacon", 600_000), ("silent", "combat/3m", 5_000_000)]
)
def test_memory_is_flat_over_ten_times_the_usual_run(tmp_path, method, task, frames):
    results = FORK.Queue()
    settings = {"frames": frames, "log.checkpoint_seconds": 5}
    FORK.Process(
        target=memory_by_collection, args=(tmp_path, method, task, settings, results)
    ).start()
    sizes = results.get()
    early, late = max(sizes[: len(sizes) // 3]), max(sizes[:-1])
    print(f"{early / 1e6:.0f} MB after a third, {late / 1e6:.0f} MB at the end")
    assert late < 1.1 * early
