import numpy as np
import pytest

import pertools as pt


@pytest.mark.parametrize("width", [1, 2, 3, 7, 8, 16, 17, 33, 56, 64, 65, 80, 81, 128, 129, 600])
@pytest.mark.parametrize("n", [1, 5, 300])
def test_rows_of_any_width_are_copied_whole(width, n):
    rows = np.random.default_rng(0).integers(256, size=(50, width), dtype=np.uint8)
    buffer = pt.ReplayBuffer(50, seed=0)
    buffer.extend({"key": np.arange(50), "row": rows}, np.arange(50.0))
    data = buffer.sample(n).data
    assert np.array_equal(data["row"], rows[data["key"]])


def test_a_batch_that_is_kept_never_changes():
    buffer = pt.ReplayBuffer(100, seed=0)
    buffer.extend({"x": np.arange(300.0).reshape(100, 3)}, np.arange(100.0))
    batch = buffer.sample(8)
    kept = [batch.data["x"][1:], *batch[1:]]
    copies = [array.copy() for array in kept]
    del batch
    for _ in range(5):
        buffer.sample(8)
    assert all(map(np.array_equal, kept, copies))
