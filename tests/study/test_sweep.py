"""Studies: reading them, and finishing them whatever happens to their workers."""

import importlib.util
import json
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import SMALL, assert_same_run, is_alive

from commrl.core.errors import InputError
from commrl.pipelines.run import RunFolder
from commrl.pipelines.study.folder import StudyFolder
from commrl.pipelines.study.plan import read_study
from commrl.recipes import api
from commrl.recipes.cli.main import main
from commrl.recipes.sweep import sweep

BIN = Path(sys.executable).parent
LISTS = 'methods = ["immac", "silent"]\ntasks = ["beacon"]\nseeds = [1, 2]\n'
QUICK = SMALL | {"frames": 400, "log.checkpoint_seconds": 0}
SETTINGS = "[settings]\n" + "".join(f"{name} = {value}\n" for name, value in QUICK.items())
# Seed 1's worker is killed once, in the middle of its run, and seed 2 always fails.
TROUBLED = """
import os, signal
from pathlib import Path
from neighbour import MARKS
from commrl.recipes import qmix

def train(run):
    log, marks = run.log, Path(MARKS)
    def troubled(figures):
        assert run.config.seed != 2, "seed 2 is cursed"
        (marks / f"{run.config.seed}-{run.history.frames}-{os.getpid()}").touch()
        if run.config.seed == 1 and run.history.frames > 200 and not (marks / "killed").exists():
            (marks / "killed").write_text(str(run.folder.path))
            os.kill(os.getpid(), signal.SIGKILL)
        log(figures)
    run.log = troubled
    qmix.train(run)
"""


def write(folder, text):
    (folder / "study.toml").write_text(text, encoding="utf-8")
    return folder / "study.toml"


def troubled_study(folder):
    (folder / "marks").mkdir()
    (folder / "troubled.py").write_text(TROUBLED)
    (folder / "neighbour.py").write_text(f"MARKS = {str(folder / 'marks')!r}")
    methods = 'methods = [{method = "immac", recipe = "troubled.py", name = "../x"}]\n'
    return write(folder, f'{methods}tasks = "beacon"\nseeds = [1, 2, 3]\n{SETTINGS}')


def check_troubled_study(folder, failures):
    out = StudyFolder(folder / "out")
    first, second, third = (run["folder"] for run in out.read_manifest()["runs"])
    assert list(failures) == [second] and "seed 2 is cursed" in out.error_file(second).read_text()
    assert len(list((folder / "marks").glob("1-0-*"))) == 1  # it resumed, and did not start again
    assert "channel.loss=0.3" in json.loads((out.path / third / "stress.json").read_text())
    api.train("immac", "beacon", QUICK, {"seed": 1}, out=folder / "alone", quiet=True)
    assert_same_run(folder / "alone", out.path / first)
    assert not (folder / "x").exists()
    return Path((folder / "marks" / "killed").read_text())


def test_a_methods_own_settings_win_and_clear_what_they_contradict(tmp_path):
    text = """
    methods = [
        { method = "immac", name = "own", settings.gate.rate = 0.9 },
        { method = "immac", name = "open", settings.gate.kind = "open" },
        { method = "immac", name = "learned", settings.gate.kind = "learned" },
    ]
    tasks = [{ task = "beacon", grid.gate.rate = [0.1, 0.2] }]
    seeds = [1]
    settings.gate.threshold = 1
    """
    jobs = read_study(write(tmp_path, text)).jobs()
    assert [(job.label, job.settings) for job in jobs] == [
        ("own", {"gate.rate": 0.9}),
        ("open", {"gate.kind": "open"}),
        *(("learned", {"gate.rate": rate, "gate.kind": "learned"}) for rate in (0.1, 0.2)),
    ]


@pytest.mark.thorough
def test_the_default_stress_leaves_liars_out_of_a_task_with_teams(tmp_path):
    text = 'methods = ["commnet"]\ntasks = ["beacon"]\nseeds = [1]\n' + SETTINGS
    text += 'env.horizon = 1\nlearner = "vdn"'
    study = write(tmp_path, text.replace("beacon", "own_tasks:Spies"))
    assert sweep(study, out=tmp_path / "out", quiet=True) == {}
    (measured,) = tmp_path.rglob("stress.json")
    assert [name[:7] for name in json.loads(measured.read_text())] == ["none", *["channel"] * 3]


def test_a_changed_setting_or_recipe_gets_a_new_folder_and_a_new_name_does_not(tmp_path):
    def folder(name="a", frames=10, code="# 1"):
        (tmp_path / "mine.py").write_text(code)
        entry = f'{{method = "immac", recipe = "mine.py", name = "{name}"}}'
        text = f"methods = [{entry}]\ntasks = 'beacon'\nseeds = [1]\nsettings.frames = {frames}"
        return read_study(write(tmp_path, text)).jobs()[0].folder

    # Stored studies are found by this name, so it must never change.
    assert (
        read_study(write(tmp_path, LISTS)).jobs()[0].folder
        == "runs/beacon/immac-fc7e8f9c64f1/seed-1"
    )
    assert folder() == folder(name="b") and len({folder(), folder(frames=11), folder(code="")}) == 3


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    clean = read_study(write(tmp_path, LISTS + SETTINGS))
    (tmp_path / "study.toml").write_text(LISTS + SETTINGS, "utf-8-sig", newline="\r\n")
    assert read_study(tmp_path / "study.toml") == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LISTS.replace("methods", "method"), "did you mean 'methods'"),
        (LISTS.replace("seeds = [1, 2]", ""), "seeds is missing"),
        (LISTS.replace("[1, 2]", "5"), "seeds must be a list"),
        (LISTS.replace("[1, 2]", "[1, 1]"), "twice"),
        (LISTS.replace('"beacon"', "“beacon”"), "line 2"),
        (LISTS.replace("beacon", "becon"), "did you mean 'beacon'"),
        (LISTS + "frames = 10", "go under settings"),
        (LISTS + "baseline = 'silnt'", "did you mean 'silent'"),
        (LISTS + "settings.seed = 1", "under seeds"),
        (LISTS + "grid.gate.rate = 0.1", "grid.gate.rate must be a list"),
        (LISTS + "grid.gate.rate = [0.1, 2]", "immac on beacon: gate.rate must be"),
        (LISTS + "settings.channel.range = 1", "no positions"),
        (LISTS + "stress.gate.rate = [0.1]", "fixed by training"),
        (LISTS + "stress.liars.kind = ['learned']", "commrl attack"),
        (LISTS.replace('"silent"', "{method='immac', settings.frames=5}"), "two meanings"),
        (LISTS.replace('"silent"', "{method='immac', recipe='no.py'}"), "no recipe file"),
        (LISTS + "".join(f"grid.a{i} = {list(range(99))}\n" for i in range(9)), "the limit is"),
    ],
)
def test_a_bad_study_names_its_fault_before_anything_starts(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        sweep(write(tmp_path, text), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_sweep_takes_no_folder_that_is_anothers(tmp_path):
    study, out = write(tmp_path, LISTS), StudyFolder(tmp_path / "out")
    with out.locked(), pytest.raises(InputError, match="another process"):
        sweep(study, out=out.path)
    with pytest.raises(InputError, match="holds no study"):
        sweep(study, out=tmp_path)


@pytest.mark.thorough
def test_a_failed_run_stops_no_other_and_a_killed_one_resumes(tmp_path, capsys):
    study = troubled_study(tmp_path)
    check_troubled_study(tmp_path, sweep(study, out=tmp_path / "out", workers=2, quiet=True))

    marks = set((tmp_path / "marks").iterdir())
    assert main(["sweep", str(study), "--out", str(tmp_path / "out")]) == 1
    assert "1 runs to do" in capsys.readouterr().err
    assert set((tmp_path / "marks").iterdir()) == marks
    assert main(["report", str(tmp_path / "out")]) == 0
    assert "../x on beacon, seed 2 failed: AssertionError: seed 2" in capsys.readouterr().out


@pytest.mark.parametrize("end", ["terminate", "kill"])
@pytest.mark.thorough
def test_workers_save_and_stop_with_their_sweep(tmp_path, end):
    settings = SETTINGS.replace("400", "1e9").replace("seconds = 0", "seconds = 1e4")
    study = write(tmp_path, LISTS + settings + "train.schedule_frames = 200")
    command = [BIN / "commrl", "sweep", study, "--out", tmp_path / "out", "--workers", "1"]
    process = psutil.Popen(command)
    try:
        while not (summaries := list(tmp_path.rglob("summary.json"))):
            assert process.poll() is None
            time.sleep(0.05)
        children = process.children(recursive=True)
    finally:
        getattr(process, end)()
    while any(map(is_alive, children)):
        time.sleep(0.05)
    assert process.wait() == (130 if end == "terminate" else -9)
    assert RunFolder(summaries[0].parent).read_checkpoint()["history"]["frames"] > 0


@pytest.fixture
def two_nodes(tmp_path_factory, monkeypatch):
    """A head with no CPUs, and one node that does the work, all on loopback."""
    home = tmp_path_factory.mktemp("home")
    # Without this file, Ray asks the clouds' metadata addresses where it runs, statistics or not.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        settings = {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray reports even that statistics are off.
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{nobody.getsockname()[1]}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on any system
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        if not importlib.util.find_spec("ray"):
            pytest.skip("needs the ray extra")
        code = (
            "import sys; from ray.cluster_utils import Cluster; cluster = Cluster(); "
            "cluster.add_node(num_cpus=0, include_dashboard=False); cluster.add_node(num_cpus=2); "
            "print(cluster.address, flush=True); sys.stdin.read(); cluster.shutdown()"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", code], **pipes, cwd=home) as nodes:
            address = nodes.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address


@pytest.mark.thorough
def test_the_same_study_runs_on_ray_with_no_shared_disk(tmp_path, two_nodes, monkeypatch):
    # Each slice is then one collection, so keep the runs to a few.
    monkeypatch.setitem(QUICK, "train.envs", 32)
    study = troubled_study(tmp_path)
    study.write_text(study.read_text().replace("train.envs = 6", "train.envs = 32"))
    # A new process, since Ray reads the fixture's settings only as it is first imported.
    code = (
        "import json, sys; from commrl.recipes.sweep import sweep; "
        "from commrl.pipelines.study import cluster; cluster.SLICE_SECONDS = 0; "
        "print(json.dumps(sweep(sys.argv[1], out=sys.argv[2], ray=sys.argv[3], quiet=True)))"
    )
    command = [sys.executable, "-c", code, study, tmp_path / "out", two_nodes]
    failures = json.loads(subprocess.check_output(command, timeout=300).splitlines()[-1])
    assert not check_troubled_study(tmp_path, failures).is_relative_to(tmp_path)


def test_a_ray_address_that_does_not_answer_fails_at_once(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no Ray cluster answers"):
            address = f"127.0.0.1:{unused.getsockname()[1]}"
            sweep(write(tmp_path, LISTS), out=tmp_path / "out", ray=address)
    assert not (tmp_path / "out").exists()
