"""The buffer's side of episodes: the links, and what a view is given."""

import copy
import pickle

import numpy as np
import pytest

import pertools as pt
from tests.buffer.support import assert_same, contents, numbered
from tests.buffer.test_set import STORAGES


class WithNext:
    """A view of each step beside the one that follows it, and one random number."""

    needs_last_steps = False

    def check(self, layout, end_flags):
        layout.index("number")

        def read(steps, slots, are_drawn):
            pairs = np.stack([slots, steps.core.state.links["next"][slots] - 1], axis=1)
            data = layout.structure.unflatten(iter(steps.store.take(pairs)))
            return data | {"noise": steps.view_position()}

        return read


def steps(storage=None, **options):
    buffer = pt.ReplayBuffer(12, seed=0, episodes=pt.Episodes(**options), storage=storage)
    buffer.extend([numbered(number) for number in range(10)])
    for number in range(10, 16):
        buffer.add(numbered(number))
    return buffer


@pytest.mark.parametrize("storage", STORAGES)
def test_a_view_reads_linked_steps_and_blanks_from_every_storage(storage, tmp_path):
    buffer = steps(STORAGES[storage](tmp_path))
    for data in (buffer.get(buffer.ids(), view=WithNext()), buffer.sample(9, view=WithNext()).data):
        for row, number in enumerate(data["number"][:, 0].tolist()):
            is_last = number in (6, 13, 15)
            for name in ("number", "obs", "state"):
                expected = numbered(number + 1)[name] * (not is_last)
                assert np.array_equal(data[name][row, 1], expected)
            blank = None if storage == "objects" else ""
            assert data["note"][row, 1] == (blank if is_last else numbered(number + 1)["note"])


def test_a_view_changes_no_draw_and_has_a_stream_that_follows_the_seed():
    plain, viewed, other = steps(), steps(), steps()
    noise = []
    for _ in range(3):
        batch = viewed.sample(5, view=WithNext())
        assert_same(batch[1:], plain.sample(5)[1:])
        noise += [batch.data["noise"], viewed.get(batch.ids, view=WithNext())["noise"]]
    assert len(set(noise)) == 6
    viewed.reseed(0)
    assert viewed.sample(5, view=WithNext()).data["noise"] == noise[0]
    other.reseed(1)
    assert other.sample(5, view=WithNext()).data["noise"] not in noise


@pytest.mark.parametrize("way", ["file", "pickle", "deepcopy", "folder"])
def test_links_horizon_and_the_views_stream_are_saved(way, tmp_path):
    def go_on(buffer):
        for number in range(16, 22):
            buffer.add(numbered(number))
        return buffer.get(buffer.ids(), view=WithNext()), buffer.sample(4, view=WithNext())

    buffer, saved = (steps(s, horizon=3) for s in (None, pt.Disk(tmp_path / "live")))
    for each in (buffer, saved):
        each.get(each.ids(0), view=WithNext())
    saved.save(tmp_path / "file")
    twin = {
        "file": lambda: pt.ReplayBuffer.load(tmp_path / "file"),
        "pickle": lambda: pickle.loads(pickle.dumps(saved)),
        "deepcopy": lambda: copy.deepcopy(saved),
        "folder": lambda: saved.close() or pt.ReplayBuffer.load(tmp_path / "live"),
    }[way]()
    assert twin.sampler.episodes == pt.Episodes(horizon=3)
    assert_same(go_on(twin), go_on(buffer))


@pytest.mark.parametrize("told_by", ["flags", "ends"])
def test_an_offline_dataset_enters_with_one_extend(told_by):
    number = np.arange(20)
    flags = {"terminals": np.isin(number, [4, 19]), "timeouts": number == 11}
    buffer = pt.ReplayBuffer(18, episodes=pt.Episodes(horizon=3))
    if told_by == "flags":
        buffer.extend({"number": number, **flags})
    else:
        buffer.extend({"number": number}, ends=flags["terminals"] | flags["timeouts"])
    drawable = buffer.at(slice(None))["number"][buffer.snapshot().probability > 0]
    assert drawable.tolist() == [2, *range(5, 10), *range(12, 18)]


def test_a_view_that_cannot_be_served_is_refused_before_the_draw():
    unlinked, lacking = pt.ReplayBuffer(4), pt.ReplayBuffer(4, episodes=pt.Episodes())
    with pytest.raises(ValueError, match="empty"):
        lacking.sample(1, view=WithNext())
    unlinked.add(numbered(0)), lacking.add({"numbers": 0, "done": False})
    for buffer, view, message in [
        (unlinked, WithNext(), r"episodes=Episodes\(\)"),
        (lacking, WithNext(), "no field 'number'"),
        (lacking, WithNext, "view must be"),
        (lacking, 3, "view must be"),
    ]:
        before = contents(buffer)
        for call, given in ((buffer.sample, 1), (buffer.get, buffer.ids())):
            with pytest.raises((ValueError, TypeError), match=message):
                call(given, view=view)
        assert_same(contents(buffer), before)
