"""Each published scheme against its formula, in a buffer that wraps, loses and holds items."""

import copy
import dataclasses
import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import pertools as pt
from tests.sampling.naive import NaiveBuffer, inclusion, weights

CAPACITY = 24
SCHEMES = {
    "lap": pt.LAP(kappa=0.5),
    "pser": pt.PSER(window=3),
    "relo": pt.ReLo(eps=0),
    "curious": pt.CuriousReplay(novelty=3.0, decay=0.9, initial=2.0),
    "mixing": pt.UniformMixing(share=0.3, eps=0),
    "cer": pt.CER(),
    "cer_prioritized": pt.CER(alpha=0.6, eps=0),
    "ere": pt.ERE(eta=0.998, updates=4, min_window=5),
}
every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
every_draw = pytest.mark.parametrize("draw", ["stratified", "iid", "without_replacement"])


class Formulas(NaiveBuffer):
    """The papers' rules. Every seventh tag ends an episode."""

    steps = 0

    def priority(self, error):
        if isinstance(self.scheme, pt.LAP):
            return max(abs(error), self.scheme.kappa)
        return (max(error, 0) if isinstance(self.scheme, pt.ReLo) else abs(error)) + self.scheme.eps

    def update(self, tags, errors):
        if not isinstance(self.scheme, pt.PSER):
            return super().update(tags, errors)
        scheme, items = self.scheme, self.items
        new = {
            tag: max(self.priority(error), scheme.eta * items[tag].priority)
            for tag, error in zip(tags, errors, strict=True)
        }
        super().update(tags, errors)
        for tag, priority in new.items():
            items[tag].priority = priority
        for tag, priority in new.items():
            for back in range(1, min(scheme.window, tag % 7) + 1):
                if tag - back not in items:
                    break
                lifted = max(items[tag - back].priority, scheme.rho**back * priority)
                items[tag - back].priority = lifted

    def law(self):
        """The drawable tags, oldest first, and the probability of each in a free draw."""
        scheme, items = self.scheme, [item for item in self.items.values() if item.drawable]
        priority, size = np.array([item.priority for item in items]), len(items)
        mass = np.where(priority > 0, priority**scheme.alpha, 0)
        if isinstance(scheme, pt.CuriousReplay):
            mass += scheme.novelty * scheme.decay ** np.array([item.replays for item in items])
        if isinstance(scheme, pt.ERE):
            k = self.steps % scheme.updates + 1
            window = max(int(size * scheme.eta ** (1000 * k / scheme.updates)), scheme.min_window)
            mass = np.arange(size) >= size - window
        share = getattr(scheme, "share", 0)
        return [item.tag for item in items], (1 - share) * mass / mass.sum() + share / size


class Twins:
    def __init__(self, scheme):
        self.buffer = pt.ReplayBuffer(CAPACITY, scheme, seed=0)
        self.naive, self.ids, self.rng = Formulas(CAPACITY, scheme), [], np.random.default_rng(1)
        for _ in range(6):
            self.churn()

    def errors(self, n):
        return self.rng.normal(0, 2, n) * (self.rng.random(n) > 0.15)

    def stored(self, n):
        tags = self.rng.choice(list(self.naive.items), n)
        return tags.tolist(), [self.ids[tag] for tag in tags]

    def churn(self):
        for error in [None, *self.errors(6), None]:
            tag = len(self.ids)
            self.ids.append(self.buffer.add({"tag": tag, "done": tag % 7 == 6}, error))
            self.naive.extend([error])
        (tags, ids), errors = self.stored(6), self.errors(6)
        self.buffer.update(ids, errors)
        self.naive.update(tags, errors)
        tags, ids = self.stored(2)
        self.buffer.remove(ids)
        self.naive.remove(tags)
        tags, ids = self.stored(1)
        self.buffer.sampler.set_drawable(ids, False)
        self.naive.items[tags[0]].drawable = False

    def sample(self, n):
        batch = self.buffer.sample(n)
        self.naive.steps += 1
        for tag in batch.data["tag"]:
            self.naive.items[tag].replays += 1
        return batch


@every_scheme
@every_draw
@pytest.mark.parametrize("normalize", ["batch", "buffer", "none"])
@pytest.mark.parametrize("evict", ["oldest", "lowest"])
def test_probabilities_and_weights_are_the_formula(scheme, draw, normalize, evict):
    beta = {} if isinstance(scheme, pt.ERE) else {"beta": 0.7}
    twins = Twins(replace(scheme, draw=draw, normalize=normalize, evict=evict, **beta))
    for n in (1, 4, 2, 5, 3, 3):
        twins.churn()
        tags, law = twins.naive.law()
        batch = twins.sample(n)
        rows = np.array([tags.index(tag) for tag in batch.data["tag"]])
        is_forced = (np.array(tags) == tags[-1]) & isinstance(scheme, pt.CER)
        if draw == "without_replacement":
            free = ~is_forced[rows]
            law = np.where(is_forced, 0, law)
            if free.any():
                _, law = inclusion(batch.probabilities[free], law[rows[free]], law, n)
            law = np.where(is_forced, 1 / n, law * free.any())
        elif is_forced.any():  # The chance that a random row of the batch holds it.
            law = ((n - 1) * law + is_forced) / n
        drawn = law[rows]
        assert (drawn > 0).all()
        np.testing.assert_allclose(batch.probabilities, drawn, rtol=1e-9)
        expected = weights(drawn, law, beta.get("beta", 0), normalize)
        np.testing.assert_allclose(batch.weights, expected, rtol=1e-6)
        assert draw != "without_replacement" or len(set(batch.ids)) == n
        priorities = [item.priority for item in twins.naive.items.values()]
        np.testing.assert_allclose(twins.buffer.sampler.columns()["priority"], priorities, 1e-12)


def pair_inclusion(law):
    """Each item's chance to be among two draws without replacement."""
    odds = law / (1 - law)
    return law + law * (odds.sum() - odds)


@every_scheme
@every_draw
def test_items_are_drawn_as_often_as_the_formula_says(scheme, draw):
    twins, forced = Twins(replace(scheme, draw=draw)), isinstance(scheme, pt.CER)
    free, rounds = (2, 2500) if draw == "without_replacement" else (25, 400)
    observed, expected = np.zeros((2, len(twins.ids)))
    for _ in range(rounds):
        tags, law = twins.naive.law()
        drawn = twins.sample(free + forced).data["tag"]
        np.add.at(observed, drawn, 1)
        if forced:
            assert tags[-1] in drawn
            observed[tags[-1]] -= 1
        if draw == "without_replacement" and forced:
            law[-1] = 0
        expected[tags] += pair_inclusion(law / law.sum()) if free == 2 else free * law
    assert not observed[expected == 0].any()
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-4


@every_scheme
@pytest.mark.parametrize("way", ["save", "pickle", "deepcopy"])
def test_a_checkpoint_continues_bit_for_bit(scheme, way, tmp_path):
    buffer = Twins(scheme).buffer
    buffer.sample(5)
    if way == "save":
        buffer.save(tmp_path / "buffer")
        restored = pt.ReplayBuffer.load(tmp_path / "buffer")
    else:
        restored = pickle.loads(pickle.dumps(buffer)) if way == "pickle" else copy.deepcopy(buffer)

    def go_on(buffer):
        for step in range(9):
            buffer.add({"tag": 100 + step, "done": False})
            batch = buffer.sample(6)
            buffer.update(batch.ids, np.sin(batch.data["tag"] + step) * 9)
            yield batch, buffer.sampler.columns()

    assert restored.scheme == scheme
    np.testing.assert_equal(list(go_on(restored)), list(go_on(buffer)))


def probabilities(scheme, errors):
    sampler = pt.Sampler(len(errors), scheme)
    sampler.extend(len(errors), errors)
    return sampler.columns()["probability"]


@pytest.mark.parametrize(
    ("scheme", "masses"),
    [
        (pt.LAP(), [3**0.4, 1, 1, 2**0.4]),
        (pt.ReLo(), np.power([1e-6, 1e-6, 0.5 + 1e-6, 2 + 1e-6], 0.6)),
        (pt.CuriousReplay(), 1e4 + np.power([3.01, 0.01, 0.51, 2.01], 0.7)),
        (pt.UniformMixing(alpha=1, eps=0), 0.999 * np.array([3, 0, 0.5, 2]) / 5.5 + 0.001 / 4),
        (pt.ERE(), [1, 1, 1, 1]),
    ],
    ids=["lap", "relo", "curious", "mixing", "ere"],
)
def test_defaults_are_the_published_ones(scheme, masses):
    law = probabilities(scheme, [-3, 0, 0.5, 2])
    np.testing.assert_allclose(law, np.divide(masses, sum(masses)), rtol=1e-12)


@pytest.mark.parametrize("scheme", [pt.LAP(), pt.CuriousReplay(), pt.CER(), pt.ERE()], ids=repr)
def test_schemes_published_without_weights_have_none(scheme):
    assert (Twins(scheme).sample(32).weights == 1).all()


def test_pser_decays_backward_within_an_episode_and_forgets_slowly():
    sampler = pt.Sampler(10, pt.PSER(eps=0))
    ids = sampler.extend(10, np.zeros(10), ends=np.arange(10) == 1).id
    sampler.update(ids[[3, 9]], [-10, 1000])
    lifted = [0, 0, 4, 10, 10.24, 25.6, 64, 160, 400, 1000]
    np.testing.assert_allclose(sampler.priorities(ids), lifted)
    sampler.update(ids[9:], [0])
    np.testing.assert_allclose(sampler.priorities(ids), [*lifted[:9], 700])


@pytest.mark.parametrize(
    "scheme",
    [
        *(pt.CuriousReplay(alpha=alpha) for alpha in (0.7, 1, 0.02, 100)),
        pt.CuriousReplay(novelty=0),
        dataclasses.replace(pt.CuriousReplay(), alpha=1, novelty=5),
    ],
)
def test_curious_replay_gives_a_new_item_a_mass_of_1e5(scheme):
    sampler = pt.Sampler(2, scheme)
    sampler.add(0.99)
    sampler.add()
    old, new = sampler.columns()["probability"]
    assert new / old == pytest.approx(1e5 / (scheme.novelty + 1))


@pytest.mark.parametrize("alpha", [0, 0.01, pt.Linear(0.7, 1, 10)])
def test_curious_replay_needs_initial_where_no_priority_gives_that_mass(alpha):
    with pytest.raises(ValueError, match="give initial"):
        pt.CuriousReplay(alpha=alpha)
    assert pt.CuriousReplay(alpha=alpha, initial=3).initial == 3


def test_curious_replay_keeps_an_initial_that_was_given_or_stored(tmp_path):
    scheme = pt.CuriousReplay(alpha=1, initial=9e4 ** (1 / 0.7))
    pt.ReplayBuffer(2, scheme).save(tmp_path / "saved")
    loaded = pt.ReplayBuffer.load(tmp_path / "saved").scheme
    assert dataclasses.replace(loaded, alpha=0.5).initial == 9e4 ** (1 / 0.7)


def test_a_grid_over_curious_replay_works_out_each_initial():
    study = pt.study.Study(pt.study.Cliffwalk(), [pt.CuriousReplay()], grid={"alpha": [0.5, 1]})
    assert [point.scheme.initial for point in study.points] == [9e4**2, 9e4]


def test_a_scheme_says_what_it_asks_of_the_loss():
    @dataclasses.dataclass(frozen=True)
    class Own(pt.Scheme):
        kappa: float = 5.0

    assert pt.LearnerLoss.of(pt.LAP(kappa=0.01)) == pt.LearnerLoss(kappa=0.01)
    assert pt.LearnerLoss.of(pt.ReLo()) == pt.LearnerLoss(reducible=True)
    for scheme in (pt.Proportional(), pt.LAP(kappa=0), Own()):
        assert pt.LearnerLoss.of(scheme) == pt.LearnerLoss(kappa=None, reducible=False)


def test_ere_narrows_through_each_round():
    sampler = pt.Sampler(400_000, pt.ERE(), seed=0)
    sampler.extend(400_000)
    windows = [round(1 / sampler.sample(1).probabilities[0]) for _ in range(1001)]
    assert [windows[k] for k in (0, 499, 999, 1000)] == [398_400, 53_917, 7_267, 398_400]


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        (pt.LAP, "kappa", -1),
        (pt.PSER, "rho", 1.5),
        (pt.PSER, "eta", np.nan),
        (pt.PSER, "window", 2.5),
        (pt.ERE, "eta", 0),
        (pt.ERE, "updates", 0),
        (pt.ERE, "min_window", 0),
        (pt.CuriousReplay, "decay", 2),
        (pt.CuriousReplay, "novelty", -1),
        (pt.UniformMixing, "share", 1.01),
    ],
)
def test_a_bad_setting_is_named(kind, setting, value):
    with pytest.raises(ValueError, match=setting):
        kind(**{setting: value})


@pytest.mark.parametrize(
    "scheme",
    [
        pt.PSER(window=np.int64(3), rho=np.float32(0.5)),
        pt.ERE(updates=1e3, min_window=1e1),
        pt.UniformMixing(share=1),
        pt.LAP(kappa=2),
    ],
    ids=repr,
)
def test_settings_of_any_number_type_work(scheme):
    twins = Twins(scheme)
    tags, law = twins.naive.law()
    batch = twins.sample(8)
    np.testing.assert_allclose(batch.probabilities, law[[tags.index(t) for t in batch.data["tag"]]])
