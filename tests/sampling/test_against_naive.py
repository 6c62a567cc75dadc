"""Every scheme and choice against the naive buffer, through random sequences of operations."""

import copy
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import pertools as pt
from tests.sampling.naive import NaiveBuffer, inclusion, weights


@dataclass(frozen=True)
class Tiring(pt.Scheme):
    depends_on = ("priority", "replays")

    def mass(self, items):
        return items.priority / (1 + items.replays)

    def naive_mass(self, item, added):
        return item.priority / (1 + item.replays)


@dataclass(frozen=True)
class Fading(pt.Scheme):
    def mass(self, items):
        return items.priority * 0.5 ** (items.age / 8)

    def naive_mass(self, item, added):
        return item.priority * 0.5 ** ((added - 1 - item.tag) / 8)


@dataclass(frozen=True)
class Doubt(pt.Scheme):
    signals: ClassVar = {"std": 2.0}
    depends_on = ("priority", "std")

    def mass(self, items):
        return items.priority / (1 + items.std)

    def naive_mass(self, item, added):
        return item.priority / (1 + item.signals.get("std", 2.0))


pytestmark = pytest.mark.filterwarnings("ignore:Doubt declares the signals")
CHOICES = {
    "eps": st.sampled_from([0.0, 1e-6, 0.5]),
    "clip": st.sampled_from([None, None, 0.25, 3.0]),
    "draw": st.sampled_from(["stratified", "iid", "without_replacement"]),
    "initial": st.sampled_from(["max_seen", "max_stored", "mean", 0.0, 2.0, pt.UntilFull(100.0)]),
    "normalize": st.sampled_from(["batch", "buffer", "none"]),
    "evict": st.sampled_from(["oldest", "lowest"]),
}
EXPONENTS = {"alpha": st.sampled_from([0, 0.3, 0.5, 1, 1.7]), "beta": st.sampled_from([0, 0.4, 1])}
KINDS = [pt.Proportional, pt.DequePriority, pt.DictPriority, Tiring, Fading, Doubt]
FADES = st.sampled_from([None, None, pt.Fade(9.5), pt.Fade(0.7, "sample")])
RARELY = st.sampled_from([False, False, False, True])
SCHEMES = st.one_of(
    st.builds(pt.Uniform, **CHOICES, fade=FADES),
    st.builds(pt.RankBased, **CHOICES, **EXPONENTS),
    *(st.builds(k, **CHOICES, **EXPONENTS, fade=FADES) for k in KINDS),
)
ERRORS = st.one_of(
    st.sampled_from([0.0, 1.0, -1.0, 1e-12, 1e12]),
    st.floats(-10, 10).map(lambda error: round(error, 3)),
)


class Twins(RuleBasedStateMachine):
    @initialize(capacity=st.sampled_from([1, 2, 3, 7, 8, 9, 20, 65, 70]), scheme=SCHEMES)
    def start(self, capacity, scheme):
        self.buffer = pt.ReplayBuffer(capacity, scheme, seed=0)
        self.naive, self.ids = NaiveBuffer(capacity, scheme), []

    def some_tags(self, data):
        return data.draw(st.lists(st.integers(0, len(self.ids) - 1), max_size=12))

    @rule(error=st.none() | ERRORS, drawable=st.sampled_from([True, True, False]), pinned=RARELY)
    def add(self, error, drawable, pinned):
        item, options = {"tag": len(self.ids)}, {"drawable": drawable, "pinned": pinned}
        if self.naive.room:
            self.ids.append(self.buffer.add(item, error, **options))
            self.naive.extend([error], **options)
        else:
            with pytest.raises(ValueError, match="pinned"):
                self.buffer.add(item, error, **options)

    @precondition(lambda self: self.naive.room)
    @rule(
        errors=st.lists(ERRORS, max_size=30),
        repeats=st.integers(1, 4),
        given=st.booleans(),
        pinned=RARELY,
        with_signals=st.booleans(),
    )
    def extend(self, errors, repeats, given, pinned, with_signals):
        errors = errors * repeats
        tags = len(self.ids) + np.arange(len(errors))
        options = {"pinned": pinned, "signals": {"std": tags % 5} if with_signals else None}
        if pinned and len(errors) > self.naive.room:
            with pytest.raises(ValueError, match="do not fit"):
                self.buffer.extend({"tag": tags}, **options)
            return
        self.ids += self.buffer.extend({"tag": tags}, errors if given else None, **options).tolist()
        self.naive.extend(errors if given else [None] * len(errors), pinned=pinned)
        if with_signals:
            self.naive.give(tags, "std", tags % 5)

    @precondition(lambda self: self.ids and isinstance(self.naive.scheme, Doubt))
    @rule(data=st.data(), with_errors=st.booleans())
    def give_signals(self, data, with_errors):
        tags = self.some_tags(data)
        values = [abs(data.draw(ERRORS)) for _ in tags]
        ids, signals = [self.ids[tag] for tag in tags], {"std": values, "undeclared": values}
        self.buffer.update(ids, values if with_errors else None, signals=signals)
        self.naive.give(tags, "std", values)
        if with_errors:
            self.naive.update(tags, values)
        else:
            self.naive.stale += sum(tag not in self.naive.items for tag in tags)

    @precondition(lambda self: self.ids)
    @rule(data=st.data(), pinned=st.booleans())
    def pin(self, data, pinned):
        tags = self.some_tags(data)
        self.buffer.pin([self.ids[tag] for tag in tags], pinned)
        for tag in self.naive.items.keys() & tags:
            self.naive.items[tag].pinned = pinned

    @rule()
    def go_on_from_a_copy(self):
        self.buffer = copy.deepcopy(self.buffer)

    @precondition(lambda self: self.ids)
    @rule(data=st.data())
    def update(self, data):
        tags = self.some_tags(data)
        errors = [data.draw(ERRORS) for _ in tags]
        self.buffer.update([self.ids[tag] for tag in tags], errors)
        self.naive.update(tags, errors)

    @precondition(lambda self: self.ids)
    @rule(data=st.data())
    def remove(self, data):
        tags = self.some_tags(data)
        self.buffer.remove([self.ids[tag] for tag in tags])
        self.naive.remove(tags)

    @precondition(lambda self: self.ids)
    @rule(data=st.data(), drawable=st.booleans())
    def hold_or_release(self, data, drawable):
        tags = self.some_tags(data)
        self.buffer.sampler.set_drawable([self.ids[tag] for tag in tags], drawable)
        for tag in self.naive.items.keys() & tags:
            self.naive.items[tag].drawable = drawable

    @precondition(lambda self: len(self.ids) > 60)
    @rule()
    def clear(self):
        self.buffer.clear()
        self.naive.remove(list(self.naive.items))

    @rule(scheme=SCHEMES)
    def set_scheme(self, scheme):
        self.buffer.set_scheme(scheme)
        self.naive.set_scheme(scheme)

    @rule(n=st.sampled_from([1, 2, 5, 300]))
    def sample(self, n):
        scheme, chance = self.naive.scheme, self.naive.probabilities()
        law, distinct = np.array([*chance.values()]), scheme.draw == "without_replacement"
        if not chance or (distinct and n > np.count_nonzero(law)):
            with pytest.raises(ValueError, match=r"cannot (sample|draw)"):
                self.buffer.sample(n)
            return
        try:
            batch = self.buffer.sample(n)
        except ValueError as error:
            assert "underflow" in str(error) and scheme.normalize == "buffer"
            assert (law[law > 0].min() / law.max()) ** scheme.beta < 1e-37
            return
        tags = batch.data["tag"].tolist()
        drawn = np.array([chance[tag] for tag in tags])
        assert (drawn > 0).all()
        assert not distinct or len(set(tags)) == n
        assert batch.ids.tolist() == [self.ids[tag] for tag in tags]
        if distinct:
            drawn, law = inclusion(batch.probabilities, drawn, law)
        np.testing.assert_allclose(batch.probabilities, drawn, rtol=1e-6 if distinct else 1e-12)
        expected = weights(drawn, law, scheme.beta, scheme.normalize)
        if distinct and scheme.normalize == "buffer" and drawn.min() * n > 1 - 1e-6:
            # Where every drawn item was certain, the batch does not show the others' chances.
            assert batch.weights[0] <= 1 + 1e-6
            expected = np.full(n, batch.weights[0])
        np.testing.assert_allclose(batch.weights, expected, rtol=2e-6, atol=1e-37)
        self.naive.batches += 1
        for tag in tags:
            self.naive.items[tag].replays += 1

    @invariant()
    def agree(self):
        seen, items = self.buffer.sampler.columns(), self.naive.items.values()
        assert len(set(self.ids)) == len(self.ids)
        assert (len(self.buffer), self.buffer.stale_updates) == (len(items), self.naive.stale)
        assert seen["id"].tolist() == [self.ids[item.tag] for item in items]
        assert seen["age"].tolist() == [len(self.ids) - 1 - item.tag for item in items]
        assert seen["replays"].tolist() == [item.replays for item in items]
        np.testing.assert_allclose(seen["priority"], [item.priority for item in items], rtol=1e-12)
        # A mean differs in its last bit with the order of the sum, and that could break a tie.
        for item, priority, slot in zip(items, seen["priority"], seen["slot"], strict=True):
            item.priority, item.slot = priority, slot
        chance = self.naive.probabilities()
        expected = [chance.get(item.tag, 0) for item in items]
        np.testing.assert_allclose(seen["probability"], expected, rtol=1e-12)
        assert list(seen.get("pinned", [False] * len(items))) == [item.pinned for item in items]
        if items:
            assert self.buffer.get(seen["id"])["tag"].tolist() == [item.tag for item in items]


TestTwins = Twins.TestCase
TestTwins.settings = settings(max_examples=150, stateful_step_count=40)


@pytest.mark.parametrize("pattern", ["random", "equal", "rising", "falling", "few_values"])
def test_ranks_stay_exact_through_deep_splits_and_merges(pattern):
    rng, size, clock = np.random.default_rng(0), 9000, 0
    sampler = pt.Sampler(size, pt.RankBased(eps=0, alpha=0.5), seed=0)

    def errors(n):
        nonlocal clock
        clock += n
        ramp = clock + np.arange(n, dtype=float)
        choices = {"equal": np.ones(n), "rising": ramp, "falling": 1 / ramp}
        return (choices | {"few_values": rng.integers(3, size=n)}).get(pattern, rng.random(n))

    for turn in range(60):
        n = int(rng.integers(1, 3000))
        if turn % 20 == 19:
            sampler.remove(rng.permutation(sampler.ids())[3:])
        else:
            sampler.extend(n, errors(n))
        sampler.update(sampler.sample(n).ids, errors(n))
        seen = sampler.columns()
        rank = np.argsort(np.lexsort((seen["age"], -seen["priority"]))) + 1.0
        law = rank**-0.5 / (rank**-0.5).sum()
        np.testing.assert_allclose(seen["probability"], law, rtol=1e-12)
        draw, by_slot = sampler.sample(500), np.zeros(size)
        by_slot[seen["slot"]] = law
        np.testing.assert_allclose(draw.probabilities, by_slot[draw.slots], rtol=1e-12)
