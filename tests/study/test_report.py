"""Intervals against SciPy and the truth, and reports on runs whose scores are known."""

import csv
import json
import shutil
from dataclasses import asdict
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy import stats

from commrl.core.errors import InputError
from commrl.pipelines.config import resolve
from commrl.pipelines.report import latex
from commrl.pipelines.report.analysis import analyse
from commrl.pipelines.report.results import read_results
from commrl.pipelines.report.writing import report
from commrl.pipelines.statistics import mean_interval, stratified_interquartile_mean
from commrl.pipelines.study.folder import StudyFolder

NAMES = ["<script>alert(1)</script>", "=1+1", "a_b%", "../x", "$\\frac{$", "_é"]


def fake_run(folder, method, task, seed, score, settings=None):
    """A run that peaks at 99 halfway, and ends on `score`."""
    config = resolve(method, task, {"seed": seed, "frames": 200}, settings or {})
    folder.mkdir(parents=True)
    record = {"format": 1, "recipe": None, "settings": asdict(config)}
    scores = {"success": 0.5, "length": 8, "send_rate": 1, "bits_per_step": 64, "return": score}
    summary = scores | {"frames": 200, "episodes": config.eval.episodes, "finished": True}
    stress = {"none": scores, "channel.loss=0.3": scores, "liars.kind=random": scores}
    for name, content in {"config": record, "summary": summary, "stress": stress}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    rows = f"100,99,1,0\n200,{score},1,0\n"
    (folder / "metrics.csv").write_text("frames,return,true_reports,synchrony/0\n" + rows)


def test_a_means_interval_is_scipys():
    samples = np.random.default_rng(0).normal(size=(5, 3))
    expected = stats.ttest_1samp(samples, 0).confidence_interval(0.95)
    np.testing.assert_allclose(mean_interval(samples)[1:], expected)
    assert np.isnan(mean_interval([1.0]).low)


def test_the_interquartile_mean_and_its_interval_are_scipys_given_many_seeds():
    tasks = list(np.random.default_rng(0).normal([[0], [1], [3]], size=(3, 60)))

    def pooled(*samples, axis):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    theirs = stats.bootstrap(tasks, pooled, method="percentile", random_state=1)
    ours = stratified_interquartile_mean(tasks)
    assert ours.value == pytest.approx(pooled(*tasks, axis=0))
    assert ours[1:] == pytest.approx(theirs.confidence_interval, abs=0.02)


@pytest.mark.parametrize(
    ("tasks", "seeds"), [(1, 2), (1, 3), (1, 5), (2, 2), (4, 3), (4, 5), (6, 10)]
)
def test_intervals_cover_the_truth_about_95_times_in_100(tasks, seeds):
    # The tasks' means lie evenly about 0, so that is the true value of both statistics.
    centres = np.arange(tasks)[:, None] - (tasks - 1) / 2
    studies = np.random.default_rng(0).normal(centres / 2, size=(400, tasks, seeds))
    bootstrapped = np.array([stratified_interquartile_mean(study) for study in studies])
    assert 0.91 <= np.mean((bootstrapped[:, 1] < 0) & (bootstrapped[:, 2] > 0)) <= 0.985
    mean = mean_interval(studies.mean(1).T)
    assert 0.92 <= np.mean((mean.low < 0) & (mean.high > 0)) <= 0.98


def test_a_score_is_the_last_and_a_difference_is_paired(tmp_path):
    for seed, (luck, gain) in enumerate([(0, 1.0), (10, 1.1), (-10, 0.9)]):
        fake_run(tmp_path / f"a{seed}", "immac", "beacon", seed, luck + gain)
        fake_run(tmp_path / f"b{seed}", "silent", "beacon", seed, luck)
    immac, silent = analyse(read_results(tmp_path)).rows
    assert immac.scores["return"].value == pytest.approx(1) and immac.scores["return"].low < -20
    # t(2 degrees of freedom) = 4.303, times 0.1 / √3.
    assert immac.difference == pytest.approx((1, 1 - 0.2484, 1 + 0.2484), abs=1e-4)
    assert (immac.verdict, silent.verdict) == ("better", "baseline")


def test_a_baseline_on_a_grid_is_met_at_the_same_point(tmp_path):
    for learner, floor in [("qmix", 10), ("mappo", 20)]:
        for method, gain in [("immac", 1), ("silent", 0)]:
            fake_run(
                tmp_path / learner / method, method, "beacon", 1, floor + gain, {"learner": learner}
            )
    runs = [
        {
            "label": f"{path.name} learner={path.parent.name}",
            "arena": "beacon",
            "seed": 1,
            "folder": str(path),
        }
        for path in sorted(tmp_path.glob("*/*"))
    ]
    StudyFolder(tmp_path).write_manifest(runs, None)
    rows = analyse(read_results(tmp_path)).rows
    assert [row.difference.value if row.difference else row.verdict for row in rows] == [
        1,
        "baseline",
    ] * 2


def test_loose_runs_of_an_edited_recipe_are_not_pooled(tmp_path):
    for seed, code in enumerate(["x = 1", "x = 1  # the same", "x = 2"]):
        fake_run(tmp_path / str(seed), "immac", "beacon", seed, 1)
        (tmp_path / str(seed) / "recipe.py").write_text(code)
    assert [list(seeds) for seeds in read_results(tmp_path).groups["beacon"].values()] == [
        [0, 1],
        [2],
    ]


def test_learners_with_different_kinds_of_action_are_compared(tmp_path):
    for seed in (1, 2, 3):
        fake_run(tmp_path / f"a{seed}", "immac", "vmas/balance", seed, seed, {"learner": "qmix"})
        fake_run(tmp_path / f"b{seed}", "silent", "vmas/balance", seed, seed - 1)
    rows = analyse(read_results(tmp_path)).rows
    assert [row.difference.value for row in rows if row.difference] == [1]


def test_a_report_says_what_makes_a_comparison_unfair(tmp_path):
    for seed in (1, 2):
        fake_run(tmp_path / f"a{seed}", "gin", "beacon", seed, 1, {"frames": 900})
        fake_run(tmp_path / f"b{seed}", "silent", "beacon", seed, 0)
        fake_run(tmp_path / f"c{seed}", "immac", "beacon", seed, 1, {"eval.episodes": 5})
    for name in ("copy", "cut", "torn"):
        shutil.copytree(tmp_path / "a1", tmp_path / name)
    (tmp_path / "cut" / "summary.json").write_text('{"finished": false}')
    (tmp_path / "torn" / "metrics.csv").write_text("frames,return\n1,")
    (tmp_path / "torn" / "config.json").write_text("{")
    analysis = analyse(read_results(tmp_path))
    assert [row.verdict for row in analysis.rows] == [
        "too few seeds",
        "baseline",
        "no shared episodes",
    ]
    notes, missing = "\n".join(analysis.notes), "\n".join(analysis.missing)
    for said in ("too few seeds", "900 frames for gin", "own for gin; team for silent, immac"):
        assert said in notes
    for said in ("cut is unfinished", "torn cannot be read", "copy repeats"):
        assert said in missing


def test_loose_runs_are_told_apart_by_their_settings(tmp_path):
    for rate in (0.1, 0.5):
        fake_run(tmp_path / str(rate), "immac", "beacon", 1, rate, {"gate.rate": rate})
    assert read_results(tmp_path).labels == ["immac gate.rate=0.1", "immac gate.rate=0.5"]
    with pytest.raises(InputError, match="no finished run"):
        (tmp_path / "empty").mkdir()
        report(tmp_path / "empty")


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    study, runs = StudyFolder(tmp_path_factory.mktemp("outer") / "<b>"), []
    for index, name in enumerate(NAMES):
        for task, seed in [("beacon", 1), ("beacon", 2), ("spread", 1), ("spread", 2)]:
            runs.append({"label": name, "arena": task, "seed": seed, "folder": f"runs/{len(runs)}"})
            fake_run(study.path / runs[-1]["folder"], "gin", task, seed, index + seed)
    study.write_manifest(runs, "=1+1")
    report(study.path)
    return study.path


def test_names_stay_text_in_the_page_and_inside_the_folder(named):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((named / "report.html").read_text(encoding="utf-8"))
    assert {*NAMES, "<b>"} <= set(texts) and not {"script", "b", "link"} & {t for t, _ in tags}
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == 11 and all(source.startswith("data:image/png") for source in sources)
    assert len(list(named.glob("*.pdf"))) == 11 and list(named.parent.iterdir()) == [named]


def test_names_stay_text_in_spreadsheets_and_latex(named):
    with (named / "report-scores.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))[:4]
    assert [row["method"] for row in rows] == [NAMES[0], "'=1+1", "a_b%", "../x"]
    assert [row["difference"] for row in rows] == ["-1.0", "", "1.0", "2.0"]
    stressed = (named / "report-stress.csv").read_text(encoding="utf-8-sig").splitlines()
    assert "beacon,'=1+1,2,channel.loss=0.3,3,0.5" in stressed
    text = (named / "report-scores.tex").read_text(encoding="utf-8")
    assert r"a\_b\%" in text and r"\$\textbackslash{}frac\{\$" in text and "<" not in text
    assert "\n{[}x]" in latex.tabular([["task"], ["[x]"]])


def test_a_manifest_cannot_point_outside_its_folder(tmp_path):
    run = {"label": "a", "arena": "b", "seed": 1, "folder": "../elsewhere"}
    StudyFolder(tmp_path).write_manifest([run], None)
    with pytest.raises(InputError, match="outside its folder"):
        report(tmp_path)


def test_the_page_in_a_browser(named):
    browser = shutil.which("chromium")
    if browser is None:
        pytest.skip("chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        page = playwright.chromium.launch(executable_path=browser, args=offline).new_page()
        events = []
        for kind in ("dialog", "console", "pageerror", "requestfailed"):
            page.on(kind, lambda event: events.append(event))
        page.set_viewport_size({"width": 420, "height": 800})
        page.goto((named / "report.html").as_uri())
        assert NAMES[0] in page.locator("td").all_inner_texts() and not events
        assert page.evaluate("[...document.images].filter(i => i.naturalWidth > 0).length") == 11
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
