"""A batch's arrays are filled again only once nobody can tell."""

import weakref

import numpy as np
import pytest

import pertools as pt

ROWS = np.arange(300.0).reshape(100, 3)
PARTS = {
    "field": lambda batch: batch.data["x"],
    "ids": lambda batch: batch.ids,
    "weights": lambda batch: batch.weights,
    "probabilities": lambda batch: batch.probabilities,
}
HOLDS = {
    "itself": lambda array: array,
    "a slice": lambda array: array[1:],
    "a view of a view": lambda array: array.T[::-1].view(np.dtype(f"u{array.itemsize}")),
    "a memoryview": memoryview,
    "dlpack": np.from_dlpack,
}
CHANGES = {
    "shape": lambda array: array.resize((1, *array.shape), refcheck=False),
    "read-only": lambda array: array.setflags(write=False),
    "values": lambda array: array.fill(-1),
    "state": lambda array: array.__setstate__(np.zeros(array.shape, "u1").__reduce__()[2]),
}


def filled():
    buffer = pt.ReplayBuffer(100, pt.Proportional(draw="iid"), seed=0)
    buffer.extend({"x": ROWS, "y": -ROWS[:, 0]}, np.arange(1.0, 101))
    return buffer


def assert_right(batch, n):
    masses = (np.arange(1.0, 101) + pt.Proportional().eps) ** 0.6
    chances = masses[batch.ids] / masses.sum()
    assert list(batch.data) == ["x", "y"]
    np.testing.assert_array_equal(batch.data["x"], ROWS[batch.ids], strict=True)
    np.testing.assert_array_equal(batch.data["y"], -ROWS[batch.ids, 0], strict=True)
    np.testing.assert_allclose(batch.probabilities, chances, strict=True)
    weights = ((chances.min() / chances) ** 0.4).astype("f4")
    np.testing.assert_allclose(batch.weights, weights, rtol=1e-6, strict=True)
    assert batch.ids.shape == (n,)
    assert all(part(batch).flags.writeable for part in PARTS.values())


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("part", PARTS)
def test_what_is_kept_of_a_batch_never_changes(part, hold):
    buffer = filled()
    kept = HOLDS[hold](PARTS[part](buffer.sample(8)))
    before = np.array(kept)
    for _ in range(4):
        assert_right(buffer.sample(8), 8)
        buffer.get(np.arange(8))
    np.testing.assert_array_equal(kept, before)


@pytest.mark.parametrize("part", [*PARTS.values(), lambda batch: batch.data["x"].base])
def test_a_weak_reference_sees_the_old_values_or_nothing(part):
    buffer = filled()
    array = part(buffer.sample(8))
    before, weak = array.copy(), weakref.ref(array)
    del array
    for _ in range(4):
        buffer.sample(8)
        assert weak() is None or np.array_equal(weak(), before)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("part", PARTS)
def test_what_was_done_to_a_dropped_batch_does_not_show_in_the_next(part, change):
    buffer = filled()
    for _ in range(4):
        batch = buffer.sample(8)
        assert_right(batch, 8)
        CHANGES[change](PARTS[part](batch))
        batch.data["extra"] = batch.data.pop("x")
        del batch


def test_batches_of_changing_sizes_that_are_kept_for_changing_times():
    buffer, rng, kept = filled(), np.random.default_rng(0), {}
    for n, place in zip(rng.choice([1, 8, 9], 300), rng.integers(3, size=300), strict=True):
        kept[place] = buffer.sample(n), n
        for batch, size in kept.values():
            assert_right(batch, size)
        kept.pop(rng.integers(3), None)
        del batch


def test_a_buffer_holds_no_large_batch_and_nothing_that_was_put_in_a_small_one():
    buffer = filled()
    large, small = buffer.sample(40_000), buffer.sample(8)
    small.data["own"] = np.zeros(3)
    arrays = [large.data["x"].base, large.ids, large.weights, small.data["own"]]
    weak = [*map(weakref.ref, arrays)]
    del large, small, arrays
    assert [reference() for reference in weak] == [None] * 4
