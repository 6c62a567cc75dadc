"""Ids, schedules, ordinary input that must work, and bad input that must change nothing."""

import copy
import dataclasses

import numpy as np
import pytest

import pertools as pt


def sampler_of(scheme=None, capacity=8, errors=(1, 2, 3, 4), **settings):
    sampler = pt.Sampler(capacity, scheme or pt.Proportional(eps=0), seed=0, **settings)
    return sampler, sampler.extend(len(errors), errors).id


BAD_CALLS = [
    (lambda s, ids: s.update(ids, np.array([1, 1, np.nan, 1])), "position 2 holds NaN"),
    (lambda s, ids: s.update(ids, np.float32([1, -np.inf, 1, 1])), "position 1 holds -inf"),
    (lambda s, ids: s.update(ids, [1, 1, 1, 1e300]), "position 3"),
    (lambda s, ids: s.update(np.array([ids[0], -1]), np.ones(2)), "id -1 .* never issued"),
    (lambda s, ids: s.update(np.array([ids[0], 10**9]), np.ones(2)), "never issued"),
    (lambda s, ids: s.update(np.array([ids.max() + 1]), np.ones(1)), "never issued"),
    (lambda s, ids: s.update([2**63 - 1, -(2**63)], [1, 1]), "never issued"),
    (lambda s, ids: s.update([2**70], [1]), "64-bit integers"),
    (lambda s, ids: s.update([2.7], [1]), "integers"),
    (lambda s, ids: s.update([True], [1]), "integers"),
    (lambda s, ids: s.update(ids, np.ones(2)), "expected length 4"),
    (lambda s, ids: s.update(ids[:2], np.ones(4)), "expected length 2"),
    (lambda s, ids: s.update(ids, 0.5), "one scalar"),
    (lambda s, ids: s.update(ids, np.ones((4, 2))), r"shape \(4, 2\)"),
    (lambda s, ids: s.update(ids, np.ones(4, complex)), "real numbers"),
    (lambda s, ids: s.update(ids, None), "real numbers"),
    (lambda s, ids: s.update(ids, np.ones(4), reduce="sum"), "reduce"),
    (lambda s, ids: s.add(np.nan), "NaN"),
    (lambda s, ids: s.add(np.inf), "finite"),
    (lambda s, ids: s.add([1, 2]), "one number"),
    (lambda s, ids: s.add("1"), "real numbers"),
    (lambda s, ids: s.extend(3, [1, 1, np.nan]), "position 2"),
    (lambda s, ids: s.extend(3, [1, 1]), "expected length 3"),
    (lambda s, ids: s.extend(10**12), "GB"),
    (lambda s, ids: s.remove([ids[0], 99]), "never issued"),
    (lambda s, ids: s.set_priorities(ids, [1, 1, -1, 1]), "position 2"),
    (lambda s, ids: s.sample(0), "at least 1"),
    (lambda s, ids: s.sample(-3), "at least 1"),
    (lambda s, ids: s.sample(2.5), "whole number"),
    (lambda s, ids: s.sample(10**12), "GB"),
    (lambda s, ids: s.sample(2, beta=-1), "beta"),
    (lambda s, ids: s.sample(2, beta=np.nan), "beta"),
    (lambda s, ids: s.ids([4]), "position 4"),
    (lambda s, ids: s.set_scheme("proportional"), "must be a Scheme"),
    (lambda s, ids: s.set_scheme(pt.RankBased), "brackets"),
    (lambda s, ids: s.set_scheme(pt.Proportional(alpha=99, initial=1e9)), "overflows"),
]


@pytest.mark.parametrize(
    "scheme", [pt.Proportional(), pt.RankBased(), pt.CuriousReplay(), pt.PSER()]
)
@pytest.mark.parametrize(("call", "message"), BAD_CALLS)
def test_bad_input_names_its_cause_and_changes_nothing(scheme, call, message):
    (sampler, ids), (untouched, _) = sampler_of(scheme), sampler_of(scheme)
    with pytest.raises((ValueError, TypeError), match=message):
        call(sampler, ids)
    sampler.end_episode(), untouched.end_episode()  # That is the one trace of a refused step.
    np.testing.assert_equal(sampler.state(), untouched.state())
    np.testing.assert_equal(sampler.sample(20), untouched.sample(20))


def test_a_refused_draw_uses_no_random_numbers():
    scheme = pt.Proportional(eps=0, draw="without_replacement", beta=pt.Linear(0, 1, 4))
    (sampler, _), (untouched, _) = (sampler_of(scheme, errors=[1, 0, 2, 3]) for _ in range(2))
    with pytest.raises(ValueError, match=r"4 distinct items .* only 3"):
        sampler.sample(4)
    np.testing.assert_equal(sampler.sample(3), untouched.sample(3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pt.Sampler(0), "capacity must be at least 1"),
        (lambda: pt.Sampler(10**12), "at most"),
        (lambda: pt.Sampler(2.5), "whole number"),
        (lambda: pt.Sampler(4, min_size=5), "min_size"),
        (lambda: pt.Sampler(4, seed=-1), "seed"),
        (lambda: pt.Sampler(4, recorder=True), "Recorder"),
        (lambda: pt.Sampler(4).sample(1), "empty"),
        (lambda: sampler_of(min_size=5)[0].sample(1), "min_size is 5"),
        (lambda: pt.Proportional(alpha=-1), "alpha"),
        (lambda: pt.Proportional(eps=-1), "eps"),
        (lambda: pt.Proportional(beta=np.nan), "beta"),
        (lambda: pt.Proportional(clip=0), "clip"),
        (lambda: pt.Proportional(draw="stratifed"), "did you mean 'stratified'"),
        (lambda: pt.Proportional(initial=-1), "initial"),
        (lambda: pt.Proportional(0.6), "positional"),
        (lambda: pt.Uniform(alpha=0.5), "alpha"),
        (lambda: pt.Linear(0.4, 1, steps=0), "steps"),
        (lambda: pt.RankBased(initial=pt.ShareOfTotal(32, 10)), "power of the priority"),
    ],
)
def test_nonsense_settings_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "errors",
    [
        [-5, 6, 7, 8],
        np.array([[-5.0], [6], [7], [8]]),
        np.float16([-5, 6, 7, 8]),
        np.int8([-5, 6, 7, 8]),
        np.array([-5, 6, 7, 8], ">f8"),
        np.array([8.0, 7, 6, -5])[::-1],
        read_only(np.float32([-5, 6, 7, 8])),
    ],
)
def test_errors_come_in_any_real_form_and_are_left_alone(errors):
    (sampler, ids), before = sampler_of(), copy.deepcopy(errors)
    sampler.update(ids.astype(np.uint32), errors)
    sampler.update(ids, errors)
    sampler.update([], [])
    assert sampler.columns()["error"].tolist() == [-5, 6, 7, 8]
    assert sampler.priorities(ids).tolist() == [5, 6, 7, 8]
    np.testing.assert_array_equal(errors, before)


def test_numpy_integers_are_sizes():
    sampler, _ = sampler_of(capacity=np.int32(8), min_size=np.int64(2))
    assert len(sampler.sample(np.uint8(3)).ids) == 3


def test_a_late_update_is_counted_and_reaches_no_other_item():
    sampler, ids = sampler_of(capacity=4)
    sampler.extend(2, [5, 6])
    sampler.update(ids, [100, 100, 7, 8])
    assert sampler.columns()["priority"].tolist() == [7, 8, 5, 6]
    assert sampler.stale_updates == 2
    assert sampler.priorities(sampler.add().id) == 8


def test_the_exponent_is_applied_once_to_a_new_item():
    sampler, _ = sampler_of(pt.Proportional(alpha=0.5, eps=0), errors=[1, 100])
    sampler.add()
    np.testing.assert_allclose(sampler.columns()["probability"], np.divide([1, 10, 10], 21))


def test_beta_moves_once_a_call_and_a_new_schedule_starts_afresh():
    scheme = pt.Proportional(alpha=1, eps=0, beta=pt.Linear(0.4, 1, 3), normalize="buffer")
    sampler, _ = sampler_of(scheme, errors=[1, np.e])

    def beta(**override):
        return round(-float(np.log(sampler.sample(8, **override).weights.min())), 5)

    assert [beta(), beta(beta=0.1)] == [0.4, 0.1]
    sampler.set_scheme(dataclasses.replace(scheme, draw="iid"))
    assert [beta(), beta(), beta()] == [0.8, 1, 1]
    sampler.set_scheme(dataclasses.replace(scheme, beta=pt.Linear(0.2, 0, 2)))
    assert [beta(), beta(), beta()] == [0.2, 0.1, 0]


@pytest.mark.parametrize(
    ("key", "value"),
    [("serials", 0.0), ("priority", np.nan), ("tag", 0), ("priority", -1.0)],
)
def test_a_damaged_state_never_reaches_a_kernel(key, value):
    sampler, _ = sampler_of()
    state = sampler.state()
    state["history"][key][1] = value
    with pytest.raises(ValueError, match="damaged"):
        pt.Sampler.from_state(state, sampler.scheme)


def test_a_ring_whose_cursor_is_not_at_its_oldest_item_is_damaged():
    sampler, _ = sampler_of(capacity=4)
    state = sampler.state()
    state["history"]["counters"]["cursor"] = 2
    with pytest.raises(ValueError, match="damaged"):
        pt.Sampler.from_state(state, sampler.scheme)


@pytest.mark.parametrize("capacity", [1, 5, 8])
@pytest.mark.parametrize("evict", ["oldest", "lowest"])
def test_update_takes_just_the_ids_that_were_issued(capacity, evict):
    rng, sampler = np.random.default_rng(0), pt.Sampler(capacity, pt.Proportional(evict=evict))
    issued = set()
    for step in range(40):
        issued.add(sampler.add(rng.random()).id)
        if step == 25:
            sampler.remove(sampler.ids()[-1:])
        if step % 9 == 2:
            sampler = copy.deepcopy(sampler)
        for item in range(-1, max(issued) + 10):
            if item in issued:
                sampler.update(np.array([item]), rng.random(1))
            else:
                with pytest.raises(ValueError, match="never issued"):
                    sampler.update(np.array([item]), np.ones(1))


@pytest.mark.parametrize("scheme", [pt.Proportional(), pt.DictPriority()], ids=repr)
def test_positions_stay_right_through_removals_and_evictions(scheme, monkeypatch):
    rng, sampler = np.random.default_rng(0), pt.Sampler(300, scheme)
    arrivals = sampler.extend(300, rng.random(300)).id.tolist()
    sampler.remove(arrivals[5:6])
    sorts, argsort = [], np.argsort
    monkeypatch.setattr(np, "argsort", lambda *a, **k: sorts.append(1) or argsort(*a, **k))
    for _ in range(400):
        arrivals += sampler.extend(2, rng.random(2)).id.tolist()
        sampler.remove(sampler.ids(rng.integers(len(sampler))))
        stored = np.array(arrivals)[sampler.contains(arrivals)]
        assert sampler.ids(np.arange(len(stored))).tolist() == stored.tolist()
    assert len(sorts) <= 3  # once for each capacity's worth of new items
