"""`evict="random"`, `admit`, `max_replays` and `revisit`: what tests/combined/ cannot see."""

import copy
from dataclasses import replace

import numba
import numpy as np
import pytest

import pertools as pt

RESERVOIR = {"evict": "random", "admit": "reservoir"}
IF_HIGHER = {"evict": "lowest", "admit": "if_higher"}


def assert_fits(counts, expected):
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected)).all(), (counts, expected)


@pytest.mark.parametrize("pins", [0, 2, 7])
def test_random_eviction_takes_each_unpinned_item_equally_often(pins):
    sampler = pt.Sampler(10, pt.Uniform(evict="random"), seed=0)
    sampler.extend(pins, pinned=True)
    sampler.extend(10 - pins)
    one_by_one = [sampler.add().slot for _ in range(3000)]
    in_pairs = np.array([sampler.extend(2).slot for _ in range(1500)])
    assert (in_pairs[:, 0] != in_pairs[:, 1]).all()
    for slots in one_by_one, in_pairs.ravel():
        expected = (np.arange(10) >= pins) * 3000 / (10 - pins)
        assert_fits(np.bincount(slots, minlength=10), expected)


@pytest.mark.parametrize("pins", [0, 2, 7])
def test_a_reservoir_holds_each_item_since_it_was_empty_equally_often(pins):
    buffer = pt.ReplayBuffer(10, pt.Uniform(evict="random", admit="reservoir"), seed=0)
    counts = np.zeros(31)
    for _ in range(600):
        buffer.clear()
        buffer.extend({"t": np.full(pins, 30)}, pinned=True)
        buffer.extend({"t": np.arange(15)})
        buffer.extend({"t": np.arange(15, 30)})
        counts += np.bincount(buffer.at(slice(None))["t"], minlength=31)
    assert_fits(counts, np.append(np.full(30, 600 * (10 - pins) / 30), 600 * pins))


@pytest.mark.parametrize("place", ["memory", "disk", "device"])
def test_a_reservoirs_extend_is_its_adds_and_goes_on_from_a_file(place, tmp_path):
    if place == "device":
        pytest.importorskip("torch")
    storage = {"memory": None, "disk": pt.Disk(tmp_path / "items"), "device": pt.Device("cpu")}
    scheme = pt.Proportional(evict="random", admit="reservoir")
    items = [{"t": t, "text": str(t)} for t in range(200)]
    bulk = pt.ReplayBuffer(8, scheme, seed=3, storage=storage[place])
    single = pt.ReplayBuffer(8, scheme, seed=3)
    ids = [single.add(item) for item in items[:90]]
    single.save(tmp_path / "file")
    single = pt.ReplayBuffer.load(tmp_path / "file")
    ids += [single.add(item) for item in items[90:]]
    assert bulk.extend(items).tolist() == [-1 if i is None else i for i in ids]
    assert bulk.declined == single.declined == ids.count(None) > 100
    kept = single.at(slice(None))["t"].tolist()
    assert bulk.at(slice(None))["t"].tolist() == kept
    assert bulk.at(slice(None))["text"].tolist() == list(map(str, kept))
    bulk.close()


def test_a_declined_item_has_no_slot_to_write():
    sampler = pt.Sampler(2, pt.Proportional(evict="lowest", admit="if_higher"))
    placed = sampler.extend(4, [2.0, 3.0, 2.0, 4.0])
    assert placed.id[2] == -1 and placed.slot.tolist() == [0, 1, 2, 0]
    assert sampler.add(1.0) is None


@pytest.mark.parametrize(
    "scheme",
    [
        *(pt.Proportional(), pt.RankBased(), pt.Uniform()),
        *(pt.CER(), pt.ERE(min_window=20, eta=0.5), pt.UniformMixing(share=0.5)),
    ],
)
def test_revisited_draws_have_their_probabilities(scheme):
    sampler = pt.Sampler(70, replace(scheme, revisit=0.4), seed=0)
    plain, last = pt.Sampler(70, scheme), np.zeros(70)
    for each in sampler, plain:
        each.set_drawable(each.extend(70, np.arange(1.0, 71)).id[:5], False)
    for step in range(1, 9):
        last[sampler.sample(6).slots] = step
        plain.sample(100_000 if step == 8 else 6)  # CER's probabilities go by the batch size.
    stale = (8 - last) * (np.arange(70) >= 5)
    expected = 0.6 * plain.columns()["probability"] + 0.4 * stale / stale.sum()
    draw = sampler.sample(100_000)
    np.testing.assert_allclose(draw.probabilities, expected[draw.slots])
    assert_fits(np.bincount(draw.slots, minlength=70), 100_000 * expected)


def test_a_refused_draw_keeps_spent_items_and_another_scheme_frees_them():
    buffer = pt.ReplayBuffer(1000, pt.Uniform(max_replays=1, draw="without_replacement"))
    ids = buffer.extend({"x": np.arange(700)})
    buffer.sample(700)
    buffer.sampler.set_drawable(ids)
    buffer.sampler.set_drawable(ids[:10], False)
    with pytest.raises(ValueError, match="0 of 700"):
        buffer.sample(1)
    scheme = buffer.scheme
    buffer.set_scheme(replace(scheme, max_replays=2))
    assert buffer.sampler.drawable == 690
    buffer.set_scheme(scheme)
    buffer.add({"x": -1})
    assert buffer.at(slice(None))["x"].tolist() == [-1]


def test_a_mix_and_a_client_follow_the_rules():
    once = pt.ReplayBuffer(50, pt.Proportional(max_replays=1, revisit=0.5), seed=0, key="x")
    best = pt.ReplayBuffer(2, pt.Proportional(evict="lowest", admit="if_higher"))
    for buffer in once, best:
        with pt.serve(buffer) as server:
            client = server.client()
            for x in [*range(40), 0]:
                client.add({"x": x}, error=1.0 + x % 20)
            client.flush()
    assert len(once) == 40 and sorted(best.at(slice(None))["x"]) == [19, 39]
    mix, seen = pt.Mix({"once": once, "best": best}, shares={"once": 1, "best": 1}), []
    for _ in range(40):
        batch = mix.sample(2)
        seen += batch.data["x"][mix.parts(batch.ids) == "once"].tolist()
    assert sorted(seen) == list(range(40))


def test_compiled_code_follows_the_rules():
    def run(sampler):
        total = 0
        for step in range(60):
            placed = sampler.add(1.0 + step % 7)
            if placed is not None:
                total += placed.slot
            total = 31 * total % 10**9 + sampler.sample(1).ids[0]
        return total

    compiled = numba.njit(run)
    for keywords in {"evict": "random", "max_replays": 2, "revisit": 0.3}, RESERVOIR:
        one, other = (pt.Sampler(5, pt.Proportional(**keywords), seed=0) for _ in range(2))
        assert compiled(one) == run(other)
    assert one.declined == other.declined > 0


@pytest.mark.parametrize("keywords", [{}, {"evict": "random"}])
def test_a_copy_gives_the_slots_of_spent_items_to_the_same_new_ones(keywords):
    sampler = pt.Sampler(900, pt.Proportional(max_replays=1, revisit=0.3, **keywords), seed=0)
    sampler.extend(900)
    for _ in range(4):
        sampler.pin(sampler.ids(), False)
        drawn = np.unique(sampler.sample(400).ids)
        sampler.pin(drawn[:3]), sampler.pin(drawn[:2], False), sampler.remove(drawn[5:9])
        twin = copy.deepcopy(sampler)
        assert twin.extend(500).id.tolist() == sampler.extend(500).id.tolist()
        assert sampler.contains(drawn).tolist() == np.isin(drawn, drawn[2]).tolist()


def test_the_tracker_has_the_life_of_an_item_however_it_leaves():
    sampler = pt.Sampler(2, pt.Uniform(max_replays=3, draw="without_replacement"))
    tracker = sampler.watch()
    sampler.extend(2)
    sampler.sample(2)
    sampler.remove(sampler.add().id)  # It evicts one item, and is removed.
    sampler.sample(1), sampler.sample(1)
    sampler.add()
    lives = tracker.items()
    assert lives["stored"].tolist() == [False, False, False, True]
    assert lives["observed"].tolist() == lives["lifetime"].tolist() == [1, 0, 3, 0]


@pytest.mark.parametrize(("keywords", "key"), [(IF_HIGHER, None), ({}, "k")])
def test_declined_and_overwritten_items_leave_nothing_on_disk(keywords, key, tmp_path):
    def size():
        return sum(path.stat().st_size for path in tmp_path.rglob("*"))

    scheme, sizes = pt.Proportional(**keywords), []
    with pt.ReplayBuffer(8, scheme, key=key, storage=pt.Disk(tmp_path / "items")) as buffer:
        for turn in range(12):
            k = np.arange(600) % 8
            items = {"k": k, "obs": np.full((600, 50), turn), "text": [f"{turn:300}"] * 600}
            buffer.extend(items, np.full(600, 12.0 - turn))
            buffer.flush()
            sizes.append(size())
        data, last = buffer.at(slice(None)), 11 if key else 0
        assert (data["obs"] == last).all() and set(data["text"]) == {f"{last:300}"}
    assert sizes[-1] < 1.1 * sizes[3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pt.Uniform(admit="reservoir"), 'needs evict="random"'),
        (lambda: pt.Uniform(admit="if_higher"), 'needs evict="lowest"'),
        (lambda: pt.Uniform(**RESERVOIR, max_replays=2), "max_replays"),
        (lambda: pt.Uniform(max_replays=0), "max_replays"),
        (lambda: pt.Uniform(revisit=1.5), "revisit"),
        (lambda: pt.Uniform(revisit=0.5, draw="without_replacement"), "revisit does not"),
        (lambda: pt.Proportional(revisit=0.5, normalize="buffer"), "revisit"),
        (lambda: pt.Sampler(4, pt.Uniform(**RESERVOIR), episodes=pt.Episodes()), "episodes"),
        (lambda: pt.Sampler(4, pt.PSER(**RESERVOIR)), "spread"),
        (lambda: pt.LaBER(pt.ReplayBuffer(4, pt.Uniform(max_replays=2)), len), "max_replays"),
        (lambda: pt.ReplayBuffer(4, pt.Uniform(**RESERVOIR), storage=pt.Frames()), "oldest"),
        (lambda: pt.LaBER(pt.ReplayBuffer(4, pt.Uniform(revisit=0.5)), len), "uniform"),
    ],
)
def test_what_does_not_combine_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
