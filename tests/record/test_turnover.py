"""The recorder's count of declined items and its lives, against those kept by hand."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import pertools as pt
from pertools import plots, record


class Lives:
    """Follows every item through the buffer's public calls."""

    def __init__(self, buffer):
        self.buffer, self.lives, self.declined = buffer, {}, 0

    def added(self, ids):
        self.declined += ids.count(-1)
        for one in set(ids) - {-1} - self.lives.keys():
            self.lives[one] = {"observed": 0, "lifetime": 0, "expected": 0.0, "stored": True}
        self.note_departures()

    def note_departures(self):
        for one in self.lives.keys() - set(self.buffer.ids().tolist()):
            self.lives[one]["stored"] = False

    def sample(self, n):
        before = self.buffer.snapshot().set_index("id").probability
        batch = self.buffer.sample(n)
        self.note_departures()  # A spent item leaves before the draw.
        for one, life in self.lives.items():
            if life["stored"]:
                life["observed"] += batch.ids.tolist().count(one)
                life["expected"] += n * before[one]
                life["lifetime"] += 1
        return batch


@pytest.mark.parametrize("key", [None, "level"])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"evict": "random", "admit": "reservoir", "revisit": 0.3},
        {"evict": "lowest", "admit": "if_higher"},
        {"evict": "random", "max_replays": 3},
    ],
    ids=str,
)
def test_lives_and_declined_items(keywords, key, tmp_path):
    recorder = pt.Recorder(every=20, folder=tmp_path)
    buffer = pt.ReplayBuffer(12, pt.Proportional(**keywords), seed=0, key=key, recorder=recorder)
    by_hand, random, declined = Lives(buffer), np.random.default_rng(0), {}
    for step in range(1, 61):
        if step % 3:
            one = buffer.add({"level": random.integers(30)}, random.random())
            by_hand.added([-1 if one is None else one])
        if step % 6 == 1:
            levels = random.integers(30, size=5)
            by_hand.added(buffer.extend({"level": levels}, random.random(5)).tolist())
        if step % 17 == 0:
            buffer.remove(buffer.ids()[:2])
        if step == 42:
            buffer.clear()
            by_hand.added(buffer.extend({"level": range(8)}).tolist())
        buffer.update(by_hand.sample(2).ids, random.random(2))
        declined[step] = by_hand.declined
    assert (by_hand.declined > 0) == ("admit" in keywords)
    recorder.flush()
    for tables in (recorder.tables(), record.load(tmp_path)):
        assert tables["distribution"].declined.tolist() == [declined[at] for at in (20, 40, 60)]
        items = tables["items"].set_index("id")
        assert items.index.is_unique
        assert set(items.index) == by_hand.lives.keys()
        for one, life in by_hand.lives.items():
            assert items.loc[one, list(life)].to_dict() == pytest.approx(life)
    gone = [life["lifetime"] for life in by_hand.lives.values() if not life["stored"]]
    x, y = plots.lifetimes(recorder, Figure().add_subplot()).lines[0].get_data()
    assert y[1:] == pytest.approx([np.mean(np.less_equal(gone, calls)) for calls in x[1:]])


def test_a_recording_from_before_admit_has_declined_nothing():
    folder = Path(__file__).parents[1] / "compatibility/release_0.2/recording"
    assert set(record.load(folder)["distribution"].declined) == {0}
