import numpy as np
import pandas as pd
import pytest

import pertools as pt
from pertools.cli import main
from pertools.plots import page
from pertools.study import Arm, Study, dry_run, load, read
from tests.study.helpers import assert_same_tables, run, stored, tiny, write

TASKS = [{"name": "small", "scale": 1, "range": [0, 10]}, {"name": "large", "scale": 100}]


def train(trial, scale=1, rate=1.0, env="a"):
    """Best at a rate of 2 for uniform replay and of 4 for the others, and twice that if large."""
    best = (2 if trial.scheme.alpha == 0 else 4) * (2 if scale > 1 else 1)
    score = scale * (5 - abs(np.log2(rate / best)) + trial.seed % 10 / 10)
    score *= {"a": 1, "b": 1000}[env]
    trial.log(0, 0)
    trial.log(scale, score)
    return score


def two_arms(workload=train, **options):
    return Study(workload, ["Uniform", "Proportional"], **{"seeds": 2, **options})


@pytest.fixture(autouse=True)
def small_figures(monkeypatch):
    monkeypatch.setattr(page, "DPI", 30)


def test_every_arm_runs_on_every_task_and_is_normalised_there(tmp_path):
    runs = run(two_arms(tasks=TASKS), tmp_path).table("runs")
    assert runs.arm.tolist() == ["uniform"] * 4 + ["proportional"] * 4
    assert runs.task.tolist() == ["small", "small", "large", "large"] * 2
    np.testing.assert_allclose(runs.score, [4, 4.1, 300, 310, 3, 3.1, 200, 210])
    expected = [0.4, 0.41, 100 / 110, 1, 0.3, 0.31, 0, 10 / 110]
    np.testing.assert_allclose(runs.normalized, expected)
    assert not {"task", "normalized"} & set(run(two_arms(), tmp_path).table("runs"))


def test_where_lower_is_better_the_lowest_run_counts_as_1(tmp_path):
    tasks = {"falling": {"range": [5, 3]}, "rising": {"range": [3, 5]}, "none": {}}
    results = run(two_arms(tasks=tasks, seeds=1, report={"higher_is_better": False}), tmp_path)
    assert results.table("runs").normalized.tolist() == [0.5, 0.5, 0, 1, 0, 1]
    assert "range of rising rises" in results.findings()[1]


def test_tuning_chooses_for_each_arm_and_task_on_seeds_of_its_own(tmp_path):
    study = two_arms(tasks=TASKS, tune={"seeds": 2, "rate": [1, 2, 4, 8]}, seeds=[0, 10**9])
    results = run(study, tmp_path)
    runs, tuning = results.table("runs"), results.table("tuning")
    assert runs.rate.tolist() == [2, 2, 4, 4, 4, 4, 8, 8]
    assert (len(tuning), tuning.seed.nunique()) == (2 * 2 * 4 * 2, 2)
    assert not set(tuning.seed) & set(runs.seed)
    assert tuning.rate[tuning.chosen].tolist() == runs.rate.tolist()
    (edge,) = (sentence for sentence in results.findings() if "edge" in sentence)
    assert edge.endswith(": 8 for proportional on large.")

    html = results.report().read_text(encoding="utf-8")
    for name in ("performance_profile", "sample_efficiency", "tasks", "tuning"):
        assert f'<figure id="{name}"' in html
    assert "No range is given for large" in html
    per_task = pd.read_csv(tmp_path / "tables" / "tasks.csv")
    np.testing.assert_allclose(per_task.iqm, [5, 5, 500, 500])


@pytest.mark.parametrize("higher", [True, False])
def test_a_point_with_a_bad_run_loses_to_any_without(tmp_path, higher):
    def risky(trial, rate=0):
        unlucky = trial.seed == 10**9
        if unlucky and rate == 4:
            raise RuntimeError
        return {"score": rate if higher else -rate, "converged": not (unlucky and rate == 3)}

    def chosen(rates):
        options = {"tune": {"seeds": 4, "rate": rates}, "report": {"higher_is_better": higher}}
        return run(Study(risky, ["Uniform"], seeds=1, **options), tmp_path).table("runs").rate[0]

    assert (chosen([1, 2, 3, 4]), chosen([3, 4])) == (2, 4)


def test_an_arm_that_lacks_or_sets_a_setting_is_not_tuned_over_it(tmp_path):
    arms = ["Uniform", "Proportional", Arm("fixed", "RankBased", alpha=0.1)]
    study = Study(lambda trial: trial.scheme.alpha, arms, seeds=1, tune={"alpha": [0.3, 0.9]})
    results = run(study, tmp_path)
    assert results.table("runs").alpha.tolist() == [0, 0.9, 0.1]
    assert set(results.table("tuning").arm) == {"proportional"}


def test_a_study_stopped_while_tuning_resumes_and_a_dry_run_follows_it(tmp_path):
    stop = write(tmp_path / "stop", "")

    def stopping(trial, rate=1.0):
        if trial.seed == 10**9 + 1 and stop.exists():
            raise KeyboardInterrupt
        return train(trial, rate=rate)

    def lines(seeds):
        study = two_arms(stopping, tune={"seeds": 2, "rate": [2, 4]}, seeds=seeds)
        return study, [(line.state, line.tuning) for line in dry_run(study, tmp_path / "a")]

    study, _ = lines(1)
    with pytest.raises(KeyboardInterrupt):
        run(study, tmp_path / "a")
    assert len(load(tmp_path / "a").table("tuning")) == 4
    done, new = ([(state, "rate=2"), (state, "rate=4")] * 2 for state in ("stored", "new"))
    assert lines(1)[1] == done + new + [("new", "")] * 2
    before = stored(tmp_path / "a")
    stop.unlink()
    assert_same_tables(run(study, tmp_path / "a"), run(study, tmp_path / "b"))
    assert before.items() < stored(tmp_path / "a").items()
    assert lines(2)[1] == done * 2 + [("stored", "")] * 2 + [("new", "")] * 2


def test_a_grid_over_env_is_pooled_only_after_normalising(tmp_path):
    results = run(two_arms(grid={"env": ["a", "b"]}), tmp_path)
    assert "task" not in results.table("runs")
    assert "normalised within each env" in results.report().read_text(encoding="utf-8")
    summary = pd.read_csv(tmp_path / "tables" / "summary.csv")
    assert summary.arm.tolist() == ["uniform", "proportional"]
    np.testing.assert_allclose(summary.iqm, [1.05 / 1.1, 0.05 / 1.1])


def test_task_and_normalized_are_the_studys_columns_with_or_without_tasks(tmp_path):
    def own(trial, task=7, episodes=3):
        return {"score": task, "normalized": 9}

    row = run(two_arms(own), tmp_path).table("runs").iloc[0]
    assert (row.workload_task, row.episodes, row.normalized_returned) == (7, 3, 9)
    row = run(two_arms(own, tasks=[{"name": "t", "task": 8}]), tmp_path).table("runs").iloc[0]
    assert (row.task, row.workload_task, row.normalized_returned) == ("t", 8, 9)


def test_the_command_lists_tasks_and_tuning_and_prints_the_findings(tmp_path, capsys):
    for name in "ab":
        write(tmp_path / f"{name}.csv", "1\n-2\n0.5\n4\n")
    path = write(
        tmp_path / "study.toml",
        """
        seeds = 1
        arms = ["Uniform", "Proportional"]
        workload = "trace"
        tasks = [{ name = "A", path = "a.csv" }, { name = "B", path = "b.csv", passes = 2 }]
        tune = { seeds = 1, alpha = [0.5, 1] }
        """,
    )
    assert main(["run", str(path), "--dry-run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].endswith("proportional on B, tuning alpha=1")
    assert lines[-1].startswith("8 runs (2 arms × 2 tasks × 1 seed, and 4 to tune them)")
    assert main(["run", str(path), "--out", str(tmp_path / "out"), "--no-report"]) == 0
    printed = capsys.readouterr().out
    assert all(sentence in printed for sentence in load(tmp_path / "out").findings())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": [{"name": "t", "range": [1, 1]}]}, "range of task 't' has two equal ends"),
        ({"tasks": [{"name": "t", "range": [1]}]}, "range of task 't' must be the two scores"),
        ({"tasks": [{"name": "t", "range": [0, np.inf]}]}, "range of task 't' must be finite"),
        ({"tasks": [{"name": "t", "range": [0, "9"]}]}, "range of task 't' must be a number"),
        ({"tasks": [{"name": "t", "range": [9, 0]}]}, "range of task 't' falls"),
        ({"tasks": [{"scale": 2}]}, "needs a name"),
        ({"tasks": [{"name": "t"}] * 2}, "two tasks are both 't'"),
        ({"tasks": [{"name": "t", "scael": 2}]}, "task 't' has no .* did you mean 'scale'"),
        ({"tasks": [{"name": "t", "alpha": 1}]}, "workload and buffer have none"),
        ({"tasks": {"name": "t"}}, "double brackets"),
        ({"tasks": TASKS, "grid": {"scale": [1]}}, "sets scale, which is also in the grid"),
        ({"tasks": TASKS, "tune": {"scale": [1]}}, r"sets scale, which is also in \[tune\]"),
        ({"tasks": TASKS, "grid": {"env": ["a", "b"]}}, "make each a task"),
        ({"tune": {"rate": [1]}, "grid": {"workload.rate": [2]}}, "rate is in .* also in the grid"),
        ({"tune": {"rat": [1]}}, "did you mean 'rate'"),
        ({"tune": {"rate": 1}}, "must be a list"),
        ({"tune": {"rate": [1, 1.0]}}, "a value twice"),
        ({"tune": {"rate": {"low": 1}}}, "needs both ends"),
        ({"tune": {"rate": {"low": 2, "high": 1}}}, "must be above 2"),
        ({"tune": {"rate": {"low": 0, "high": 1, "log": True}}}, "low must be above 0"),
        ({"tune": {"rate": {"low": 0, "hihg": 1}}}, "did you mean 'high'"),
        ({"tune": {"scale": {"low": 1, "high": 3}}}, "16 different points of whole numbers"),
        ({"tune": {"rate": [1, 2], "points": 4}}, "points needs a range"),
        ({"tune": {"rate": {"low": 1, "high": 2}, "points": 10**9}}, "2,000,000,000 arms"),
        ({"tune": {"seeds": 3}}, "nothing to tune"),
        ({"tune": {"seeds": 0, "rate": [1]}}, "seeds must be at least 1"),
        ({"tune": {"rate": range(10**9)}}, "2,000,000,000 arms"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        two_arms(**options)


def test_the_built_in_study_is_fair():
    study = read()
    assert len(study.tuning_seeds) >= 8
    assert {point.scheme.beta for point in study.points if point.scheme != pt.Uniform()} == {0.4}
    for point in study.points:
        assert [c.workload.step_size for c in point.candidates] == [2**k for k in range(-5, 6)]
    assert tiny().tuning_seeds == []


def test_ranges_give_every_arm_the_same_number_of_points(tmp_path):
    tune = {
        "seeds": 1, "points": 8, "rate": {"low": 0.25, "high": 32, "log": True},
        "alpha": {"low": 0, "high": 1}, "env": ["a", "b"],
    }  # fmt: skip
    results = run(two_arms(tune=tune), tmp_path)
    tried = results.table("tuning")
    for _, points in tried.groupby("arm"):
        assert points.rate.tolist() == [2.0**power for power in range(-2, 6)]
        assert sorted(points.env) == list("aaaabbbb")
    alphas = tried.alpha[tried.arm == "proportional"]
    assert sorted(alphas) == pytest.approx(np.arange(8) / 7, abs=1e-4)
    assert abs(np.corrcoef(alphas, range(8))[0, 1]) < 0.5
    best = tried.loc[tried.groupby("arm", sort=False).score.idxmax()]
    assert results.table("runs").rate[::2].tolist() == best.rate.tolist()
    found = " ".join(results.findings())
    assert "rate is" in found and "tuning runs" not in found


def test_whole_ends_give_whole_values_where_the_setting_is_no_float():
    tune = {"points": 3, "batch_size": {"low": 2, "high": 20, "log": True}}
    (point,) = Study("cliffwalk", ["Uniform"], tune=tune).points
    assert [candidate.workload.batch_size for candidate in point.candidates] == [2, 6, 20]
