import itertools
from html import escape

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pertools as pt
from pertools.plots import page
from pertools.study import Arm, Study, statistics
from tests.study.helpers import run


def runs_of(scores):
    """From arms × tasks × seeds."""
    arm, task, seed = np.indices(np.shape(scores)).reshape(3, -1)
    return pd.DataFrame({"arm": arm, "task": task, "seed": seed, "score": np.ravel(scores)})


def verdicts(scores):
    return statistics.differences(runs_of(scores), 0, strata="task").verdict.tolist()


@pytest.mark.parametrize(("seeds", "tasks"), [(5, 1), (10, 1), (3, 4)])
def test_arms_of_one_law_are_seldom_told_apart(seeds, tasks):
    studies = np.random.default_rng(seeds).lognormal(size=(200, 5, tasks, seeds))
    assert 0 < sum(set(verdicts(scores)) != {"unclear"} for scores in studies) <= 17


def test_a_shift_of_one_and_a_half_deviations_is_found_at_20_seeds():
    studies = np.random.default_rng(0).normal(size=(100, 5, 1, 20))
    studies[:, 1] += 1.5
    assert sum(verdicts(scores)[0] == "better" for scores in studies) >= 80


@pytest.mark.parametrize(("seeds", "method"), [(6, "exact"), (25, "exact"), (60, "asymptotic")])
def test_an_interval_holds_the_shifts_that_the_rank_sum_test_accepts(seeds, method):
    scores = np.random.default_rng(seeds).normal(size=(3, 1, seeds))
    row = statistics.differences(runs_of(scores), 0).iloc[0]
    base, ours = scores[:2, 0]
    assert row.difference == np.median([x - y for x, y in itertools.product(ours, base)])
    shifts = row.low - 1e-9, row.low + 1e-9, row.high - 1e-9, row.high + 1e-9
    accepted = [stats.mannwhitneyu(ours - s, base, method=method).pvalue > 0.05 / 2 for s in shifts]
    assert accepted == [False, True, True, False]


def test_ties_failures_ratios_and_too_few_seeds():
    assert verdicts(np.ones((2, 1, 30))) == ["unclear"]
    assert verdicts([[[1, 2, 3]], [[7, 8, 9]]]) == ["unclear"]
    assert verdicts([[[1, 2, 3, 4]], [[6, 7, 8, 9]]]) == ["better"]
    assert verdicts([[[1, 2, 3, 4]], [[np.nan, 7, 8, 9]], [[np.nan] * 4]]) == ["unclear"]
    runs = runs_of([[[10] * 4], [[1, 2, 2, 4]]])
    row = statistics.differences(runs, 0, ratio=True, higher_is_better=False).iloc[0]
    assert [row.difference, row.low, row.high] == pytest.approx([0.2, 0.1, 0.4])
    assert row.verdict == "better"


def train(trial):
    buffer = trial.buffer(2)
    buffer.extend({"x": [0, 1]}, [1, 9])
    buffer.sample(100)
    return {"Uniform": 0, "Proportional": 50, "RankBased": -50}.get(
        type(trial.scheme).__name__, 1
    ) + trial.seed


def test_the_report_opens_with_what_differs_and_what_else_may_explain_it(tmp_path, monkeypatch):
    arms = [pt.Uniform(), pt.Proportional(alpha=1, beta=1), pt.RankBased(), pt.DictPriority()]
    results = run(Study(train, arms, seeds=5), tmp_path)
    found = results.findings()
    assert found[0].startswith("Compared with uniform, 1 arm is better and 1 arm is worse.")
    assert "allow for 3 comparisons" in found[0]
    assert found[1] == "proportional is better than uniform in score: +50 (+47 to +53)."
    assert found[2] == "rank-based is worse than uniform in score: -50 (-53 to -47)."
    assert found[3] == "Cannot be told apart from uniform in score: dict-priority at +1 (-2 to +4)."
    assert "beta (1 for proportional; 0.5 for rank-based; else 0)" in found[4]
    assert "normalize" not in found[4]
    assert found[5].startswith("Mean weights range from 0.2 (proportional) to 1 (uniform)")

    monkeypatch.setattr(page.Page, "figure", lambda *_, **__: None)
    opening = results.report().read_text(encoding="utf-8").split("<h2")[1]
    assert all(escape(sentence) in opening for sentence in found)


def test_a_baseline_that_is_left_out_of_the_tuning_is_pointed_out(tmp_path):
    def findings(**fixed):
        arms = [Arm("uniform", "Uniform", **fixed), pt.Proportional(alpha=1, beta=1)]
        tune = {"seeds": 1, "step_size": [1, 2]}
        study = Study(lambda trial, step_size: train(trial), arms, seeds=1, tune=tune)
        return " ".join(run(study, tmp_path).findings())

    fair, unfair = findings(), findings(step_size=1)
    assert "step size was tuned, which allows" in fair and "not tuned" not in fair
    assert "It was not tuned for uniform." in unfair and "which allows" not in unfair


def test_a_factor_that_an_arm_shares_with_its_baseline_is_no_difference(tmp_path):
    study = Study(lambda trial, size: size, ["Uniform", "LAP"], grid={"size": [1, 2]}, seeds=1)
    (sentence,) = (s for s in run(study, tmp_path).findings() if "differ in" in s)
    assert "kappa (1 for lap)" in sentence
    assert "size," not in sentence


def test_findings_without_a_baseline_enough_seeds_or_a_second_arm(tmp_path):
    def findings(*arms):
        return run(Study(lambda trial: trial.scheme.alpha, arms, seeds=3), tmp_path).findings()

    first = findings("Proportional", "RankBased")[0]
    assert "told apart from proportional" in first and "at least 4 seeds" in first
    assert findings("Proportional") == [
        "Nothing is compared: no arm and baseline both have a finished run."
    ]
