"""The documentation's examples, run as a reader would."""

import json
import re
import runpy
import shlex

import pytest
from support import flags, small

from commrl.pipelines.config import resolve
from commrl.pipelines.study.plan import read_study
from commrl.recipes.cli.main import main
from commrl.recipes.cli.parser import parse
from commrl.recipes.papers import STUDIES

BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def follow(page, folder):
    """Save each named block, and run each other Python or shell block, in order."""
    for name, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if name:
            (folder / name).write_text(text, encoding="utf-8")
        elif language == "python":
            (folder / "example.py").write_text(text, encoding="utf-8")
            runpy.run_path(str(folder / "example.py"))
        elif language == "sh":
            for line in text.splitlines():
                assert main(shlex.split(line)[1:]) == 0, line


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_walk_through_swaps_in_a_gate_that_learns(root, tmp_path, capsys):
    page = root / "docs" / "own-parts.md"
    follow(page, tmp_path)
    summary = json.loads((tmp_path / "runs" / "rise" / "summary.json").read_text())
    assert summary["return"] > 0.9 and summary["send_rate"] < 0.4  # the default gate sends 0.5

    gate = tmp_path / "my_gate.py"
    gate.write_text(gate.read_text().replace("keys.IMPORTANCE", '("agents", "novelty")'))
    assert main(["train", "immac", "beacon", "--recipe", "my_gate.py"]) == 2
    assert capsys.readouterr().err.splitlines()[-1] in page.read_text(encoding="utf-8")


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
        ("studies", "studies/first/report.html"),
        ("deployment", "export/act.onnx"),
        ("combat", "ambush.gif"),
        ("own-tasks", "example.py"),
        ("own-methods", "runs/whisper/summary.json"),
    ],
)
def test_a_pages_commands_run(root, tmp_path, monkeypatch, page, made):
    monkeypatch.syspath_prepend(tmp_path)
    follow(root / "docs" / f"{page}.md", tmp_path)
    assert (tmp_path / made).is_file()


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
    return {page: page.read_text("utf-8") for page in [root / "README.md", *root.glob("docs/*.md")]}


def tiny(method, task):
    return small(method, task) | {"frames": 1}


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
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_the_tests_that_the_docs_name_exist(root):
    named = re.findall(r"`(test_\w+)`", (root / "docs" / "architecture.md").read_text("utf-8"))
    source = "".join(path.read_text("utf-8") for path in root.glob("tests/**/test_*.py"))
    assert len(named) >= 14 and not [name for name in named if f"def {name}(" not in source]
