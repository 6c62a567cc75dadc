"""What enters and leaves, against a list that follows the manual."""

import pickle
from dataclasses import dataclass, replace

import numba
import numpy as np
import pytest

import pertools as pt


@dataclass(eq=False)
class Item:
    seed: int
    value: float
    priority: float
    pinned: bool
    replays: int = 0
    staleness: int = 0


class Twin:
    """Under `Proportional(alpha=1, eps=0)`, with items oldest first."""

    def __init__(self, capacity, scheme, has_key):
        self.capacity = capacity
        self.scheme = scheme
        self.has_key = has_key
        self.items = []
        self.declined = 0

    def is_spent(self, item):
        return not item.pinned and item.replays >= (self.scheme.max_replays or np.inf)

    def drop_spent(self):
        self.items = [item for item in self.items if not self.is_spent(item)]

    def add(self, new):
        self.drop_spent()
        for item in self.items if self.has_key else ():
            if item.seed == new.seed:
                item.value, item.priority = new.value, new.priority
                return True
        if len(self.items) == self.capacity:
            unpinned = [item for item in self.items if not item.pinned]
            lowest = min(unpinned, key=lambda item: item.priority)
            victim = lowest if self.scheme.evict == "lowest" else unpinned[0]
            is_contested = self.scheme.admit == "if_higher" and not new.pinned
            if is_contested and new.priority <= victim.priority:
                self.declined += 1
                return False
            self.items.remove(victim)
        self.items.append(new)
        return True

    def probabilities(self):
        live = np.array([not self.is_spent(item) for item in self.items], bool)
        masses = live * [item.priority for item in self.items]
        stale = live * [item.staleness for item in self.items]
        share = self.scheme.revisit if stale.any() else 0
        return (1 - share) * masses / (masses.sum() or 1) + share * stale / (stale.sum() or 1)

    def draw(self, drawn):
        self.drop_spent()
        for item in self.items:
            item.replays += drawn.count(item)
            item.staleness = 0 if item in drawn else item.staleness + 1


def fields(item):
    return {"seed": item.seed, "value": item.value, "note": str(item.value)}


@pytest.mark.parametrize("key", [None, "seed"])
@pytest.mark.parametrize(
    "keywords",
    [
        {"evict": "lowest", "admit": "if_higher"},
        {"max_replays": 3},
        {"revisit": 0.3},
        {"revisit": 1.0, "draw": "iid"},
        {"evict": "lowest", "admit": "if_higher", "max_replays": 4, "revisit": 0.5},
    ],
)
def test_a_buffer_follows_its_twin_and_a_copy_follows_it(keywords, key):
    scheme = pt.Proportional(alpha=1, eps=0, beta=1, normalize="none", **keywords)
    buffer, twin = pt.ReplayBuffer(11, scheme, seed=0, key=key), Twin(11, scheme, key)
    rng, copy = np.random.default_rng(1), pickle.loads(pickle.dumps(buffer))
    for step in range(250):
        move, chances = rng.integers(8), twin.probabilities()
        has_room = sum(item.pinned for item in twin.items) < 4
        if move < 3:
            pinned = has_room and rng.random() < 0.1
            count = 1 if pinned or move == 0 else rng.integers(2, 6)
            new = [Item(int(rng.integers(25)), *rng.random(2), pinned) for _ in range(count)]
            for each in buffer, copy:
                if count == 1:
                    added = each.add(fields(new[0]), new[0].priority, pinned=pinned)
                    taken = [added is not None]
                else:
                    ids = each.extend(list(map(fields, new)), [item.priority for item in new])
                    taken = (ids != -1).tolist()
            assert taken == list(map(twin.add, new))
        elif move < 6 and chances.any():
            order, batch = buffer.ids().tolist(), buffer.sample(3)
            assert copy.sample(3).ids.tolist() == batch.ids.tolist()
            rows = list(map(order.index, batch.ids))
            live = sum(not twin.is_spent(item) for item in twin.items)
            np.testing.assert_allclose(batch.probabilities, chances[rows])
            np.testing.assert_allclose(batch.weights, 1 / (live * chances[rows]), rtol=1e-5)
            drawn, errors = [twin.items[row] for row in rows], rng.random(3)
            twin.draw(drawn)
            for each in buffer, copy:
                each.update(batch.ids, errors)
            for item, error in zip(drawn, errors, strict=True):
                item.priority = error
        elif move == 6 and twin.items:
            row = rng.integers(len(twin.items))
            twin.items[row].pinned = pinned = bool(has_room and not twin.items[row].pinned)
            for each in buffer, copy:
                each.pin(each.ids(row), pinned)
        elif step % 2:
            copy = pickle.loads(pickle.dumps(buffer))
        assert (len(buffer), buffer.declined) == (len(twin.items), twin.declined)
        if twin.items:
            assert buffer.at(slice(None))["note"].tolist() == [str(i.value) for i in twin.items]
            assert buffer.at(slice(None))["value"].tolist() == [i.value for i in twin.items]
            np.testing.assert_allclose(
                buffer.sampler.columns()["probability"], twin.probabilities()
            )
        if key:
            ids = dict(zip([item.seed for item in twin.items], buffer.ids(), strict=True))
            assert copy.find(range(25)).tolist() == [ids.get(seed, -1) for seed in range(25)]
    assert (buffer.declined > 0) == (scheme.admit != "always")
    assert buffer.stale_updates == 0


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


@pytest.mark.parametrize("kind", [pt.Proportional, pt.RankBased, pt.Uniform])
def test_revisited_draws_have_their_probabilities(kind):
    sampler = pt.Sampler(70, kind(revisit=0.4), seed=0)
    plain, last = pt.Sampler(70, kind()), np.zeros(70)
    for each in sampler, plain:
        each.set_drawable(each.extend(70, np.arange(1.0, 71)).id[:5], False)
    for step in range(1, 9):
        last[sampler.sample(6).slots] = step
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


def test_text_keys_survive_a_folder_and_a_refused_call_changes_nothing(tmp_path):
    with pt.ReplayBuffer(4, key="name", storage=pt.Disk(tmp_path / "items")) as buffer:
        assert buffer.find("a").tolist() == [-1]
        a, b, again = buffer.extend({"name": ["a", "b", "a"], "x": [1.0, 2.0, 3.0]})
        assert again == a
        with pytest.raises(ValueError, match="errors"):
            buffer.extend({"name": ["a", "c"], "x": [9.0, 9.0]}, [1.0, np.nan])
        with pytest.raises(ValueError, match="cannot change the key"):
            buffer.set([a], {"name": ["b"]})
        with pytest.raises(TypeError, match="holds text"):
            buffer.find([1])
    with pt.ReplayBuffer.load(tmp_path / "items") as buffer:
        assert buffer.find(["b", "c", "a"]).tolist() == [b, -1, a]
        assert buffer.at(slice(None))["x"].tolist() == [3, 2]
        buffer.remove(a)
        assert buffer.add({"name": "a", "x": 4.0}) not in (a, b)


RESERVOIR = {"evict": "random", "admit": "reservoir"}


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
        (lambda: pt.ReplayBuffer(4, key="x", episodes=pt.Episodes()), "episodes"),
        (lambda: pt.ReplayBuffer(4, key="x").set_scheme(pt.PSER()), "spreads"),
        (lambda: pt.ReplayBuffer(4, key="x").add({"x": 0.5}), "integer or text"),
        (lambda: pt.ReplayBuffer(4, key="x", example={"y": 1}), "no field 'x'"),
        (lambda: pt.ReplayBuffer(4, key="x", example={"x": 1}).add({"x": 0.5}), "integers"),
        (lambda: pt.ReplayBuffer(4).find(1), "needs a key"),
    ],
)
def test_what_does_not_combine_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
