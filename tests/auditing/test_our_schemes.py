from dataclasses import dataclass

import numpy as np
import pytest

import pertools as pt
from pertools.auditing import runner
from pertools.auditing.scenarios import scenarios
from pertools.auditing.subjects import pertools_subject
from pertools.schemes.spec import BUILT_IN
from tests.auditing.specimens import AboveAThreshold, Doubt

DISTINCT = "without_replacement"


@dataclass(frozen=True)
class Fading(pt.Scheme):
    half_life: float = 100.0

    def mass(self, items):
        return items.priority**self.alpha * 0.5 ** (items.age / self.half_life)


@dataclass(frozen=True)
class EveryColumn(pt.Scheme):
    def mass(self, items):
        return items.rank**-self.alpha / (1 + items.replays) * np.where(items.error < 0, 2, 1)


@dataclass(frozen=True)
class Softmax(pt.Scheme):
    depends_on = ("priority",)

    def mass(self, items):
        with np.errstate(over="ignore"):
            return np.exp(items.priority)


# test_command.py runs every built-in scheme at its defaults.
@pytest.mark.parametrize(
    "scheme",
    [
        pt.Proportional(draw="iid", beta=1, normalize="none", initial=pt.ShareOfTotal(8, 50)),
        pt.Proportional(draw=DISTINCT, eps=0, normalize="buffer", evict="lowest", initial=2.0),
        pt.Proportional(alpha=pt.Linear(0, 1, 300), beta=pt.Linear(0.4, 1, 500), clip=0.5),
        pt.RankBased(draw=DISTINCT, initial="mean", evict="lowest", normalize="buffer"),
        pt.PSER(evict="lowest", initial="max_stored", clip=1),
        pt.ERE(min_window=5, updates=7, draw="stratified"),
        pt.CER(alpha=0.6, beta=0.5, draw=DISTINCT, normalize="buffer"),
        pt.UniformMixing(share=0.3, beta=1, normalize="none"),
        Fading(),
        EveryColumn(),
        Softmax(),
        AboveAThreshold(),
        pt.Proportional(draw=DISTINCT, alpha=1, beta=1, normalize="none"),
        pt.UniformMixing(share=0.3, draw=DISTINCT, beta=pt.Linear(0, 1, 200)),
        Doubt(evict="lowest", fade=pt.Fade(40, clock="sample")),
        pt.Proportional(fade=pt.Fade(2.5), normalize="buffer", initial=pt.ShareOfTotal(8, 50)),
        pt.Uniform(fade=pt.Fade(3), draw=DISTINCT),
        pt.Proportional(normalize="mean", draw=DISTINCT, beta=1),
        pt.Proportional(draw="reweighted", eps=0, beta=pt.Linear(0, 1, 200)),
    ],
    ids=lambda scheme: type(scheme).__name__,
)
def test_our_buffer_passes(scheme):
    options = {"late_updates": True, "seeded": True, "bad_input": True, "pins": True}
    pt.assert_sampler(pertools_subject(scheme), scheme, effort=0.1, **options)


@pytest.mark.parametrize(
    ("really", "claim"),
    [
        (Fading(half_life=150, beta=0), Fading(beta=0)),
        (pt.CuriousReplay(decay=0.8), pt.CuriousReplay()),
        (pt.PSER(rho=0.6, beta=0), pt.PSER(beta=0)),
        (pt.ERE(eta=0.998), pt.ERE()),
        (pt.Uniform(), pt.CER()),
        (pt.Uniform(fade=pt.Fade(1100)), pt.Uniform(fade=pt.Fade(1000))),
    ],
    ids=lambda scheme: type(scheme).__name__,
)
def test_a_distribution_that_is_more_than_a_power_is_told_from_its_neighbour(really, claim):
    assert not pt.audit(pertools_subject(really), claim, effort=0.5).passed


@pytest.mark.parametrize("setting", [{"normalize": "mean"}, {"draw": "reweighted"}], ids=str)
@pytest.mark.parametrize(
    "kind", [kind for kind in BUILT_IN.values() if issubclass(kind, pt.Scheme)]
)
def test_mean_and_reweighted_pass_under_every_scheme(kind, setting, monkeypatch):
    # The other trials differ in what they store, and not in how they weigh it.
    scheme = kind(**setting)
    planned = [
        s for s in scenarios(scheme, None) if s.check == "draws" and s.capacity in (13, 16, 100)
    ]
    monkeypatch.setattr(runner, "scenarios", lambda *_: planned)
    pt.assert_sampler(pertools_subject(scheme), scheme, effort=0.02)
