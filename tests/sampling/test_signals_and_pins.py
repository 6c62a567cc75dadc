"""The edges of signals and pins. `test_against_naive` has their usual course."""

import copy
import warnings
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pytest

import pertools as pt
from pertools.sampling.evaluator import SLOW_SCAN
from pertools.schemes.spec import from_spec, to_spec


@dataclass(frozen=True)
class Bonus(pt.Scheme):
    signals: ClassVar = {"bonus": 1.0, "scale": 2.0}
    depends_on = ("priority", "scale")

    def priority(self, items):
        return np.abs(items.error) + items.bonus

    def mass(self, items):
        return items.priority * items.scale


def filled():
    sampler = pt.Sampler(4, Bonus(initial=5), seed=0)
    return sampler, sampler.extend(2, signals={"bonus": [10, 20], "scale": [1, 3]}).id


def test_mass_sees_a_signal_at_once_and_priority_with_the_next_error():
    sampler, ids = filled()
    assert sampler.priorities(ids).tolist() == [5, 5]
    assert sampler.columns()["probability"].tolist() == [0.25, 0.75]
    sampler.update(ids, None, signals={"bonus": [1, 2], "scale": [3, 1], "other": "ignored"})
    assert sampler.priorities(ids).tolist() == [5, 5]
    assert sampler.columns()["probability"].tolist() == [0.75, 0.25]
    sampler.update(ids, [[-1, 0.5], [2, 3]], reduce="max")
    assert sampler.priorities(ids).tolist() == [2, 5]
    assert sampler.priorities(sampler.add(1.0, signals={"bonus": 7}).id) == 8
    assert sampler.snapshot().scale.tolist() == [3, 1, 2]


@pytest.mark.parametrize(
    ("signals", "message"),
    [
        ({"bonus": [1, np.nan]}, "signal 'bonus' must be finite, but position 1"),
        ({"scale": np.float32([np.inf, 1])}, "signal 'scale' must be finite"),
        ({"scale": [1, -1]}, "mass from Bonus"),
        ({"bonus": [1, 2, 3]}, "signal 'bonus' must hold one number for each item"),
        ({"bonus": 1.0}, "one scalar"),
        ({"bonus": ["a", "b"]}, "real numbers"),
        ([1, 2], "must be a dict"),
    ],
)
@pytest.mark.parametrize("errors", [None, [1.0, 2.0]])
def test_a_bad_signal_is_named_and_changes_nothing(signals, message, errors):
    (sampler, ids), (untouched, _) = filled(), filled()
    for call, target in ((sampler.update, ids), (sampler.extend, 2)):
        with pytest.raises((ValueError, TypeError), match=message):
            call(target, errors, signals=signals)
    np.testing.assert_equal(sampler.state(), untouched.state())


def test_a_signal_that_is_never_given_brings_one_warning():
    sampler = pt.Sampler(4, Bonus())
    ids = sampler.extend(2, signals={"scale": [1, 1]}).id
    sampler = copy.deepcopy(sampler)
    with pytest.warns(UserWarning, match=r"signals \['bonus'\]") as caught:
        sampler.update(ids, [1, 2]), sampler.update(ids, [1, 2])
    assert len(caught) == 1


@dataclass(frozen=True)
class Declaring(pt.Scheme):
    signals: dict = field(default_factory=dict)


@pytest.mark.parametrize("name", ["priority", "probability", "rank", "id", "two words", "_known"])
def test_a_signal_needs_a_name_of_its_own(name):
    with pytest.raises(ValueError, match=repr(name)):
        pt.Sampler(4, Declaring({name: 0.0}))


def test_signals_in_a_field_are_saved_with_the_scheme():
    scheme = Declaring({"std": 0.5}, fade=pt.Fade(9, "sample"))
    assert from_spec(to_spec(scheme)) == scheme


@pytest.mark.parametrize("evict", ["oldest", "lowest"])
def test_an_add_that_finds_every_slot_pinned_is_refused(evict):
    sampler = pt.Sampler(3, pt.Proportional(evict=evict))
    first = sampler.add(pinned=True).id
    with pytest.raises(ValueError, match="3 items with pinned=True do not fit in the 2 slots"):
        sampler.extend(3, pinned=True)
    last = sampler.extend(2, pinned=True).id
    assert sampler.ids().tolist() == [first, *last]
    before = sampler.state()
    for call in (sampler.add, lambda: sampler.extend(2), lambda: sampler.add(1.0, pinned=True)):
        with pytest.raises(ValueError, match="all 3 slots are pinned"):
            call()
    with pytest.raises(TypeError, match="pinned must be True or False"):
        sampler.pin([first], [True])
    np.testing.assert_equal(sampler.state(), before)
    sampler.pin(last[0], False)
    assert sampler.add().slot == last[0] & sampler.slot_mask


def test_a_mass_over_all_items_says_so_once_it_is_slow():
    class Reranked(pt.RankBased):
        def mass(self, items):
            return super().mass(items)

    sampler = pt.Sampler(SLOW_SCAN, Reranked())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for count, expected in ((1000, 0), (SLOW_SCAN, 1), (1, 1)):
            sampler.extend(count), sampler.sample(1)
            assert len(caught) == expected
    assert all(
        word in str(caught[0].message) for word in ("Reranked", "O(N)", "depends_on", "Fade")
    )
