import os

import numba
import numpy as np
import pytest

import pertools as pt
from pertools.kernels.rows import SHARED_BYTES, SHARED_DRAWS
from pertools.kernels.sharing import BACK_OFF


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


@pytest.mark.parametrize("scheme", [pt.Proportional(), pt.CuriousReplay(), pt.CER()])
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
        draws.append([*sampler.sample(n), *sampler.sample(8)])
    assert all(map(np.array_equal, *draws))


@pytest.mark.skipif(os.name != "posix", reason="only POSIX has the threads")
def test_threads_back_off_after_a_batch_that_they_could_not_share(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    row = np.random.default_rng(0).integers(256, size=SHARED_BYTES, dtype=np.uint8)
    buffer = pt.ReplayBuffer(1, seed=0)
    buffer.add({"row": row})
    waits = []
    for _ in range(BACK_OFF + 2):  # One row is one turn, so one side does all the work.
        assert np.array_equal(buffer.sample(1).data["row"][0], row)
        waits.append(buffer._store.rows.native.sharing.back_off)
    assert waits == [*range(BACK_OFF, -1, -1), BACK_OFF]
