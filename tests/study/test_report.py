import re

import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import pertools as pt
from pertools import study
from pertools.plots import page

AWKWARD = "=<b>_50% $\\x$"


def train(trial, rate=1.0, fail=False, record=False):
    if fail or (rate == 3 and trial.seed == 1):
        raise RuntimeError("loss is <nan>")
    if record:
        buffer = trial.buffer(20, true_errors=lambda data: data["x"])
        for step in range(30):
            buffer.add({"x": float(step % 7)}, step % 5)
            buffer.sample(4)
    return {"score": rate * (1 + trial.scheme.alpha) + trial.seed, "converged": rate != 2}


@pytest.fixture(autouse=True)
def small_figures(monkeypatch):
    monkeypatch.setattr(page, "DPI", 40)


def report(folder, arms, workload=train, **options):
    results = study.run(study.Study(workload, arms, **options), folder, report=False)
    return results, results.report().read_text(encoding="utf-8")


def figures(html):
    return re.findall(r'<figure id="(\w+)"', html)


def test_a_grid_gets_its_statistics_figures_and_warnings(tmp_path):
    arms = {"uniform": pt.Uniform(), AWKWARD: pt.Proportional()}
    grid = {"alpha": [0.5, 1.0], "rate": [1.0, 2.0, 3.0]}
    results, html = report(tmp_path, arms, grid=grid, seeds=3, baseline="uniform", name=AWKWARD)
    assert figures(html) == ["comparison", "improvement", "effects", "heat_map", "sweeps"]
    for name in figures(html):
        assert (tmp_path / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (tmp_path / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    for words in ("Too few seeds", "3 of 27 runs failed", "9 of 27 runs never", "is &lt;nan&gt;"):
        assert words in html
    assert "<b>" not in html
    assert set(re.findall(r'(?:src|href)="(data:|.)', html)) == {"data:"}

    runs, summary = results.table("runs"), pd.read_csv(tmp_path / "tables" / "summary.csv")
    assert summary.iqm.is_monotonic_decreasing
    assert summary.arm[0].startswith("'=<b>")
    scores = runs.score[runs.arm == "uniform rate=1"]
    assert summary.set_index("arm").iqm["uniform rate=1"] == stats.trim_mean(scores, 0.25)
    better = pd.read_csv(tmp_path / "tables" / "improvement.csv")
    assert better.baseline.tolist() == [f"uniform rate={rate:g}" for rate in better.rate]
    assert r"\_50\%" in (tmp_path / "tables" / "effects.tex").read_text()


def test_recorded_runs_get_the_recorders_figures(tmp_path):
    workload = study.Custom(train, record=True)
    _, html = report(tmp_path, [pt.Uniform(), pt.RankBased()], workload, seeds=10)
    assert {"score_vs_ess", "histograms", "lives", "staleness", "bias"} <= set(figures(html))
    assert 'class="warning"' not in html


def test_a_study_in_which_every_run_failed_says_so(tmp_path):
    _, html = report(tmp_path, [pt.Proportional()], study.Custom(train, fail=True), seeds=2)
    assert "2 of 2 runs failed" in html


def test_many_arms_are_all_in_the_tables_and_some_in_the_figure(tmp_path):
    grid = {"rate": [4 + step for step in range(60)]}
    _, html = report(tmp_path, [pt.Proportional()], grid=grid, seeds=1)
    assert "40 of the 60 arms" in html
    assert len(pd.read_csv(tmp_path / "tables" / "summary.csv")) == 60


def test_a_run_that_overshot_its_tolerance_is_not_drawn_as_better(tmp_path, monkeypatch):
    lines = {}

    def figure(self, name, title, reading, panels, **_):
        if name == "learning_curves":
            panels[0](ax := Figure().add_subplot())
            lines.update({line: line.get_ydata() for line in ax.lines})

    monkeypatch.setattr(page.Page, "figure", figure)
    workload = study.Cliffwalk(states=2, step_size=1, tolerance=0.02)
    arms = ["Uniform", "Proportional"]
    results = study.run(study.Study(workload, arms, seeds=4), tmp_path, report=False)
    curves = results.table("curves")  # As earlier releases stored them:
    curves.replace({"value": {0.02: 1e-9}}).to_parquet(tmp_path / "curves.parquet")
    results.report()
    assert [heights.min() for heights in lines.values()] == pytest.approx([0.02, 0.02])
