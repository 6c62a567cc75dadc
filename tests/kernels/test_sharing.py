import copy
import os

import numba
import numpy as np
import pytest

import pertools as pt
from pertools.kernels.rows import SHARED_BYTES
from pertools.kernels.sharing import BACK_OFF, SHARED_DRAWS


def filled(width, scheme):
    rows = np.random.default_rng(0).integers(256, size=(50, width), dtype=np.uint8)
    buffer = pt.ReplayBuffer(50, scheme, seed=0)
    buffer.extend({"key": np.arange(50), "row": rows}, np.arange(50.0))
    return buffer, rows


@pytest.mark.parametrize("width", [1, 2, 3, 7, 8, 16, 17, 33, 56, 64, 65, 80, 81, 128, 129, 600])
@pytest.mark.parametrize("n", [1, 5, 300])
def test_rows_of_any_width_are_copied_whole(width, n):
    buffer, rows = filled(width, pt.Proportional())
    data = buffer.sample(n).data
    assert np.array_equal(data["row"], rows[data["key"]])


@pytest.mark.parametrize(
    "scheme", [pt.Proportional(), pt.Uniform(fade=pt.Fade(9)), pt.CuriousReplay(), pt.CER()]
)
@pytest.mark.parametrize("width", [100, 100_000])
def test_threads_change_no_batch(scheme, width, monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 4)
    n, batches = 3 * SHARED_BYTES // width + 1, []
    for threads in (1, 4):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        buffer, rows = filled(width, scheme)
        batches.append([buffer.sample(n) for _ in range(2)][1])
        assert buffer._store.rows.native.sharing.threads == (threads if os.name == "posix" else 1)
        assert buffer.sampler.steps == 2
        assert np.array_equal(batches[-1].data["row"], rows[batches[-1].data["key"]])
    alone, shared = batches
    assert all(map(np.array_equal, alone[1:], shared[1:]))
    assert np.array_equal(alone.data["key"], shared.data["key"])


@pytest.mark.parametrize("draw", ["stratified", "iid"])
@pytest.mark.parametrize("scheme", [pt.Proportional, pt.RankBased, pt.Uniform])
def test_threads_change_no_draw_and_the_tree_follows_a_large_update(scheme, draw, monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 4)
    n, errors, draws = 3 * SHARED_DRAWS + 5, np.random.default_rng(0).lognormal(size=200_000), []
    for threads in (1, 4):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        sampler = pt.Sampler(len(errors), scheme(draw=draw), seed=0)
        sampler.extend(len(errors), errors)
        sampler.update(sampler.sample(n).ids, errors[:n])
        assert sampler.columns()["probability"].sum() == pytest.approx(1, abs=1e-12)
        sampler._native.sharing.back_off = 0
        before, large = sampler.columns()["replays"], sampler.sample(n)
        replays = sampler.columns()["replays"] - before
        assert np.array_equal(replays, np.bincount(large.ids, minlength=len(errors)))
        draws.append([*large, *sampler.sample(8)])
    assert all(map(np.array_equal, *draws))


def test_a_large_batch_is_refused_below_min_size_like_any_other(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    sampler = pt.Sampler(9, min_size=2)
    for refusal in ("empty buffer", "min_size is 2"):
        with pytest.raises(ValueError, match=refusal):
            sampler.sample(SHARED_DRAWS)
        sampler.add()
    assert set(sampler.sample(SHARED_DRAWS).ids) == {0, 1}


@pytest.mark.parametrize("threads", [2, 3, 4])
@pytest.mark.parametrize(("capacity", "size"), [(2**14, 2**14), (150_001,) * 2, (2**18, 20_000)])
def test_a_shared_update_with_repeats_zeros_and_items_that_left(
    capacity, size, threads, monkeypatch
):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    rng, sampler = np.random.default_rng(0), pt.Sampler(capacity, pt.Proportional(eps=0), seed=0)
    gone = sampler.extend(capacity).id[-50:]
    sampler.clear()
    stored, priorities = sampler.extend(size, np.ones(size)).id, np.ones(size)
    sampler.set_drawable(stored[::7], False)
    sampler.sample(SHARED_DRAWS)
    largest = 1.0
    for turn, order in enumerate([np.sort, np.array] * 2):
        places = order(rng.integers(size, size=SHARED_DRAWS + 77))
        errors = rng.normal(size=len(places)) * rng.integers(2, size=len(places))
        sampler._native.sharing.back_off = 0
        sampler.update(np.append(stored[places], gone), np.append(errors, np.full(50, 99.0)))
        for place, error in zip(places, errors, strict=True):
            priorities[place], largest = abs(error), max(largest, abs(error))
        masses = np.where(np.arange(size) % 7, priorities**0.6, 0.0)
        columns = sampler.columns(stored)
        np.testing.assert_array_equal(columns["priority"], priorities)
        np.testing.assert_allclose(columns["probability"], masses / masses.sum(), rtol=1e-12)
        assert sampler.stale_updates == 50 * (turn + 1)
        assert sampler._native.positive == np.count_nonzero(masses)
        twin = copy.deepcopy(sampler)  # It builds its tree afresh.
        np.testing.assert_equal(sampler.sample(999), twin.sample(999))
    assert sampler.priorities(sampler.add().id) == largest


@pytest.mark.skipif(os.name != "posix", reason="only POSIX has the threads")
def test_threads_back_off_after_a_batch_that_they_could_not_share(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    row = np.random.default_rng(0).integers(256, size=SHARED_BYTES, dtype=np.uint8)
    buffer = pt.ReplayBuffer(1, seed=0)
    buffer.add({"row": row})
    waits, longest = [], (1, 2, 4, 8, 16, 32, BACK_OFF, BACK_OFF)
    doubling = [wait for first in longest for wait in range(first, -1, -1)]
    for _ in doubling:  # One row is one turn, so one side does all the work.
        assert np.array_equal(buffer.sample(1).data["row"][0], row)
        waits.append(buffer._store.rows.native.sharing.back_off)
    assert waits == doubling


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux has the call")
def test_a_caller_that_is_held_to_one_core_does_the_work_alone(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    (buffer, rows), cores = filled(100, pt.Proportional()), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        data = buffer.sample(2 * SHARED_DRAWS).data
        assert os.sched_getaffinity(0) == {min(cores)}
    finally:
        os.sched_setaffinity(0, cores)
    assert np.array_equal(data["row"], rows[data["key"]])
