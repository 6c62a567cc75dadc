"""A mix against its parts' own twins, which the tests drive by hand."""

import copy
import multiprocessing
import pickle
import threading
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pertools as pt

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
Pair = namedtuple("Pair", "tag obs")


@dataclass(frozen=True)
class Doubt(pt.Scheme):
    signals = {"std": 1.0}  # noqa: RUF012
    depends_on = ("priority", "std")

    def mass(self, items):
        return items.priority / (items.std + 0.1)


def items(tags):
    tags = np.asarray(tags, np.int64)
    return {"tag": tags, "obs": np.float32(tags[:, None] * [1, 2, 3])}


def part(number, n=40, scheme=None, form=items, **keywords):
    """Its tags are 1000 × number and up, and an item's priority is 1 + its place."""
    scheme = scheme or pt.Proportional(alpha=1, eps=0)
    buffer = pt.ReplayBuffer(64, scheme, seed=number, **keywords)
    if n:
        buffer.extend(form(1000 * number + np.arange(n)), 1.0 + np.arange(n))
    return buffer


def mix_of(*shares, seed=0, **keywords):
    names = "abcdefg"[: len(shares)]
    parts = {name: part(i, **keywords) for i, name in enumerate(names)}
    return pt.Mix(parts, shares=dict(zip(names, shares, strict=True)), seed=seed)


def assert_same_batch(first, second):
    np.testing.assert_equal(tuple(first), tuple(second))


def assert_same_future(mix, twin):
    for name, buffer in mix.buffers.items():
        other = twin.buffers[name]
        pd.testing.assert_frame_equal(buffer.snapshot(), other.snapshot())
        np.testing.assert_equal(buffer.at(slice(None)), other.at(slice(None)))
        assert buffer.sampler.steps == other.sampler.steps
    for n in (7, 3):
        assert_same_batch(mix.sample(n), twin.sample(n))


def test_probabilities_and_weights_have_their_closed_form():
    batch = mix_of(1, 3).sample(64, beta=0.5)
    number, place = np.divmod(batch.data["tag"], 1000)
    own = (1 + place) / (40 * 41 / 2)
    assert np.bincount(number).tolist() == [16, 48]
    np.testing.assert_allclose(batch.probabilities, np.where(number, 0.75, 0.25) * own)
    np.testing.assert_allclose(batch.weights, (own.min() / own) ** 0.5, 1e-6)
    np.testing.assert_equal(batch.data, items(batch.data["tag"]))
    assert [array.dtype for array in batch[1:]] == [np.int64, np.float32, np.float64]


def test_every_place_holds_every_item_as_often_as_its_probability_says():
    from scipy.stats import chisquare

    mix, counts = mix_of(0.15, 0.5, 0.35, n=3), np.zeros((5, 9))  # The seeds of mix and "a" agree.
    for _ in range(6000):
        number, place = np.divmod(mix.sample(5).data["tag"], 1000)
        assert (np.abs(np.bincount(number, minlength=3) - [0.75, 2.5, 1.75]) < 1).all()
        counts[np.arange(5), 3 * number + place] += 1
    expected = 6000 * np.outer([0.15, 0.5, 0.35], [1, 2, 3]).ravel() / 6
    assert chisquare(counts, np.tile(expected, (5, 1)), axis=1).pvalue.min() > 1e-3
    assert chisquare(counts.sum(0), 5 * expected).pvalue > 1e-3


@pytest.mark.parametrize("shares", [(1, 1), (1, 3), (1, 2, 5), (3, 0, 1, 4)])
def test_the_batch_has_the_shares_in_random_order(shares):
    mix, wanted = mix_of(*shares), 8 * np.divide(shares, sum(shares))
    batches = np.array([mix.sample(8).data["tag"] // 1000 for _ in range(2000)])
    assert all((np.bincount(batch, minlength=len(shares)) == wanted).all() for batch in batches)
    for rows in (batches[:, :2], batches[:, ::2], batches[:, 7]):
        found = np.bincount(rows.ravel(), minlength=len(shares)) / rows.size
        np.testing.assert_allclose(found, wanted / 8, atol=0.035)
    first, second = (batches[:, :2] == 0).T  # Neighbours are drawn without replacement.
    assert (first & second).mean() == pytest.approx(wanted[0] * (wanted[0] - 1) / 56, abs=0.03)


def test_a_part_without_rows_is_not_called_and_may_be_empty_at_a_share_of_0():
    mix = pt.Mix({"a": part(0), "b": part(1), "c": part(2, n=0)}, {"a": 1, "b": 1, "c": 0})
    names = [mix.parts(mix.sample(1).ids)[0] for _ in range(30)]
    assert [b.sampler.steps for b in mix.buffers.values()] == [*map(names.count, "abc")]
    mix.shares = {"a": 1e9, "b": 0, "c": 1}
    with pytest.raises(ValueError, match=r"'c'.*empty"):
        mix.sample(1)
    assert sum(mix.shares.values()) == pytest.approx(1)
    with pytest.raises(TypeError):
        mix.shares["c"] = 0


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 70)), min_size=10, max_size=30))
def test_against_twins_that_are_driven_by_hand(calls):
    schemes = pt.Proportional(), pt.RankBased(evict="lowest"), Doubt()
    twins = {name: part(i, scheme=schemes[i]) for i, name in enumerate("abc")}
    twins["c"].update(twins["c"].ids(), None, signals={"std": np.ones(40)})
    mix, shares = pt.Mix(copy.deepcopy(twins), seed=1), dict.fromkeys("abc", 1 / 3)
    rng, added, drawn = np.random.default_rng(0), 40, []  # (the mix's id, the part, its own id)
    for call, n in calls:
        chosen = [drawn[i] for i in rng.integers(len(drawn), size=n)] if drawn else []
        ids, values = [mixed for mixed, _, _ in chosen], rng.random((len(chosen), 3), np.float32)
        if call <= 1:
            batch, unscaled = mix.sample(n), np.empty(n)
            for name, twin in twins.items():
                rows = np.flatnonzero(mix.parts(batch.ids) == name)
                assert abs(len(rows) - n * shares[name]) < 1
                if len(rows):
                    own = twin.sample(len(rows))
                    rows, order = rows[batch.data["tag"][rows].argsort()], own.data["tag"].argsort()
                    for field, column in own.data.items():
                        np.testing.assert_equal(batch.data[field][rows], column[order])
                    unscaled[rows] = (len(twin) * own.probabilities[order]) ** -twin.scheme.beta
                    due = shares[name] * own.probabilities[order]
                    np.testing.assert_allclose(batch.probabilities[rows], due)
                    drawn += [(m, name, o) for m, o in zip(batch.ids[rows], own.ids[order])]  # noqa: B905
            np.testing.assert_allclose(batch.weights, unscaled / unscaled.max(), 1e-6)
        elif call == 2:
            mix.update(ids, values[:, :2], reduce="max", signals={"std": values[:, 2], "other": 0})
            for (_, name, own_id), row in zip(chosen, values, strict=True):
                twins[name].update([own_id], [row[:2].max()], signals={"std": row[2:]})
        elif call == 3:
            mix.update(ids, None, signals={"std": values[:, 0]})
            mix.set(ids, {"obs": values})
            for (_, name, own_id), row in zip(chosen, values, strict=True):
                twins[name].update([own_id], None, signals={"std": row[:1]})
                twins[name].set([own_id], {"obs": row[None]})
        elif call == 4:
            name, new = "abc"[n % 3], items(5000 + added + np.arange(n))
            added += n
            mix.buffers[name].extend(new), twins[name].extend(new)
        elif call == 5:
            given_shares = rng.integers(3, size=3) + np.eye(3)[n % 3]
            mix.shares = dict(zip("abc", given_shares, strict=True))
            shares = dict(zip("abc", given_shares / given_shares.sum(), strict=True))
        elif call == 6:
            mix = pickle.loads(pickle.dumps(mix))
        else:
            kept = [row for row in chosen if twins[row[1]].sampler.contains([row[2]])[0]]
            due = [twins[name].get([own_id])["obs"][0] for _, name, own_id in kept]
            got = mix.get([mixed for mixed, _, _ in kept])["obs"]
            np.testing.assert_equal(got, np.reshape(due, (-1, 3)))
    for name, twin in twins.items():
        pd.testing.assert_frame_equal(mix.buffers[name].snapshot(), twin.snapshot())
        assert mix.buffers[name].stale_updates == twin.stale_updates


def last_of(ids, mix, value, good=1.0):
    """Values for these ids, of which one in the last part is `value`."""
    values = np.full(len(ids), good)
    values[np.flatnonzero(mix.parts(ids) == "b")[-1]] = value
    return values


REFUSALS = {
    "must be at least 1": lambda mix, ids: mix.sample(0),
    "memory": lambda mix, ids: mix.sample(10**13),
    "beta": lambda mix, ids: mix.sample(4, beta=-1),
    "'b'.*distinct": lambda mix, ids: mix.sample(100),
    "'b'.*episodes": lambda mix, ids: mix.sample(4, view=pt.Window(2)),
    "'b'.*NaN": lambda mix, ids: mix.update(ids, last_of(ids, mix, np.nan)),
    "'b'.*std": lambda mix, ids: mix.update(
        ids, ids * 0, signals={"std": last_of(ids, mix, np.inf)}
    ),
    "expected length 8": lambda mix, ids: mix.update(ids, [1.0] * 4),
    "std.*length 8": lambda mix, ids: mix.update(ids, None, signals={"std": [1.0] * 4}),
    "'b'.*never issued": lambda mix, ids: mix.update(ids + 4096 * last_of(ids, mix, 1, 0), ids * 0),
    "never issued by this mix": lambda mix, ids: mix.update([*ids, 3], [5.0] * 9),
    "never issued;": lambda mix, ids: mix.buffers["a"].update(ids, [5.0] * 8),
    "cannot hold 0.5": lambda mix, ids: mix.set(ids, {"tag": last_of(ids, mix, 0.5)}),
    "finite": lambda mix, ids: mix.set(
        ids, {"obs": last_of(ids, mix, np.nan)[:, None] * [1, 1, 1]}
    ),
    "was never issued": lambda mix, ids: mix.set(
        ids + 4096 * last_of(ids, mix, 1, 0), {"tag": ids}
    ),
    "no field 'tog'": lambda mix, ids: mix.set(ids, {"tog": ids}),
    "seed must be": lambda mix, ids: mix.reseed(-1),
    "missing the part 'b'": lambda mix, ids: setattr(mix, "shares", {"a": 1}),
    "share of 'b'": lambda mix, ids: setattr(mix, "shares", {"a": 1, "b": -1}),
    "above 0": lambda mix, ids: setattr(mix, "shares", {"a": 0, "b": 0}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_changes_no_part_and_no_stream(message):
    second = part(1, scheme=Doubt(draw="without_replacement"), storage=pt.Finite())
    mix = pt.Mix({"a": part(0, episodes=pt.Episodes(), end_flags={}), "b": second}, seed=0)
    ids, twin = mix.sample(8).ids, copy.copy(mix)
    with pytest.raises(ValueError, match=message):
        REFUSALS[message](mix, ids)
    assert_same_future(mix, twin)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda tags: {"tag": tags}, "missing the field 'obs'"),
        (lambda tags: items(tags) | {"tag": tags * 1.0}, "'tag' as float64"),
        (lambda tags: items(tags) | {"obs": np.float32(tags)}, r"'obs' as float32 of shape \(\)"),
        (lambda tags: Pair(**items(tags)), "nests"),
    ],
)
def test_parts_need_one_layout_even_if_they_get_it_later(form, message):
    with pytest.raises(ValueError, match=f"'b'.*{message}"):
        pt.Mix({"a": part(0), "b": part(1, form=form)})
    mix = pt.Mix({"a": part(0), "b": part(1, n=0)})
    mix.buffers["b"].extend(form(np.arange(3)))
    with pytest.raises(ValueError, match=f"'b'.*{message}"):
        mix.sample(2)


def test_what_is_no_set_of_parts_is_refused():
    buffer = part(0)
    for parts, message in [
        ([buffer], "takes a dict"),
        ({}, "at least 1"),
        ({1: buffer}, "must be text"),
        ({"a": buffer.sampler}, "must be a ReplayBuffer"),
        ({"a": buffer, "b": buffer}, "one buffer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pt.Mix(parts)


@pytest.mark.parametrize(
    "form",
    [
        lambda tags: tags,
        lambda tags: Pair(tags, {"x": tags * 2.0}),
        lambda tags: {"tag": tags, "text": np.array([f"item {tag}" for tag in tags], object)},
        lambda tags: dict(sorted(items(tags).items(), reverse=bool(tags[0] >= 1000))),
        lambda tags: {"tag": tags} | {f"field {i}": tags + i for i in range(300)},
    ],
)
def test_items_of_any_form_keep_their_rows(form):
    mix = mix_of(1, 2, form=form)
    batch = mix.sample(30)
    data = batch.data
    tags = data["tag"] if isinstance(data, dict) else data.tag if isinstance(data, Pair) else data
    assert type(data) is type(form(tags))
    np.testing.assert_equal(data, form(tags))
    np.testing.assert_equal(mix.get(batch.ids[::-1]), form(tags[::-1]))
    assert mix.parts(batch.ids).tolist() == ["ab"[tag // 1000] for tag in tags]


def test_writers_views_recorders_and_a_disk(tmp_path):
    parts = {
        name: pt.ReplayBuffer(64, episodes=pt.Episodes(3), recorder=pt.Recorder(), storage=storage)
        for name, storage in {"a": pt.Disk(tmp_path / "a"), "b": None}.items()
    }
    for number, buffer in enumerate(parts.values()):
        writer = pt.StepWriter(buffer, num_envs=2)
        for t in range(20):
            writer.add({"tag": 1000 * number + np.array([t, 100 + t]), "done": [False, False]})
    mix = pt.Mix(parts, {"a": 1, "b": 3})
    batch = mix.sample(16, view=pt.Window(3))
    assert (np.diff(batch.data["tag"]) == 1).all()
    assert (batch.data["tag"][:, 0] // 1000 == (mix.parts(batch.ids) == "b")).all()
    np.testing.assert_equal(mix.get(batch.ids, view=pt.Window(3)), batch.data)
    assert [buffer.recorder.items().observed.sum() for buffer in parts.values()] == [4, 12]
    parts["a"].close()
    with pytest.raises(ValueError, match="closed"):
        mix.sample(4)
    assert parts["b"].sampler.steps == 1


def test_a_checkpoint_goes_on_bit_for_bit(tmp_path):
    parts = {"a": part(0, storage=pt.Disk(tmp_path / "a")), "b": part(1, recorder=pt.Recorder())}
    parts["c"] = part(2, n=0)
    pt.StepWriter(parts["c"], name="mine")
    mix = pt.Mix(parts, {"a": 0.1, "b": 0.7, "c": 0}, seed=3)
    mix.update(mix.sample(9).ids, np.arange(9.0))
    mix.save(path := tmp_path / "mix.checkpoint")
    loaded = pt.Mix.load(path, storage={"b": pt.Disk(tmp_path / "b")})
    assert loaded.shares == mix.shares
    assert list(loaded.buffers["c"].writers) == ["mine"]
    assert isinstance(loaded.buffers["b"].recorder, pt.Recorder)
    for both in (mix, loaded):
        both.buffers["c"].extend(items([5]))
    assert_same_future(loaded, mix)
    loaded.buffers["b"].close()
    assert len(pt.ReplayBuffer.load(tmp_path / "b")) == 40

    with pytest.raises(ValueError, match="cannot be 'd'"):
        pt.Mix.load(path, storage={"d": pt.Disk(tmp_path / "d")})
    with pytest.raises(pt.CheckpointError, match=r"Mix\.load"):
        pt.ReplayBuffer.load(path)
    parts["b"].save(path)
    with pytest.raises(pt.CheckpointError, match=r"ReplayBuffer\.load"):
        pt.Mix.load(path)


def test_reseed_reaches_the_parts():
    first, second = mix_of(1, 1, seed=1), mix_of(1, 1, seed=2)
    second.sample(3)
    first.reseed(7), second.reseed(7)
    batch = first.sample(16)
    assert_same_batch(batch, second.sample(16))
    places = [np.sort(batch.data["tag"][first.parts(batch.ids) == name] % 1000) for name in "ab"]
    assert places[0].tolist() != places[1].tolist()
    second.reseed(8)
    assert sorted(second.sample(16).ids) != sorted(batch.ids)


def test_threads_share_mixes_that_name_their_parts_in_opposite_orders():
    a, b, whole = part(0), part(1), []

    def learn(mix):
        for _ in range(500):
            batch = mix.sample(200)
            mix.update(batch.ids, batch.weights)
            whole.append(np.array_equal(batch.data["obs"][:, 0], batch.data["tag"]))

    mixes = [pt.Mix({"a": a, "b": b}), pt.Mix({"b": b, "a": a})] * 2
    threads = [threading.Thread(target=learn, args=(mix,), daemon=True) for mix in mixes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert whole == [True] * 2000


class Orders:
    """Each part has one item, so batches can differ only by the mix's own stream."""

    def __init__(self):
        self.mix = mix_of(1, 2, n=1)

    def __len__(self):
        return 4

    def __getitem__(self, _):
        return np.array([self.mix.sample(1).data["tag"][0] for _ in range(40)])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_each_data_loader_worker_has_its_own_stream():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(
        Orders(), batch_size=None, num_workers=2, multiprocessing_context="fork"
    )
    assert len({tuple(batch.tolist()) for _ in range(2) for batch in loader}) == 8


def test_packed_parts_give_the_batch_that_other_storages_do(tmp_path):
    packed = mix_of(1, 2, 4)
    parts = {"a": part(0), "b": part(1, storage=pt.Disk(tmp_path / "b")), "c": part(2)}
    other = pt.Mix(parts, packed.shares, seed=0)
    for n in (1, 2, 50, 5000):
        assert_same_batch(packed.sample(n), other.sample(n))


def test_parts_on_a_device():
    torch = pytest.importorskip("torch")
    mix, host = mix_of(1, 2, storage=pt.Device("cpu")), mix_of(1, 2)
    batch, due = mix.sample(12), host.sample(12)
    assert all(isinstance(v, torch.Tensor) for v in (*batch.data.values(), batch.weights))
    np.testing.assert_equal({name: v.numpy() for name, v in batch.data.items()}, due.data)
    np.testing.assert_equal((batch.ids, batch.weights.numpy(), batch.probabilities), due[1:])
    mix.update(batch.ids, batch.weights)
    mix.set(batch.ids, {"obs": -batch.data["obs"]})
    assert torch.equal(mix.get(batch.ids)["obs"], -batch.data["obs"])
    with pytest.raises(ValueError, match=r"'b'.*device"):
        pt.Mix({"a": part(0), "b": part(1, storage=pt.Device("cpu"))})
