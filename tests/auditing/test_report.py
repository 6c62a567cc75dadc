import re
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import pertools as pt
from experiments.audits.plain_sampler import PlainSampler
from tests.auditing.specimens import SPECIMENS

CLAIM = pt.Proportional()


def quick(make, expect=CLAIM, **options):
    return pt.audit(make, expect, effort=0.05, **options)


def detail(report, check):
    return report.table.set_index("check").loc[check, "detail"]


@pytest.fixture(scope="module")
def wrong_alpha():
    return pt.audit(partial(PlainSampler, pt.Proportional(alpha=0.36)), CLAIM, effort=0.3)


def test_the_real_alpha_is_named(wrong_alpha):
    found = re.match(r"draws follow α = (\S+) ± (\S+), not 0.6", detail(wrong_alpha, "draws"))
    assert abs(float(found[1]) - 0.36) <= 3 * float(found[2]) <= 0.05
    assert wrong_alpha.diagnosis == "Everything seen fits alpha=0.36 in place of 0.6."


def test_the_report_reads_in_a_terminal_and_a_notebook(wrong_alpha):
    assert wrong_alpha.passed is False
    assert not wrong_alpha
    assert wrong_alpha.table["passed"].dtype == bool
    text = str(wrong_alpha)
    assert text.startswith("FAILED")
    assert max(map(len, text.splitlines())) <= 100
    assert "data:image/png" in wrong_alpha._repr_html_()


def test_the_figure_has_a_point_for_each_item(wrong_alpha):
    points = wrong_alpha.figure().axes[0].lines[-1].get_xydata()
    assert len(points) == 300
    assert points[:, 0].sum() == pytest.approx(points[:, 1].sum())


@pytest.mark.parametrize(
    "setting", [{"normalize": "buffer"}, {"initial": "max_stored"}, {"eps": 0.01}, {"draw": "iid"}]
)
def test_the_setting_that_differs_is_named(setting):
    ((name, value),) = setting.items()
    report = pt.audit(partial(PlainSampler, pt.Proportional(**setting)), CLAIM, effort=0.1)
    assert f"{name}={value!r} in place of" in report.diagnosis


def test_an_unreachable_item_is_named():
    make, expect, _ = SPECIMENS["newest_is_never_drawn"]
    assert detail(quick(make, expect), "reachable").startswith("the newest item is never drawn")


def test_the_assertion_carries_the_report():
    with pytest.raises(AssertionError, match="FAIL  weights"):
        pt.assert_sampler(partial(PlainSampler, pt.Proportional(beta=1)), CLAIM, effort=0.05)


def test_the_seed_decides_the_report():
    make = partial(PlainSampler, CLAIM)
    first, again, other = (quick(make, seed=seed) for seed in (1, 1, 2))
    assert first.table.equals(again.table)
    assert not np.array_equal(first.counts.observed, other.counts.observed)


def returning(change):
    class Subject(PlainSampler):
        def sample(self, n):
            return change(*super().sample(n))

    return partial(Subject, CLAIM)


@pytest.mark.parametrize(
    ("make", "check", "reason"),
    [
        (lambda capacity, seed: 1 / 0, "calls", "ZeroDivisionError"),
        (lambda capacity: None, "calls", "TypeError"),
        (lambda capacity, seed: None, "calls", "has no add()"),
        (returning(lambda *_: sys.exit(3)), "calls", "SystemExit"),
        (returning(lambda *_: None), "calls", "must return (tags, handles, weights)"),
        (returning(lambda t, h, w: (t[1:], h, w)), "calls", "tags of shape"),
        (returning(lambda t, h, w: (t.astype(str), h, w)), "calls", "no numbers"),
        (returning(lambda t, h, w: ([[1], [2, 3]], h, w)), "calls", "no numbers"),
        (returning(lambda t, h, w: (t * np.nan, h, w)), "calls", "the tag nan"),
        (returning(lambda t, h, w: (t + 0.5, h, w)), "calls", "returned the tag"),
        (returning(lambda t, h, w: (t, None, w)), "calls", "update raised"),
        (returning(lambda t, h, w: (t, h, w[:1])), "calls", "weights of shape"),
        (returning(lambda t, h, w: (-t, h, w)), "contents", "never added"),
        (returning(lambda t, h, w: (t, h, w * np.nan)), "weights", "a weight is nan"),
        (returning(lambda t, h, w: (t, h, w * np.inf)), "weights", "a weight is inf"),
        (returning(lambda t, h, w: (t, h, -w)), "weights", "a weight is -"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_nonsense_is_a_failed_check(make, check, reason):
    report = quick(make)
    assert not report.passed
    assert reason in detail(report, check)


def test_a_subjects_words_stay_text():
    def make(capacity, seed):
        raise ValueError("<script>")

    report = quick(make)
    assert "&lt;script&gt;" in report._repr_html_()
    assert "<script>" not in report._repr_html_()
    assert report.figure().axes[0].texts


def test_a_call_that_never_returns_ends_the_audit():
    def retry_forever(*_):
        while True:
            pass

    assert "did not return in 0.2 s" in detail(
        quick(returning(retry_forever), timeout=0.02), "calls"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make": 3}, "make must be"),
        ({"expect": pt.Proportional}, "expect must be a scheme"),
        ({"seed": -1}, "seed"),
        ({"false_alarm": 0}, "false_alarm"),
        ({"capacity": 2**40}, "capacity must be at most"),
        ({"effort": 0}, "effort"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pt.audit(**{"make": partial(PlainSampler, CLAIM), "expect": CLAIM} | options)


def test_a_broken_claim_is_the_callers_error():
    @dataclass(frozen=True)
    class Negative(pt.Scheme):
        def mass(self, items):
            return -items.priority

    with pytest.raises(ValueError, match=r"Negative\.mass"):
        quick(partial(PlainSampler, CLAIM), Negative())
