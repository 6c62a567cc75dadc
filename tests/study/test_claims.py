import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from experiments.audits import study_claims
from pertools.study import statistics
from pertools.study.statistics import ranks


def runs_of(shared=True, **scores):
    """Each arm's scores, as a list or as tasks × seeds."""
    return pd.DataFrame(
        {"arm": arm, "task": task, "seed": seed + (0 if shared else 1000 * number), "score": score}
        for number, (arm, values) in enumerate(scores.items())
        for task, row in enumerate(np.atleast_2d(values))
        for seed, score in enumerate(row)
    )


def row_of(base, arm, shared=True, **options):
    runs = runs_of(shared, base=base, arm=arm)
    return statistics.differences(runs, "base", strata="task", **options).iloc[0]


@pytest.mark.parametrize("seed", range(12))
def test_the_unpaired_p_value_is_the_larger_of_scipys_two(seed):
    random = np.random.default_rng(seed)
    x, y = random.normal(1, 2, 7).round(seed % 2), random.normal(size=5 + seed % 3).round(seed % 2)

    def lead(a, b, axis):
        return abs(stats.mannwhitneyu(a, b, axis=axis).statistic - len(x) * len(y) / 2)

    exact = stats.permutation_test((x, y), lead, alternative="greater", vectorized=True).pvalue
    probability, p_value = ranks.unpaired([(x, y)])
    assert probability == pytest.approx(stats.mannwhitneyu(x, y).statistic / (len(x) * len(y)))
    assert p_value == pytest.approx(max(exact, stats.brunnermunzel(x, y).pvalue))


def test_many_runs_get_the_normal_approximation():
    x, y = np.random.default_rng(0).normal([[0.2], [0]], size=(2, 200))
    expected = max(stats.mannwhitneyu(x, y).pvalue, stats.brunnermunzel(x, y).pvalue)
    assert ranks.unpaired([(x, y)])[1] == pytest.approx(expected)


def test_the_paired_test_is_exact_over_all_swaps():
    """Of the 256 ways to swap arms within seeds, at most a share p has a p-value up to p."""
    scores = np.random.default_rng(1).normal([[1], [0]], [[3], [1]], size=(2, 8)).round()
    p_values = np.array(
        [
            ranks.paired([tuple(np.where(swap, scores, scores[::-1]))], [np.arange(8)])[1]
            for swap in itertools.product([False, True], repeat=8)
        ]
    )
    assert p_values.min() < 0.04
    assert all((p_values <= p).mean() <= p + 1e-12 for p in p_values)


@pytest.mark.parametrize("shared", [True, False])
def test_a_cap_or_a_success_rate_does_not_hide_a_gain(shared):
    capped = row_of(np.r_[[500] * 80, range(100, 300, 10)], [500] * 100, shared)
    assert (capped.verdict, capped.statistic, capped.probability) == ("better", "mean", 0.6)
    assert capped.low < capped.difference == pytest.approx(61)
    assert row_of(np.r_[[500] * 60, range(400, 440)], [500] * 100, shared).verdict == "better"
    rates = row_of(np.arange(100) % 10 == 0, np.arange(100) % 2 == 0, shared)
    assert (rates.verdict, rates.statistic, rates.paired) == ("better", "mean", shared)
    assert 0 < rates.low < rates.difference == pytest.approx(0.4)


@pytest.mark.parametrize(("wide", "narrow", "most"), [(20, 20, 0.07), (5, 30, 0.09)])
def test_a_wider_spread_is_no_difference(wide, narrow, most):
    random = np.random.default_rng(0)
    studies = [[(random.normal(0, 10, wide), random.normal(size=narrow))] for _ in range(1500)]
    assert 0.02 < np.mean([ranks.unpaired(sides)[1] <= 0.05 for sides in studies]) <= most
    if wide == narrow:
        seeds = [np.arange(wide)]
        assert 0.02 < np.mean([ranks.paired(sides, seeds)[1] <= 0.05 for sides in studies]) <= most


def test_a_small_gain_on_every_shared_seed_is_found():
    random = np.random.default_rng(0)
    base = random.normal(0, 100, 20)
    runs = runs_of(base=base, arm=base + random.normal(5, 0.1, 20)).sample(frac=1, random_state=0)
    row = statistics.differences(runs, "base").iloc[0]
    assert (row.verdict, row.paired, row.probability, row.p_value) == ("better", True, 1, 2**-19)
    assert 4.8 < row.low < row.difference < row.high < 5.2
    assert row_of(base, base + 5, shared=False).verdict == "unclear"


@pytest.mark.parametrize(
    ("base", "arm", "options", "paired"),
    [
        (8, 8, {}, True),
        (7, 7, {}, False),
        (12, 8, {}, True),
        (8, 12, {}, False),
        (8, 8, {"looks": 2}, False),
        (9, 9, {"comparisons": 3}, True),
        (9, 9, {"comparisons": 4}, False),
    ],
)
def test_the_design_alone_decides_whether_runs_are_paired(base, arm, options, paired):
    assert row_of(np.arange(base), np.arange(arm), **options).paired == paired


@pytest.mark.parametrize("shared", [True, False])
def test_a_p_value_reaches_a_tiny_level(shared):
    base = np.arange(30.0)
    assert row_of(base, base + 27, shared, comparisons=10**6).verdict == "better"
    assert row_of([base] * 10, [base + 27] * 10, shared, comparisons=10**6).verdict == "better"


def test_each_other_arm_is_compared_with_each_baseline():
    runs = runs_of(a=range(10), b=range(20, 30), c=range(10, 20), d=range(10))
    table = statistics.differences(runs, ["a", "b"], looks=2)
    assert table[["arm", "baseline", "verdict"]].to_numpy().tolist() == [
        ["c", "a", "better"], ["c", "b", "worse"], ["d", "a", "unclear"], ["d", "b", "worse"],
    ]  # fmt: skip
    assert set(table.level) == {0.05 / 8}
    with pytest.raises(ValueError, match="no arm is called 'e'"):
        statistics.differences(runs, ["a", "e"])


def test_the_difference_is_that_of_the_iqms_and_its_interval_holds_alone():
    scores = np.random.default_rng(0).lognormal(size=(2, 11))
    ours, theirs = stats.trim_mean(scores[::-1], 0.25, axis=1)
    assert row_of(*scores).difference == pytest.approx(ours - theirs)
    row = row_of(*scores, ratio=True)
    assert row.difference == row.ratio == pytest.approx(ours / theirs)
    assert row.low == row_of(*scores, ratio=True, looks=1, comparisons=2).low
    arms = np.random.default_rng(1).normal(size=(400, 10))
    runs = runs_of(False, **{str(number): arm for number, arm in enumerate(arms)})
    table = statistics.differences(runs, {str(k): str(k + 1) for k in range(0, 400, 2)})
    assert 0.92 <= ((table.low < 0) & (table.high > 0)).mean() < 1


def test_ties_too_few_seeds_and_the_direction():
    assert row_of([1] * 30, [1] * 30)[["verdict", "p_value"]].tolist() == ["unclear", 1]
    assert row_of([1, 2, 3], [7, 8, 9]).verdict == "unclear"
    assert row_of(range(100), [200, 201]).verdict == "unclear"
    assert row_of([1, 2, 3, 4], [6, 7, 8, 9]).verdict == "better"
    row = row_of([1, 2, 3, 4], [6, 7, 8, 9], higher_is_better=False)
    assert (row.verdict, row.probability, row.difference) == ("worse", 0, 5)


@pytest.mark.parametrize("shared", [True, False])
def test_no_verdict_rests_on_failed_runs(shared):
    scores = np.arange(20.0)
    mostly_failed = np.where(scores % 4, np.nan, scores)
    row = row_of(mostly_failed, scores, shared)
    assert (row.verdict, row.failed) == ("unclear", 15) and row.probability > 0.8
    assert row_of(scores, np.where(scores % 2, np.nan, 99), shared).verdict == "unclear"
    assert row_of(scores, np.where(scores == 3, np.nan, 99), shared).verdict == "better"
    assert statistics.differences(runs_of(a=scores, b=scores * np.nan), "a").empty


def test_an_arm_gains_nothing_by_failing_on_its_hardest_task():
    runs = runs_of(a=[[0.9] * 4, [0.1] * 4], b=[[0.8] * 4, [np.nan] * 4])
    assert statistics.summary(runs, strata="task").iqm.tolist() == pytest.approx([0.5, 0.45])


WITH_STRATA = [
    lambda runs: statistics.summary(runs, strata="task"),
    lambda runs: statistics.differences(runs, "a", strata="task"),
    lambda runs: statistics.improvement(runs, "a", strata="task"),
    lambda runs: statistics.performance_profile(runs, strata="task"),
    lambda runs: statistics.factor_effects(runs, "arm", strata="task"),
    lambda runs: statistics.seeds_needed(runs, "a", 1, strata="task"),
]


@pytest.mark.parametrize("call", WITH_STRATA)
def test_rows_that_share_a_seed_and_arms_that_lack_a_task_are_refused(call):
    with pytest.raises(ValueError, match="50 rows have arm a, task 0, seed 0"):
        call(pd.concat([runs_of(a=range(5), b=range(5))] * 50))
    with pytest.raises(ValueError, match="b has no run with the task '1'"):
        call(runs_of(a=[[1, 2], [3, 4]], b=[[1, 2]]))


def test_a_range_that_names_no_task_is_refused():
    runs = runs_of(a=[1, 2]).assign(task="CartPole")
    with pytest.raises(ValueError, match="did you mean 'CartPole'"):
        statistics.normalize(runs, {"Cartpole": (0, 500)})


def test_curves_may_hold_objects_text_and_several_rows_a_step():
    lists = {"step": [["1000", "500", "1000"]], "value": [[900, 500, 1100]]}
    curves = pd.DataFrame({"arm": "a", "seed": 0, **lists}).explode(["step", "value"])
    assert statistics.sample_efficiency(curves, [750, 1000]).iqm.tolist() == [750, 1000]
    with pytest.raises(ValueError, match="column 'step' must hold one number"):
        statistics.sample_efficiency(curves.assign(step="1k"))


@pytest.mark.parametrize(("shared", "seed_spread"), [(False, 0), (True, 0), (True, 30)])
def test_the_seeds_needed_give_about_the_power_asked_for(shared, seed_spread):
    random = np.random.default_rng(0)

    def scores(seeds, shift):
        common = random.normal(0, seed_spread, seeds)
        return random.normal(common + shift, 1.3), random.normal(common, 1.5)

    arm, base = scores(500, 0)
    seeds = statistics.seeds_needed(runs_of(shared, a=base, b=arm), "a", 1.3).seeds.item()
    studies = ([scores(seeds, 1.3)] for _ in range(600))
    tests = (ranks.paired(s, [np.arange(seeds)]) if shared else ranks.unpaired(s) for s in studies)
    assert 0.72 < np.mean([p_value <= 0.05 for _, p_value in tests]) < 0.88


def test_more_rows_need_more_seeds_and_no_shift_needs_fewer_than_the_test():
    runs = runs_of(False, a=[1, 2, 3], b=[1, 2, 3], c=[1, 2, 3])
    assert statistics.seeds_needed(runs, "a", 1).seeds.min() > 19
    assert statistics.seeds_needed(runs, "a", 1e6).seeds.tolist() == [5, 5]
    with pytest.raises(ValueError, match="difference of 0"):
        statistics.seeds_needed(runs, "a", 0)
    with pytest.raises(ValueError, match="2 finished runs"):
        statistics.seeds_needed(runs_of(a=[1], b=[2]), "a", 1)


def test_a_look_after_every_five_seeds_keeps_the_error_rate():
    random = np.random.default_rng(0)

    def claims(looks):
        batch = random.normal(size=(16, 2, 50))
        seen = (list(batch[..., :end]) for end in range(5, 51, 5))
        return set().union(*(study_claims.with_a_claim(s, shared=True, looks=looks) for s in seen))

    assert sum(len(claims(10)) for _ in range(6)) <= 5 < sum(len(claims(1)) for _ in range(6))


def test_the_manual_has_the_stored_calibration():
    page = (Path(__file__).parents[2] / "docs/statistics.md").read_text(encoding="utf-8")
    table = pd.read_csv(study_claims.RESULT)
    assert table.case.tolist() == list(study_claims.CASES) and table.studies.min() >= 2000
    for row in table.itertuples():
        assert f"| {row.case} | {row.shared_seeds:.1%} | {row.own_seeds:.1%} |" in page
