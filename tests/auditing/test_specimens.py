from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import pertools as pt
from experiments.audits.plain_sampler import PlainSampler
from pertools.auditing import runner
from pertools.auditing.scenarios import scenarios
from tests.auditing.specimens import (
    BY_ADDS,
    BY_SAMPLES,
    DISTINCT_UNSCALED,
    SPECIMENS,
    Doubt,
    Doubting,
    Fading,
    Pinning,
)

# A quarter of the default draws catches all the others.
SUBTLE = (
    "alpha_off_by_0.03",
    "small_constant_added",
    "skewed_within",
    "eps_is_a_floor",
    "new_item_inherits",
    "one_draw_in_a_thousand",
    "every_500th",
    "priorities_fade",
)


@pytest.fixture
def only(monkeypatch):
    """Empties the trials that cannot speak for a check. The others keep their seeds."""

    def restrict(check):
        def chosen(scheme, capacity):
            planned = list(scenarios(scheme, capacity))
            has_own = any(scenario.check == check for scenario in planned)
            kept = {check} if has_own else {"draws", "arrays"}
            return [s if s.check in kept else s._replace(script=lambda _: None) for s in planned]

        monkeypatch.setattr(runner, "scenarios", chosen)

    return restrict


@pytest.mark.parametrize("name", SPECIMENS)
def test_each_fault_fails_its_check(name, only, monkeypatch):
    make, expect, check = SPECIMENS[name]
    only(check)
    monkeypatch.setattr(runner, "diagnose", lambda *_: None)
    report = pt.audit(
        make,
        expect,
        false_alarm=1e-5,  # Fewer tests share it than in a whole audit.
        effort=1 if any(part in name for part in SUBTLE) else 0.25,
        late_updates=check == "late updates",
        seeded=check == "seed",
        bad_input=check == "bad input",
        pins=check == "pins",
    )
    assert check in [v.check for v in report.verdicts if v.status == "failed"], report


class Float32(PlainSampler):
    dtype = np.float32

    def priority(self, errors):
        return super().priority(errors.astype(np.float32))

    def uniforms(self, n):
        return super().uniforms(n).astype(np.float32)


class OtherOrders(PlainSampler):
    """Lays out the mass backwards, shuffles its batches, and evicts any of the lowest."""

    def choose(self, chances, n):
        return self.rng.permutation(self.size - 1 - super().choose(chances[::-1], n))

    def victim(self):
        if self.scheme.evict == "oldest":
            return super().victim()
        return self.rng.choice(np.flatnonzero(self.priorities == self.priorities.min()))


class SortedGumbel(PlainSampler):
    def choose(self, chances, n):
        with np.errstate(divide="ignore"):
            keys = -np.log(chances) - self.rng.gumbel(size=self.size)
        self.next_ring = np.exp(np.sort(np.append(keys, np.inf))[n])
        return np.sort(keys.argsort()[:n])


class ExactWhereItCan(PlainSampler):
    """Other unbiased weights: single draws and pairs have their true inclusion probabilities."""

    def inclusion(self, chances, n):
        if n > 2 or chances.max() > 0.99:
            return super().inclusion(chances, n)
        odds = chances / (1 - chances)
        return chances * (1 + (n - 1) * (odds.sum() - odds))


class Lists(PlainSampler):
    def sample(self, n):
        tags, handles, _ = super().sample(n)
        return [float(tag) for tag in tags], [{"at": row} for row in handles], None

    def update(self, handles, errors):
        super().update(np.array([handle["at"] for handle in handles]), errors)


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        (Float32, pt.Proportional(alpha=1, beta=1, normalize="buffer")),
        (Float32, pt.RankBased(initial="mean", evict="lowest")),
        (OtherOrders, pt.Proportional(clip=1, eps=0.01, evict="lowest")),
        (OtherOrders, pt.DictPriority()),
        (SortedGumbel, pt.Proportional(draw="without_replacement")),
        (ExactWhereItCan, DISTINCT_UNSCALED),
        (Lists, pt.Uniform()),
        (Float32, pt.Proportional(normalize="mean")),
        (Float32, pt.Proportional(draw="reweighted", eps=0)),
    ],
)
def test_harmless_differences_pass(kind, scheme):
    pt.assert_sampler(partial(kind, scheme), scheme, late_updates=True, effort=0.25)


@pytest.mark.parametrize(
    ("kind", "scheme", "check"),
    [
        (Doubting, Doubt(), "signals"),
        (Fading, BY_ADDS, "fading"),
        (Fading, replace(BY_SAMPLES, beta=0.5), "fading"),
        (Pinning, pt.Proportional(), "pins"),
        (Pinning, pt.Proportional(evict="lowest"), "pins"),
    ],
)
def test_right_signals_fading_and_pins_pass(kind, scheme, check):
    report = pt.assert_sampler(partial(kind, scheme), scheme, pins=check == "pins", effort=0.1)
    assert report.table.set_index("check").draws[check] > 0


def test_a_wrong_fade_is_named():
    make, expect, _ = SPECIMENS["FadesByTheOtherClock"]
    assert (
        "fade=Fade(half_life=30.0, clock='add') in" in pt.audit(make, expect, effort=0.1).diagnosis
    )


@pytest.mark.parametrize("method", ["add", "update"])
def test_a_subject_that_takes_no_signals_fails(method, only):
    only("signals")
    without = {
        "add": lambda self, tag: Doubting.add(self, tag),
        "update": lambda self, handles, errors: Doubting.update(self, handles, errors),
    }
    kind = type("Deaf", (Doubting,), {method: without[method]})
    verdict = pt.audit(partial(kind, Doubt()), Doubt()).table.set_index("check").loc["signals"]
    assert not verdict.passed
    assert verdict.detail.startswith(f"{method} raised TypeError")
    assert "unexpected keyword argument 'signals'" in verdict.detail


def test_a_sample_may_be_refused_only_where_weights_underflow():
    class Refusing(Fading):
        limit = 0.0

        def weights(self, chances, slots):
            weights = super().weights(chances, slots)
            if weights.min() < self.limit:
                raise ValueError("the weights underflow")
            return weights

    scheme = pt.Proportional(fade=pt.Fade(5), normalize="buffer")
    for limit, is_right in ((2.0**-126, True), (1e-20, False)):
        Refusing.limit = limit
        assert pt.audit(partial(Refusing, scheme), scheme, effort=0.05).passed == is_right


def test_tensors_pass():
    torch = pytest.importorskip("torch", reason="needs the torch extra")

    class Tensors(PlainSampler):
        def sample(self, n):
            tags, handles, weights = map(torch.as_tensor, super().sample(n))
            return tags[:, None], handles, weights[:, None].requires_grad_()

        def update(self, handles, errors):
            super().update(handles.numpy(), errors)

    pt.assert_sampler(partial(Tensors, pt.Proportional()), pt.Proportional(), effort=0.1)


def test_the_thorough_mode_sees_rounding_that_grows_with_the_capacity(only):
    class Coarse(PlainSampler):
        """Uniforms of 16 bits do to 2^14 items what those of float32 do to 2^22."""

        def uniforms(self, n):
            values = super().uniforms(n)
            return np.floor(values * 2**16) / 2**16 if self.capacity > 10_000 else values

    scheme = pt.Proportional(draw="iid")
    assert pt.audit(partial(Coarse, scheme), scheme, capacity=100, effort=0.02).passed
    only("real capacity")
    report = pt.audit(partial(Coarse, scheme), scheme, capacity=2**14, effort=0.3)
    assert "are never drawn" in report.table.set_index("check").detail["real capacity"]
