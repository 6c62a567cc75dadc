import threading
import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import pertools as pt
from tests.buffer.support import assert_whole, every_scheme, train


@dataclass
class Episode:
    moves: list


@pytest.fixture(params=[False, True], ids=["memory", "disk"])
def make(request, tmp_path):
    disk = [pt.Disk(tmp_path)] * request.param
    return lambda *parts, capacity=4: pt.ReplayBuffer(capacity, seed=0, storage=[*parts, *disk])


def test_text_of_any_length_needs_no_setting(make):
    buffer, texts = make(capacity=9), ["", "a\0", "é\ud800" * 500, "b", "c", "d"]
    for text in texts[:3]:
        buffer.add({"text": text, "reward": 0})
    buffer.add({"text": np.str_("b"), "reward": 0.5})
    buffer.extend({"text": np.array(["c", "d"]), "reward": [1, 2]})
    assert buffer.at(slice(None))["text"].tolist() == texts
    assert {type(text) for text in buffer.sample(30).data["text"]} == {str}
    with pytest.raises(TypeError, match=r"'text' holds text.*Objects\('text'\)"):
        buffer.add({"text": 3, "reward": 0})
    with pytest.raises(ValueError, match="leading axis"):
        buffer.extend({"text": "ab", "reward": [1, 2]})
    with pytest.raises(ValueError, match="'reward' must have shape"):
        buffer.extend({"text": ["a"], "reward": [1, 2]})
    assert len(buffer) == 6


@pytest.mark.parametrize("item", ["a prompt", Episode([1]), None, {1, 2}, b"raw", ["a", "b"]])
def test_a_whole_item_that_is_no_array_needs_no_setting(make, item):
    buffer = make()
    buffer.add(item), buffer.extend([item, item])
    assert buffer.sample(3).data.shape == (3,)
    assert list(buffer.at(slice(None))) == [item] * 3


def test_named_fields_may_change_their_shape_keys_and_type(make):
    buffer = make(pt.Objects("tokens", "info"))
    buffer.add({"tokens": [1, 2], "info": {}, "reward": 1.0})
    buffer.extend({"tokens": [(3,), np.arange(5)], "info": [{"a": 1}, None], "reward": [2, 3]})
    data = buffer.at(slice(None))
    assert [list(tokens) for tokens in data["tokens"]] == [[1, 2], [3], [0, 1, 2, 3, 4]]
    assert list(data["info"]) == [{}, {"a": 1}, None]
    assert data["reward"].dtype == np.float64


def test_objects_are_copied_in_and_out(make):
    buffer, episode = make(), Episode([1])
    buffer.add(episode)
    episode.moves.append(2)
    buffer.sample(1).data[0].moves.append(3)
    assert buffer.at(0) == Episode([1])


def test_lambdas_are_objects_too(make):
    buffer = make()
    buffer.add(lambda x: x + 1)
    assert buffer.at(0)(1) == 2


def test_what_cannot_be_copied_can_be_kept_by_reference(make):
    lock, copying = threading.Lock(), make()
    with pytest.raises(TypeError, match=r"cannot be (copied.*copy=False|written to a file)"):
        copying.add(lock)
    assert len(copying) == 0
    buffer = pt.ReplayBuffer(2, storage=pt.Objects(copy=False))
    buffer.add(lock)
    assert buffer.sample(1).data[0] is lock


@pytest.mark.parametrize(
    ("call", "given", "message"),
    [
        ("extend", [{"obs": 1}, {"act": 2}], "missing the field 'obs'"),
        ("add", [np.ones(3), 1, 0.5], r"ragged.*Objects\(\)"),
        ("add", {"reward": 10**30}, "at most 64 bits"),
    ],
)
def test_a_likely_mistake_is_not_stored_as_an_object(call, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(pt.ReplayBuffer(4), call)(given)


@pytest.mark.parametrize("together", [False, True])
def test_numbers_in_a_field_that_began_as_none_bring_one_warning(make, together):
    buffer, items = make(), [{"next_obs": None}, {"next_obs": np.ones(3)}]
    if not together:
        buffer.add(items.pop(0))
    with pytest.warns(UserWarning, match="'next_obs' was None.*example=") as caught:
        buffer.extend(items), buffer.add(items[-1])
    assert len(caught) == 1
    assert buffer.at(0)["next_obs"] is None
    assert buffer.at(1)["next_obs"].tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("error")
def test_none_among_objects_is_no_mistake():
    pt.ReplayBuffer(4, storage=pt.Objects("x")).extend({"x": [None, np.ones(3)]})
    pt.ReplayBuffer(4).extend({"x": [None, {"lives": 3}]})


def test_evicted_objects_are_let_go():
    buffer, references = pt.ReplayBuffer(80, storage=pt.Objects(copy=False)), []
    for _ in range(1000):
        episode = Episode([])
        references.append(weakref.ref(episode))
        buffer.add(episode)
    del episode
    alive = [reference() is not None for reference in references]
    assert alive == [False] * 920 + [True] * 80  # Each leaves with its item, and none in a sweep.
    buffer.clear()
    assert not any(reference() for reference in references)


def test_of_more_texts_than_the_capacity_the_last_are_kept(make):
    buffer = make()
    buffer.add({"text": "first", "number": -1})
    buffer.extend({"text": list("abcdefghij"), "number": range(10)})
    data = buffer.at(slice(None))
    assert (data["text"].tolist(), data["number"].tolist()) == (list("ghij"), [6, 7, 8, 9])


@every_scheme
def test_text_stays_with_its_row_under_every_scheme(scheme):
    for batch in train(pt.ReplayBuffer(9, scheme, seed=0), 0, 40):
        assert_whole(batch.data)
