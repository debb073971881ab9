"""The shipped experiments, and the page that reports them."""

import hashlib
from dataclasses import asdict

import claims
import pytest

from commrl.core.errors import InputError
from commrl.core.settings import flatten
from commrl.pipelines.config import resolve
from commrl.pipelines.study.plan import read_study
from commrl.recipes.cli.main import main
from commrl.recipes.papers import STUDIES


@pytest.mark.parametrize("size", ["quick", "paper"])
@pytest.mark.parametrize("name", STUDIES)
def test_a_comparison_has_three_seeds_and_equal_budgets(name, size):
    study, budgets = read_study(STUDIES[name], size), {}
    for job in study.variants:
        config = resolve(job.method, job.task, job.settings)
        # The papers' CommNet alone learns from the team's return.
        returns = (
            "own" if (job.method, config.preset) == ("commnet", "paper") else config.pg.returns
        )
        # Beside all the others, GIN keeps the learner and the return that it needs.
        apart = name == "methods" and job.method.endswith("gin")
        kind = (config.frames, config.learner, returns)
        if not apart:
            budgets.setdefault(job.arena, set()).add(kind)
    assert len(study.seeds) >= 3 and all(len(kinds) == 1 for kinds in budgets.values())


def test_the_pages_are_built_from_their_data(root):
    for name, text in claims.pages().items():
        assert text == (root / "docs" / name).read_text(encoding="utf-8")
    assert len(claims.figure().axes[0].lines) == 18


def test_the_data_came_from_the_settings_that_are_shipped():
    """If this fails, a default has changed: reproduce that study, or pin the old value in it."""
    settings = []
    for name, path in claims.ALL_STUDIES.items():
        jobs = {(job.arena, job.label, str(job.seed)): job for job in read_study(path).jobs()}
        for row in claims.read(name):
            job = jobs[row["task"], row["method"], row["seed"]]
            config = resolve(job.method, job.task, job.settings)
            assert config.frames == int(row["frames"])
            settings.append(sorted(flatten(asdict(config)).items()))
    assert hashlib.sha256(repr(settings).encode()).hexdigest()[:12] == "e4d33f920657"


def test_a_size_replaces_lists_and_adds_settings(tmp_path):
    (path := tmp_path / "study.toml").write_text(
        'methods = ["silent"]\ntasks = ["beacon"]\nseeds = [1]\n'
        "settings = {frames = 5, threads = 2}\n"
        "[sizes.small]\n[sizes.large]\nseeds = [1, 2]\nsettings.frames = 9"
    )
    small, large = read_study(path), read_study(path, "large")
    assert (small.seeds, small.variants[0].settings) == ([1], {"frames": 5, "threads": 2})
    assert (large.seeds, large.variants[0].settings) == ([1, 2], {"frames": 9, "threads": 2})
    with pytest.raises(InputError, match="large"):
        read_study(path, "larg")


@pytest.mark.thorough
def test_reproduce_sweeps_and_reports_the_honest_agents(tmp_path, monkeypatch, capsys):
    text = STUDIES["gin-adversary"].read_text().replace("[601, 602, 603]", "[1]")
    short = "settings = { frames = 1, eval.episodes = 8, defence.warmup = 0 }"
    (tmp_path / "short.toml").write_text(text.replace("settings.frames = 700_000", short))
    monkeypatch.setitem(STUDIES, "gin-adversary", tmp_path / "short.toml")
    assert main(["reproduce", "gin-adversary", "--out", str(tmp_path / "out"), "--quiet"]) == 0
    printed = capsys.readouterr().out
    assert "gin defended" in printed and "the honest agents' alone" in printed
    assert (tmp_path / "out" / "report-synchrony.png").is_file()
