import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from experiments.audits.compare_rliable import RESULT, by_pertools
from pertools.study import statistics

RLIABLE = json.loads(Path(RESULT).read_text())["cases"]


def runs_of(**scores):
    return pd.DataFrame(
        {"arm": arm, "seed": seed, "score": float(score)}
        for arm, values in scores.items()
        for seed, score in enumerate(values)
    )


@pytest.mark.parametrize("case", RLIABLE)
def test_estimates_and_intervals_match_rliable(case):
    ours = by_pertools({arm: np.array(m) for arm, m in RLIABLE[case]["scores"].items()})
    for name in ("iqm", "improvement"):
        point, low, high = RLIABLE[case][name]
        assert ours[name][0] == pytest.approx(point, rel=1e-12)
        # The two resample with different random numbers.
        assert ours[name][1:] == pytest.approx([low, high], abs=0.03 * (high - low))
    for name in ("profile", "efficiency"):
        point, *ends = np.array(RLIABLE[case][name])
        assert ours[name][0] == pytest.approx(point, rel=1e-12)
        # A share moves in steps of one run.
        step = 1.001 / np.size(RLIABLE[case]["scores"]["ours"]) * (name == "profile")
        assert (abs(np.subtract(ours[name][1:], ends)) <= 0.03 * np.ptp(ends, axis=0) + step).all()
    if np.shape(RLIABLE[case]["scores"]["ours"])[1] > 1:
        assert ours["median"] == pytest.approx(RLIABLE[case]["median"], rel=1e-12)


@pytest.mark.parametrize("count", range(1, 10))
def test_iqm_is_the_trimmed_mean(count):
    scores = np.random.default_rng(count).lognormal(size=count)
    row = statistics.summary(runs_of(a=scores)).iloc[0]
    assert row.iqm == pytest.approx(stats.trim_mean(scores, 0.25))
    assert np.isnan(row.low) == (count == 1)
    assert not row.enough_seeds


def test_intervals_cover_the_truth_at_about_their_level():
    random = np.random.default_rng(0)
    runs = runs_of(**{f"a{k}": random.normal(size=20) for k in range(300)})
    table = statistics.summary(runs, resamples=400)
    assert table.enough_seeds.all()
    assert 0.89 < ((table.low < 0) & (table.high > 0)).mean() < 0.98


@pytest.mark.parametrize(("higher", "expected"), [(True, 1.5), (False, 2.5)])
def test_failed_runs_are_counted_and_rank_last(higher, expected):
    runs = runs_of(a=[1, 2, 3, np.nan], b=[np.nan] * 4, c=[9, 9, 9, 9])
    runs["status"] = ["ok"] * 3 + ["failed"] * 5 + ["unconverged"] * 4
    table = statistics.summary(runs, higher_is_better=higher).set_index("arm")
    assert table.iqm.tolist() == pytest.approx([expected, np.nan, 9], nan_ok=True)
    assert table[["runs", "failed", "unconverged"]].to_numpy().tolist() == [
        [4, 1, 0], [4, 4, 0], [4, 0, 4],
    ]  # fmt: skip
    better = statistics.improvement(runs, "b", higher_is_better=higher).set_index("arm")
    assert better.probability.to_dict() == {"a": 0.875, "c": 1.0}


def test_settings_are_carried_and_the_input_is_unchanged():
    runs = runs_of(a=[1, 2], b=[3, 4]).assign(
        alpha=[0.6, 0.6, None, None], ess_fraction=[0.2, 0.4, 1, 1], extra=[1, 2, 3, 4]
    )
    before = runs.copy()
    table = statistics.summary(runs)
    assert table.alpha.tolist() == pytest.approx([0.6, np.nan], nan_ok=True)
    assert table.ess_fraction.tolist() == pytest.approx([0.3, 1])
    assert "extra" not in table
    pd.testing.assert_frame_equal(runs, before)
    pd.testing.assert_frame_equal(table, statistics.summary(runs.iloc[[1, 0, 3, 2]]))


def test_improvement_by_direction_pairing_and_own_baseline():
    runs = runs_of(base=[10, 20, 30], a=[11, 21, 31], other=[0, 0, 0], b=[0, 0, 1])
    row = statistics.improvement(runs, "base").iloc[0]
    assert (row.arm, row.probability, row.paired) == ("a", pytest.approx(6 / 9), 1)
    row = statistics.improvement(runs, "base", higher_is_better=False).iloc[0]
    assert (row.probability, row.paired) == (pytest.approx(3 / 9), 0)
    table = statistics.improvement(runs, {"a": "base", "b": "other"})
    assert table.baseline.tolist() == ["base", "other"]
    assert table.probability[1] == pytest.approx(2 / 3)


def grid(score):
    rows = [
        {"name": "per", "alpha": alpha, "beta": beta, "seed": seed}
        for alpha in (0.0, 0.5, 1.0)
        for beta in (0.0, 1.0)
        for seed in range(8)
    ] + [{"name": "uniform", "alpha": 0.0, "beta": 0.0, "seed": seed} for seed in range(8)]
    runs = pd.DataFrame(rows)
    runs["arm"] = runs.name + runs.alpha.astype(str) + runs.beta.astype(str)
    return runs.assign(score=score(runs))


def test_factor_effects_recover_an_additive_model_beside_an_arm_outside_the_grid():
    runs = grid(lambda r: 4 * r.alpha - 6 * r.beta + 100 * (r.name == "uniform") + r.seed**2)
    table = statistics.factor_effects(runs, ["name", "alpha", "beta"])
    assert table.level.tolist() == ["per", "uniform", "0", "0.5", "1", "0", "1"]
    assert table.effect.tolist() == pytest.approx([-50.5, 50.5, -2, 0, 2, 3, -3], abs=1e-9)
    assert table.span.tolist() == pytest.approx([101] * 2 + [4] * 3 + [6] * 2)
    # What a seed adds to every arm cancels, because seeds are resampled together.
    assert (table.high - table.low).max() < 1e-9


def test_a_setting_that_follows_the_name_takes_none_of_its_effect():
    runs = grid(lambda r: 10.0 * (r.name == "per")).assign(eps=lambda r: r.name.map(len))
    table = statistics.factor_effects(runs, ["name", "eps"])
    assert table.effect.tolist() == pytest.approx([5, -5])


def test_factor_effects_as_ratios_and_with_noise():
    table = statistics.factor_effects(grid(lambda r: 9.0**r.beta), "beta", ratio=True)
    assert table.effect.tolist() == pytest.approx([1 / 3, 3])
    noise = np.random.default_rng(1).normal(size=56)
    table = statistics.factor_effects(grid(lambda r: 5 * r.beta + noise), ["alpha", "beta"])
    assert ((table.low < 0) & (table.high > 0)).tolist() == [True] * 3 + [False] * 2


def test_no_runs_give_empty_tables():
    runs = runs_of(a=[1]).iloc[:0]
    assert statistics.summary(runs).empty
    assert statistics.improvement(runs, "a").empty
    assert statistics.factor_effects(runs, "arm").empty


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: statistics.improvement(r, "unifrom"), "did you mean 'uniform'"),
        (lambda r: statistics.summary(r, strata="sead"), "did you mean 'seed'"),
        (lambda r: statistics.summary(r, confidence=95), "confidence must be at most 1"),
        (lambda r: statistics.summary(r, resamples=10**12), "resamples must be at most"),
        (lambda r: statistics.factor_effects(r, "arm", ratio=True), "scores above 0"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(runs_of(uniform=[0, 1], per=[2, 3]))


def test_the_median_over_strata_is_that_of_their_means():
    runs = runs_of(a=[0, 0, 9, 1, 1, 1, 0, 0, 30]).assign(env=list("xxxyyyzzz"), one=1)
    assert statistics.summary(runs, strata="env")["median"].item() == 3
    assert statistics.summary(runs, strata="one")["median"].item() == 1
