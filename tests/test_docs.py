"""The documentation's examples, run as a reader would.

With `REFRESH_DOCS=1`, the walk-throughs' tests also write their outputs and pictures into the docs.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import flags, small
from torchrl.envs import ExplorationType, TransformedEnv, set_exploration_type

from commrl import components, envs
from commrl.core import keys
from commrl.core.settings import walk
from commrl.pipelines.config import methods, names, resolve
from commrl.pipelines.report.frames import tables
from commrl.pipelines.study.plan import read_study
from commrl.recipes import YARDSTICKS, api
from commrl.recipes.cli.main import main
from commrl.recipes.cli.parser import parse
from commrl.recipes.papers import STUDIES

BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
PICTURE = re.compile(r'!\[.*\]\((\S+) "(\S+)"\)')  # its title is the file that a command made
NUMBER = re.compile(r"-?\d[\d,]*(\.\d+)?(e-?\d+)?")
REFRESH = bool(os.environ.get("REFRESH_DOCS"))


def follow(page, folder):
    """Save each named block, and run each other `python` or `sh` block, in order."""
    for block in BLOCK.findall(page.read_text(encoding="utf-8")):
        carry_out(*block, folder)


def carry_out(name, language, text, folder):
    if name:
        (folder / name).write_text(text, encoding="utf-8")
    elif language == "python":
        (folder / "example.py").write_text(text, encoding="utf-8")
        runpy.run_path(str(folder / "example.py"))
    elif language == "sh":
        for line in text.splitlines():
            match shlex.split(line):
                case ["python", script]:
                    runpy.run_path(script, run_name="__main__")
                case ["cat", file]:
                    print(Path(file).read_text(encoding="utf-8"))
                case [_, *words]:
                    assert main(words) == 0, line


def walk_through(page, folder, capsys):
    """Follow a page whose `text` blocks are outputs. Return what each `sh` block printed."""
    source, printed = page.read_text(encoding="utf-8"), []
    for name, language, text in BLOCK.findall(source):
        carry_out(name, language, text, folder)
        if language == "sh":
            captured = capsys.readouterr()
            printed.append(captured.err + captured.out)
        elif language == "text":
            real = excerpt(printed[-1], like=text)
            source = source.replace(f"```text\n{text}```", f"```text\n{real}```")
    for shown, made in PICTURE.findall(source):
        if REFRESH:
            shutil.copy(folder / made, page.parent / shown)
        with Image.open(page.parent / shown) as old, Image.open(folder / made) as new:
            assert (old.format, old.size) == (new.format, new.size), made
    if REFRESH:
        page.write_text(source, encoding="utf-8")
    return printed


def excerpt(printed, like):
    """The printed lines that `like` shows, in its order. Only their numbers may differ."""
    remaining, found = iter(printed.splitlines()), ""
    for line in like.splitlines():
        form = NUMBER.sub("0", line).split()
        alike = (x for x in remaining if NUMBER.sub("0", x).split() == form)
        real = line if line == "..." else next(alike, None)
        assert real is not None, f"the docs show {line!r}, but the output was:\n{printed}"
        found += real.rstrip() + "\n"
    return found


def figure(name, printed):
    return float(re.search(rf"^{name} +(\S+)", printed, re.M)[1])


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_output_may_differ_from_the_docs_only_in_its_numbers():
    printed = "frames 10\nreturn  -0.5\nsuccess 1\n"
    assert excerpt(printed, like="...\nreturn 1\n") == "...\nreturn  -0.5\n"
    for stale in ("reward 1\n", "success 1\nreturn 1\n"):
        with pytest.raises(AssertionError, match="the docs show"):
            excerpt(printed, like=stale)


@pytest.mark.thorough
def test_walk_through_the_first_ten_minutes(root, tmp_path, capsys):
    page = root / "docs" / "tutorials" / "first-steps.md"
    talking, silent, analysis, radio, gated = walk_through(page, tmp_path, capsys)
    assert figure("return", talking) > 0.9
    assert figure("return", silent) < 0.43  # the best without messages is 0.40
    assert max(figure("muted", analysis), figure("shuffled", analysis)) < 0.5
    assert figure("door, after the cue +accuracy", analysis) > 0.8
    # Four agents each send 32 values of 2 bits.
    assert figure("return", radio) > 0.6 and figure("bits_per_step", radio) == 4 * 32 * 2
    assert figure("return", gated) > 0.95
    assert figure("send_rate", gated) == pytest.approx(0.1, abs=0.01)


@pytest.mark.thorough
def test_walk_through_a_new_method(root, tmp_path, capsys):
    page = root / "docs" / "tutorials" / "new-method.md"
    trained, pruned, report, latex = walk_through(page, tmp_path, capsys)
    assert figure("return", trained) > 0.9 and figure("return", pruned) > 0.8
    assert figure("send_rate", pruned) < figure("send_rate", trained) < 0.6
    means = tables(tmp_path / "study").runs.groupby("method")[["return", "bits_per_step"]].mean()
    # The best without messages is 1/4 + 3/4 × 1/3.
    assert means["return"]["silent"] < 0.55 and means["return"]["sparse"] > 0.9
    assert means["bits_per_step"]["sparse"] < means["bits_per_step"]["commnet"] / 4
    assert re.search(r"Sparse .* better$", report, re.M)
    assert r"Sparse & \textbf" in latex and r"silent & \textbf" not in latex


@pytest.mark.thorough
def test_walk_through_your_own_robots(root, tmp_path, monkeypatch, capsys):
    for module in ("pettingzoo", "onnxscript"):
        pytest.importorskip(module)
    monkeypatch.syspath_prepend(tmp_path)
    page = root / "docs" / "tutorials" / "own-robots.md"
    trained, coded, lossy, muted, _, driven = walk_through(page, tmp_path, capsys)
    assert figure("return", trained) > -2.3 and figure("return", muted) < -3
    assert figure("return", coded) == pytest.approx(figure("return", trained), abs=0.2)
    assert figure("return", coded) > figure("return", lossy) > figure("return", muted)
    assert figure("mean return", driven) == pytest.approx(figure("return", coded), abs=0.2)

    policy, config = api.load("runs/rovers", {"channel.bits": 4}, task="rovers:Rovers")
    env = envs.make(config.task)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        episode = TransformedEnv(env, policy.primer(env)).rollout(6, policy)[0]
    agent = runpy.run_path("robot/agent.py")["Agent"]
    team = [agent("robot", index) for index in range(3)]
    for step in episode:
        radio = {i: x.send(step[keys.OBSERVATION][i].numpy()) for i, x in enumerate(team)}
        assert [len(payload) for payload in radio.values()] == [1, 1, 1]
        actions = [x.act(radio) for x in team]
        np.testing.assert_allclose(actions, step[keys.ACTION].clamp(-1, 1), atol=1e-4)


@pytest.mark.thorough
def test_the_page_on_parts_swaps_in_a_gate_that_learns(root, tmp_path, capsys):
    page = root / "docs" / "own-parts.md"
    follow(page, tmp_path)
    summary = json.loads((tmp_path / "runs" / "rise" / "summary.json").read_text())
    assert summary["return"] > 0.9 and summary["send_rate"] < 0.4  # the default gate sends 0.5

    gate = tmp_path / "my_gate.py"
    gate.write_text(gate.read_text().replace("keys.IMPORTANCE", '("agents", "novelty")'))
    assert main(["train", "immac", "beacon", "--recipe", "my_gate.py"]) == 2
    assert capsys.readouterr().err.splitlines()[-1] in page.read_text(encoding="utf-8")


@pytest.mark.thorough
def test_the_page_on_runs(root, tmp_path, capsys):
    follow(root / "docs" / "runs.md", tmp_path)
    (scores,) = map(json.loads, re.findall(r"^{.*", capsys.readouterr().out, re.M))
    assert scores["send_rate"] == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("channel", "runs/link/summary.json"),
        ("messages", "runs/beacon/analysis/analysis.json"),
        ("liars", "runs/attack/attack.json"),
        ("deployment", "export/act.onnx"),
        ("combat", "ambush.gif"),
        ("own-tasks", "example.py"),
        ("own-methods", "runs/whisper/summary.json"),
    ],
)
@pytest.mark.thorough
def test_a_pages_commands_run(root, tmp_path, monkeypatch, page, made):
    monkeypatch.syspath_prepend(tmp_path)
    follow(root / "docs" / f"{page}.md", tmp_path)
    assert (tmp_path / made).is_file()


@pytest.mark.thorough
def test_the_example_task_is_solved_by_default_settings(root, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(root / "examples")
    page = (root / "docs" / "own-tasks.md").read_text(encoding="utf-8")
    train, evaluate = re.findall(r"^commrl (.*own_task:Doors.*)$", page, re.M)
    assert main([*train.split(), "--frames", "5000", "--eval.points", "1"]) == 0
    assert main([*evaluate.split(), "--json"]) == 0
    # Two of the three slots are paid; guessing would give a quarter of that.
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["return"] > 0.95 * 2 / 3


def test_our_parts_learn_in_a_plain_torchrl_loop(root):
    assert runpy.run_path(str(root / "examples" / "plain_torchrl.py"))["train"]() > 0.9


def test_the_page_on_tasks(root, tmp_path):
    follow(root / "docs" / "tasks.md", tmp_path)
    assert "assert" in (tmp_path / "example.py").read_text()


def pages(root):
    found = [root / "README.md", *root.glob("docs/**/*.md")]
    return {page: page.read_text("utf-8") for page in found}


def tiny(method, task):
    return small(method, task) | {"frames": 1}


@pytest.mark.thorough
def test_the_readmes_commands_run_at_a_small_size(root, tmp_path, monkeypatch):
    for module in ("vmas", "onnxscript"):
        pytest.importorskip(module)
    extra = {
        "resume": ["--frames", "200"],
        "attack": ["--frames", "1", "--defence.warmup", "1"],
    }
    settings = "".join(f"{name} = {value}\n" for name, value in tiny("gin", "beacon").items())
    study = f'methods = "gin"\ntasks = "beacon"\nseeds = [1]\n[sizes.quick.settings]\n{settings}'
    (tmp_path / "study.toml").write_text(study)
    monkeypatch.setitem(STUDIES, "gin-adversary", tmp_path / "study.toml")
    commands = re.findall(r"(?:^|&& )commrl ([^#&\n]*)", pages(root)[root / "README.md"], re.M)
    for command in commands:
        words = shlex.split(command)
        eager = ["--env.compile", "false"] * ("combat/" in command)
        extra["train"] = flags(tiny(*words[1:3])) if words[0] == "train" else []
        assert main([*words, *extra.get(words[0], []), *eager]) == 0, command
    made = [
        "runs/attack/attack.json",
        "robot/act.onnx",
        "study/report.html",
        "adversary/report.html",
    ]
    assert all((tmp_path / name).is_file() for name in made)


def test_every_documented_training_command_is_valid(root):
    commands = re.findall(r"commrl (train [a-z][^`#\n]*)", "".join(pages(root).values()))
    assert len(commands) > 3
    for command in (command for command in commands if ".py " not in command.split("--")[0]):
        args = parse(shlex.split(command))
        assert resolve(args.method, args.task, args.settings).method == args.method


def test_the_study_with_tables_expands(root, tmp_path):
    blocks = BLOCK.findall(pages(root)[root / "docs" / "studies.md"])
    (text,) = (text for name, language, text in blocks if language == "toml" and not name)
    (tmp_path / "study.toml").write_text(text)
    (tmp_path / "my_gate.py").touch()
    assert len(read_study(tmp_path / "study.toml").jobs()) == 5 * 3 * 5


def test_links_lead_somewhere(root):
    for page, text in pages(root).items():
        for file, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)[^)]*\)", text):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_everything_that_ships_has_a_reference(root):
    text = pages(root)[root / "docs" / "references.md"]
    families = {name.partition("/")[0] for name in envs.TASKS}
    named = {*methods.shipped(), *names.LEARNERS, *families} - {"silent", *YARDSTICKS}
    assert not [name for name in named if not re.search(rf"`{name}(/\*)?`", text)]


@pytest.mark.slow
def test_the_site_has_every_setting_and_component_and_loads_nothing_from_outside(root, tmp_path):
    pytest.importorskip("mkdocstrings")
    build = ["mkdocs", "build", "--strict", "--site-dir", tmp_path / "site"]
    done = subprocess.run([sys.executable, "-m", *build], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    site = {path.stem: path.read_text("utf-8") for path in tmp_path.glob("site/**/*.html")}
    for config in (resolve("tmc", "beacon"), resolve("ndq", "combat/3m")):
        assert not [x for x, _, _ in walk(config) if f"<code>{x}</code>" not in site["settings"]]
    missing = [
        x for x in components.__all__ if f'id="commrl.components.{x}"' not in site["components"]
    ]
    assert not missing
    assert not re.findall(r'(?:src|<link[^>]* href)="(?:http|//)[^"]*', "".join(site.values()))


def test_the_tests_that_the_docs_name_exist(root):
    named = re.findall(r"`(test_\w+)`", (root / "docs" / "architecture.md").read_text("utf-8"))
    source = "".join(path.read_text("utf-8") for path in root.glob("tests/**/test_*.py"))
    assert len(named) >= 14 and not [name for name in named if f"def {name}(" not in source]
