"""Kernels make Python objects themselves, so their reference counts are checked here."""

import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import pertools as pt


@pytest.mark.parametrize("item", [{"x": np.zeros(3, "f4"), "y": 1.0}, (np.zeros(3, "f4"), 1.0)])
def test_a_cycle_leaks_nothing_and_drops_nothing(item):
    buffer = pt.ReplayBuffer(4, pt.Proportional(draw="without_replacement"), seed=0)
    errors = np.ones(1)
    watched = [item, errors, *map(np.dtype, ("f4", "f8", "i8", "u1"))]

    def cycles(count):
        for _ in range(count):
            buffer.add(item)
            buffer.update(buffer.sample(1).ids, errors)
        gc.collect()
        return np.array([sys.getallocatedblocks(), *map(sys.getrefcount, watched)])

    before = cycles(100)
    assert np.abs(cycles(3000) - before).max() < 100


def test_a_field_outlives_its_batch_and_ids_do_not_hold_the_items():
    buffer = pt.ReplayBuffer(4)
    buffer.add({"x": np.arange(3.0), "y": 7})
    batch = buffer.sample(2)
    ids, x, block = batch.ids, batch.data["x"], weakref.ref(batch.data["x"].base)
    del batch, buffer
    assert x.tolist() == [[0, 1, 2]] * 2
    assert x.flags.writeable
    assert x.flags.aligned
    del x
    assert block() is None
    assert len(ids) == 2


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 64, 65, 128, 129, 1000])
def test_fields_of_every_width_come_back_whole(size):
    rng, buffer = np.random.default_rng(size), pt.ReplayBuffer(9, seed=0)
    items = {name: rng.integers(256, size=(9, size), dtype=np.uint8) for name in "ab"}
    buffer.extend(items | {"row": np.arange(9)})
    data = buffer.sample(200).data
    for name in "ab":
        np.testing.assert_array_equal(data[name], items[name][data["row"]])


@pytest.mark.skipif("__import__('numba').config.BOUNDSCHECK", reason="checks need the GIL")
def test_a_large_call_lets_other_threads_run():
    sampler = pt.Sampler(1000, seed=0)
    sampler.extend(1000)
    sampler.sample(1)
    go, seen = threading.Event(), []
    other = threading.Thread(target=lambda: seen.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now only a call that gives up the GIL lets another thread in.
    try:
        other.start()
        go.set()
        for _ in range(2000):
            if not seen:
                sampler.sample(400)  # NumPy itself keeps the GIL for arrays this small.
        ran = bool(seen)
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert ran


@pytest.mark.parametrize("scheme", [pt.RankBased(), pt.CuriousReplay(), pt.PSER()], ids=repr)
def test_no_scheme_leaks_references_to_a_dtype(scheme):
    """NumPy 2.4 leaks one in each `np.empty` or `np.zeros` that names no dtype."""

    def references_after(lives):
        for _ in range(lives):
            sampler = pt.Sampler(4, scheme, seed=0)
            sampler.add(), sampler.extend(2, [1.0, 2.0])
            sampler.update(sampler.sample(2).ids, [1.0, 2.0])
            sampler.columns()
        gc.collect()
        return sys.getrefcount(np.dtype(np.float64))

    assert references_after(1) == references_after(20)
