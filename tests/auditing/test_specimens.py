from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import pertools as pt
from experiments.audits.plain_sampler import PlainSampler
from tests.auditing.specimens import (
    BY_ADDS,
    BY_SAMPLES,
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


@pytest.mark.parametrize("name", SPECIMENS)
def test_each_fault_fails_its_check(name):
    make, expect, check = SPECIMENS[name]
    report = pt.audit(
        make,
        expect,
        effort=1 if any(part in name for part in SUBTLE) else 0.25,
        late_updates=check == "late updates",
        seeded=check == "seed",
        bad_input=check == "bad input",
        pins=check == "pins",
    )
    assert not report.passed
    failed = [verdict for verdict in report.verdicts if not verdict.passed]
    assert check in [v.check for v in failed if not v.detail.startswith("not reached")], report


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
            return np.sort(np.argsort(-np.log(chances) - self.rng.gumbel(size=self.size))[:n])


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
        (Lists, pt.Uniform()),
    ],
)
def test_harmless_differences_pass(kind, scheme):
    pt.assert_sampler(partial(kind, scheme), scheme, late_updates=True, effort=0.5)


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


def test_signals_that_cannot_be_given_are_not_reported_as_tested():
    with pytest.warns(UserWarning, match="takes no `signals`"):
        report = pt.assert_sampler(partial(PlainSampler, Doubt()), Doubt(), effort=0.05)
    assert "signals" not in report.table.check.tolist()


def test_tensors_pass():
    torch = pytest.importorskip("torch", reason="needs the torch extra")

    class Tensors(PlainSampler):
        def sample(self, n):
            tags, handles, weights = map(torch.as_tensor, super().sample(n))
            return tags[:, None], handles, weights[:, None].requires_grad_()

        def update(self, handles, errors):
            super().update(handles.numpy(), errors)

    pt.assert_sampler(partial(Tensors, pt.Proportional()), pt.Proportional(), effort=0.1)


def test_only_the_thorough_mode_sees_rounding_that_grows_with_the_capacity():
    class Coarse(PlainSampler):
        """Uniforms of 16 bits do to 2^14 items what those of float32 do to 2^22."""

        def uniforms(self, n):
            values = super().uniforms(n)
            return np.floor(values * 2**16) / 2**16 if self.capacity > 10_000 else values

    scheme = pt.Proportional(draw="iid")
    assert pt.audit(partial(Coarse, scheme), scheme, effort=0.1).passed
    report = pt.audit(partial(Coarse, scheme), scheme, capacity=2**14, effort=0.3)
    (failed,) = [verdict for verdict in report.verdicts if not verdict.passed]
    assert failed.check == "real capacity"
    assert "never drawn" in failed.detail
