"""A report as its author steers it, on runs whose scores are known."""

import csv
import json
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats
from test_report import fake_run

from commrl.core.errors import InputError
from commrl.pipelines import plotting, statistics
from commrl.pipelines.report import figures, frames, tables
from commrl.pipelines.report.analysis import analyse
from commrl.pipelines.report.options import read_options
from commrl.pipelines.report.results import read_results
from commrl.pipelines.study.folder import StudyFolder
from commrl.pipelines.study.plan import read_study
from commrl.recipes.cli.main import main

# By seed. The higher rate wins on seed 0 alone.
SCORES = {
    "silent": [1, 1.1, 0.9, 1.0],
    "immac gate.rate=0.1": [5, 9.1, 8.8, 9.0],
    "immac gate.rate=0.5": [7, 3.0, 3.1, 2.8],
    "gin": [9, 2.0, 9.9, 9.5],
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, runs = StudyFolder(tmp_path_factory.mktemp("study")), []
    for task, scale in [("beacon", 1), ("spread", -1)]:
        for label, scores in SCORES.items():
            for seed, score in enumerate(scores):
                runs.append(
                    {"label": label, "arena": task, "seed": seed, "folder": f"r/{len(runs)}"}
                )
                fake_run(folder.path / runs[-1]["folder"], "gin", task, seed, scale * score)
    folder.write_manifest(runs, None, rename={"silent": "No messages"})
    return folder.path


def steered(study, **options):
    return analyse(read_results(study), read_options(options))


def test_methods_and_tasks_are_chosen_ordered_and_renamed(study):
    rename = {"immac": "IMMAC", "immac gate.rate=0.5": "half", "beacon": "B", "silent": "mute"}
    found = steered(study, methods=["immac", "silent"], tasks=["beacon"], rename=rename)
    assert found.labels == ["IMMAC gate.rate=0.1", "half", "mute"] and list(found.by_arena()) == [
        "B"
    ]
    assert found.baseline == "mute" and found.rows[0].difference.value == pytest.approx(6.975)


def test_a_grid_collapses_on_seeds_that_are_then_left_out(study):
    found = steered(study, choose_on=[0])
    immac = [row for row in found.rows if row.label == "immac"]
    assert [row.values.tolist() for row in immac] == [[3.0, 3.1, 2.8], [-9.1, -8.8, -9.0]]
    assert all(list(row.seeds) == [1, 2, 3] for row in found.rows)
    assert found.choices == [
        ("beacon", "immac", "gate.rate=0.5", 2),
        ("spread", "immac", "gate.rate=0.1", 2),
    ]


def test_the_best_and_its_ties_are_bold_at_whichever_end_is_good(study):
    def bold(**options):
        table = tables.tasks_by_methods(steered(study, tasks=["beacon"], **options))
        return {row[0]: row[1] for row in table if isinstance(row[1], tables.Bold)}

    assert list(bold()) == ["immac gate.rate=0.1", "immac gate.rate=0.5", "gin"]
    assert bold(methods=["silent", "immac gate.rate=0.1"]) == {"immac gate.rate=0.1": "7.98 ± 3.16"}
    assert list(bold(methods=["silent", "immac gate.rate=0.1"], best="lowest")) == ["silent"]


def test_any_logged_metric_serves_and_foraging_is_summed(study, tmp_path):
    assert {row.score.value for row in steered(study, metric="true_reports").rows} == {1}
    fake_run(tmp_path / "run", "gin", "foraging/8x8-3p-2f", 1, 0.25)
    summary = json.loads((path := tmp_path / "run" / "summary.json").read_text())
    path.write_text(json.dumps(summary | {"agents": 3}))
    (row,) = steered(tmp_path).rows
    assert (row.metric.name, row.score.value) == ("summed_return", 0.75)


def test_verdicts_are_corrected_for_their_number(study):
    plain, corrected = (steered(study, correction=kind).rows for kind in ("none", "holm"))
    theirs = stats.ttest_rel(SCORES["gin"], SCORES["silent"]).pvalue
    assert plain[3].p == pytest.approx(theirs) and corrected[3].p > 0.05 > theirs
    assert (plain[3].verdict, corrected[3].verdict, plain[7].verdict) == (
        "better",
        "cannot tell",
        "worse",
    )
    adjusted = statistics.holm([0.01, np.nan, 0.04, 0.03, 0.5])
    np.testing.assert_allclose(adjusted, [0.04, np.nan, 0.09, 0.09, 0.5])


def test_improvement_is_the_mean_of_mann_whitneys_statistic_and_profiles_count_runs():
    luck = np.random.default_rng(0)
    ours, theirs = ([luck.integers(top, size=size) for size in (7, 12, 30)] for top in (8, 6))
    each = [
        stats.mannwhitneyu(x, y).statistic / x.size / y.size
        for x, y in zip(ours, theirs, strict=True)
    ]
    value, low, high = statistics.probability_of_improvement(ours, theirs)
    assert value == pytest.approx(np.mean(each)) and low < value < high
    profile = statistics.performance_profile([[0, 1], [0.2, 0.4, 0.6, 0.8]], np.array([0, 0.5, 1]))
    assert profile.value.tolist() == [0.75, 0.5, 0]


def test_bands_stay_within_the_scores_and_methods_differ_without_colour(study):
    assert steered(study, tasks=["spread"]).rows[3].score.low < -13
    for chart in figures.charts(steered(study, tasks=["spread"]))[:2]:
        assert np.min([series.y.low for series in chart.series]) == -9.9
    looks = map(plotting.look, range(figures.MAX_METHODS))
    assert len({(look["marker"], look["linestyle"]) for look in looks}) == figures.MAX_METHODS


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": ["gim"]}, "did you mean 'gin'"),
        ({"methods": "gin"}, "list of names"),
        ({"metric": "retrun"}, "did you mean 'return'"),
        ({"rename": {"gim": "GIN"}}, "to rename"),
        ({"rename": {"gin": "silent"}}, "more than one method"),
        ({"choose_on": [9]}, "no finished seed 9"),
        ({"choose_on": [0, 1, 2, 3]}, "no seed left"),
        ({"methods": ["gin"], "baseline": "silent"}, "baseline"),
        ({"widht": 3}, "report.width"),
    ],
)
def test_bad_steering_is_refused_by_its_cause(study, options, cause):
    with pytest.raises(InputError, match=cause):
        steered(study, **options)


def test_a_studys_table_is_checked_before_anything_trains(tmp_path):
    (path := tmp_path / "s.toml").write_text(
        'methods = ["silent"]\ntasks = ["beacon"]\nseeds = [1]\nreport.width = 99'
    )
    with pytest.raises(InputError, match=r"report\.width"):
        read_study(path)


def test_runs_and_curves_as_tables(study):
    runs, curves = frames.tables(study)
    assert runs.query("task == 'beacon' and method == 'gin'")["return"].tolist() == SCORES["gin"]
    assert len(curves) == 2 * len(runs) == 64 and set(runs["settings.frames"]) == {200}
    assert curves.groupby("frames")["return"].mean().tolist() == pytest.approx([99, 0])


def test_flags_a_file_and_the_studys_table_combine_into_a_paper(study, tmp_path):
    (tmp_path / "r.toml").write_text('[report]\nchoose_on = [0]\ntasks = ["spread"]')
    assert (
        main(["report", str(study), "--config", str(tmp_path / "r.toml"), "--tasks", "beacon"]) == 0
    )
    with (study / "report-final-data.csv").open(encoding="utf-8-sig") as file:
        drawn = {(row["task"], row["method"]): float(row["value"]) for row in csv.DictReader(file)}
    means = {"No messages": 1, "immac": 8.9 / 3, "gin": 21.4 / 3}
    assert drawn == pytest.approx({("beacon", name): mean for name, mean in means.items()})
    assert b"/MediaBox [ 0 0 234 " in (study / "report-curves.pdf").read_bytes()  # 3.25 inches
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    command = ["pdflatex", "-halt-on-error", f"-output-directory={tmp_path}", "report-paper.tex"]
    built = subprocess.run(command, cwd=study, capture_output=True, text=True, check=True)
    assert "Overfull" not in built.stdout
