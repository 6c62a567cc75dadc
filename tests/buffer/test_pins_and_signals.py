from dataclasses import dataclass

import numpy as np
import pytest

import pertools as pt
from tests.buffer.support import assert_whole, numbered
from tests.buffer.test_set import STORAGES


@pytest.mark.parametrize("storage", STORAGES)
def test_pinned_items_stay_whole_while_the_others_pass_through(storage, tmp_path):
    buffer = pt.ReplayBuffer(6, storage=STORAGES[storage](tmp_path / "live"))
    buffer.add(numbered(0), pinned=True)
    buffer.pin(buffer.extend([numbered(1), numbered(2)])[1])
    buffer.extend([numbered(3)], pinned=True)
    for start in (10, 30):
        buffer.extend([numbered(number) for number in range(start, start + 8)])
        buffer.flush()
    buffer.save(tmp_path / "saved")
    for each in (buffer, pt.ReplayBuffer.load(tmp_path / "saved", allow_pickle=True)):
        each.add(numbered(41))
        assert each.at(slice(None))["number"].tolist() == [0, 2, 3, 36, 37, 41]
        each.pin(each.ids())
        with pytest.raises(ValueError, match="slots are pinned"):
            each.add(numbered(42))
        assert_whole(each.at(slice(None)))


@dataclass(frozen=True)
class Doubt(pt.Scheme):
    signals = {"std": 1.0}  # noqa: RUF012
    depends_on = ("priority", "std")

    def mass(self, items):
        return items.priority / items.std


@pytest.mark.parametrize("item", [{"x": 1.0}, {"x": [1.0], "note": "a", "done": True}])
def test_signals_reach_the_scheme_on_every_way_in(item):
    buffer = pt.ReplayBuffer(9, Doubt(eps=0), episodes=pt.Episodes(), end_flags={})
    buffer.add(item, 1.0, signals={"std": 2.0}), buffer.add(item, 1.0, signals={"std": 4.0})
    ids = buffer.extend([item, item], [1.0, 1.0], signals={"std": [8.0, 16.0]})
    buffer.update(ids[1:], None, signals={"std": [0.5]})
    buffer.update(ids[:1], [[-3.0, 2.0]], reduce="max")
    masses = np.array([1 / 2, 1 / 4, 3 / 8, 2])
    np.testing.assert_allclose(buffer.snapshot().probability, masses / masses.sum())
