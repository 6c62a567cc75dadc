import random
from collections import deque
from functools import partial

import pytest

import pertools as pt

N = 3
GAMMA = 0.9


class Ring:
    """Stores single steps, and sums them when they are drawn. `quirk` names one change."""

    def __init__(self, quirk, capacity, seed, n=N, gamma=GAMMA):
        self.quirk = quirk
        self.steps = deque(maxlen=capacity)
        self.random = random.Random(seed)
        self.n = n
        self.gamma = gamma

    def add(self, *step):
        self.steps.append(step)

    def item(self, start):
        quirk = self.quirk
        total = k = 0
        for i in range(start, start + self.n + (quirk == "one more") - (quirk == "one fewer")):
            if i == len(self.steps) and quirk != "over the seam":
                break
            tag, reward, terminated, truncated = self.steps[i % len(self.steps)]
            total += reward * self.gamma ** {"from γ": k + 1, "undiscounted": 0}.get(quirk, k)
            k += 1
            if terminated and quirk != "over a termination":
                break
            if truncated and quirk != "over a truncation":
                break
        first = self.steps[start][0]
        stops = {
            "truncation terminates": terminated or truncated,
            "never terminates": False,
            "truncation wins": terminated and not truncated,
        }.get(quirk, terminated)
        power = {"always γ^n": self.n, "γ once": 1}.get(quirk, k)
        following = {
            "first next": first + 1,
            "last state": tag,
            "next row": self.steps[i + 1][0] if i + 1 < len(self.steps) else tag + 1,
            "no terminal state": 0 if terminated else tag + 1,
        }.get(quirk, tag + 1)
        if quirk == "drops last steps" and k < self.n:
            return None
        if quirk == "holds back" and start + self.n >= len(self.steps):
            return None
        if quirk == "skips some" and first % 7 == 0:
            return None
        return first, total, following, 0.0 if stops else self.gamma**power

    def sample(self, k):
        rows = []
        while len(rows) < k:
            rows += filter(None, [self.item(self.random.randrange(len(self.steps)))])
        return tuple(zip(*rows, strict=True))


def failures(report):
    return {v.check: v.detail for v in report.verdicts if v.status == "failed"}


@pytest.mark.parametrize(
    ("quirk", "check", "cause"),
    [
        ("over a termination", "terminations", "runs over a termination"),
        ("over a truncation", "truncations", "runs over a truncation"),
        ("over the seam", "seam", "past the newest step"),
        ("truncation terminates", "truncations", "taken as a termination"),
        ("never terminates", "terminations", "is bootstrapped"),
        ("truncation wins", "terminations", "is bootstrapped"),
        ("always γ^n", "discounts", "γ^3, not γ^1"),
        ("γ once", "discounts", "γ^1, not γ^2"),
        ("from γ", "returns", "wrong powers of γ"),
        ("undiscounted", "returns", "wrong powers of γ"),
        ("one more", "returns", "sums 4 rewards"),
        ("one fewer", "returns", "sums 2 rewards"),
        ("first next", "next states", "1 ahead, not 2"),
        ("last state", "next states", "0 ahead, not 1"),
        ("next row", "next states", "next state is wrong"),
        ("drops last steps", "last steps", "by design"),
        ("skips some", "reachable", "never drawn"),
    ],
)
def test_a_fault_fails_its_check_with_its_cause(quirk, check, cause):
    report = pt.audit_returns(partial(Ring, quirk), N, GAMMA, capacities=24)
    assert cause in failures(report).get(check, ""), report
    assert len(failures(report)) == 1 or quirk == "skips some", report


@pytest.mark.parametrize("quirk", [None, "holds back", "no terminal state"])
@pytest.mark.parametrize(("n", "gamma"), [(1, 0.99), (3, 1.0), (7, 0.5)])
def test_a_right_buffer_passes(quirk, n, gamma):
    report = pt.audit_returns(partial(Ring, quirk, n=n, gamma=gamma), n, gamma, seed=n)
    assert report.table["passed"].all(), report


def test_dropping_last_steps_by_design_is_skipped():
    report = pt.audit_returns(partial(Ring, "drops last steps"), N, GAMMA, drops_last_steps=True)
    assert str(report).startswith("PASSED 8 of 9 checks; untested: last steps")


def test_fixed_sizes():
    class Fixed(Ring):
        def sample(self, k):
            assert (k, self.steps.maxlen) == (16, 100)
            return super().sample(k)

    fixed = {"capacities": [100], "batch_sizes": [16]}
    assert pt.audit_returns(partial(Fixed, None), N, GAMMA, **fixed).table["passed"].all()
    assert "seam" in failures(pt.audit_returns(partial(Fixed, "over the seam"), N, GAMMA, **fixed))
    assert "calls" in failures(pt.audit_returns(partial(Fixed, None), N, GAMMA))


@pytest.mark.parametrize("options", [{"make": 3}, {"n": 0}, {"gamma": 2}, {"capacities": [5]}])
def test_bad_arguments_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        pt.audit_returns(**{"make": partial(Ring, None), "n": N, "gamma": GAMMA} | options)
