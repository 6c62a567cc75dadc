"""Lists of items, pandas rows and frames: what goes in comes out, or the call says why not."""

from collections import OrderedDict, UserDict, deque, namedtuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import pertools as pt
from tests.buffer.support import assert_same, contents
from tests.support.test_arrays import Graph

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Step = namedtuple("Step", "obs action reward")
SQUARE = [(1.0, 2.0, 3.0), (4.0, 5.0, 6.0), (7.0, 8.0, 9.0)]


def holding(first, **options):
    buffer = pt.ReplayBuffer(20, seed=0, **options)
    buffer.add(first)
    return buffer


def later_items(buffer):
    return [tuple(buffer.at(i)) for i in range(1, len(buffer))]


def test_a_list_that_fits_both_ways_is_refused():
    buffer = holding((0.0, 0.0, 0.0))
    with pytest.raises(ValueError, match=r"3 items or 3 columns.*rows=True"):
        buffer.extend(SQUARE)
    assert len(buffer) == 1


@pytest.mark.parametrize(
    ("given", "rows", "expected"),
    [
        (SQUARE, True, SQUARE),
        (tuple(SQUARE), True, SQUARE),
        (SQUARE, False, list(zip(*SQUARE, strict=True))),
        (tuple(SQUARE), None, list(zip(*SQUARE, strict=True))),
        (list(np.array(SQUARE)), None, list(zip(*SQUARE, strict=True))),
        ([Step(*item) for item in SQUARE], None, SQUARE),
        (SQUARE[:2], None, SQUARE[:2]),
        (deque(SQUARE[:2]), None, SQUARE[:2]),
        ([item[:2] for item in SQUARE], None, [(1, 4, 7), (2, 5, 8)]),
        ([], None, []),
    ],
)
def test_a_list_is_whichever_alone_fits_or_what_rows_says(given, rows, expected):
    buffer = holding((0.0, 0.0, 0.0))
    assert len(buffer.extend(given, rows=rows)) == len(expected)
    assert later_items(buffer) == expected


@pytest.mark.parametrize("kind", [dict, tuple, Step])
def test_a_first_list_of_items_is_laid_out_as_add_would(kind):
    steps = [Step(np.full(2, i, np.float32), f"go {i}", i / 2) for i in range(3)]
    items = [step._asdict() if kind is dict else tuple.__new__(kind, step) for step in steps]
    listed, added = pt.ReplayBuffer(9), pt.ReplayBuffer(9)
    listed.extend(items), listed.extend(items), listed.extend(iter(items), rows=True)
    for item in items * 3:
        added.add(item)
    assert_same(contents(listed), contents(added))


def test_a_first_list_of_tuples_of_numbers_is_items_unless_rows_says_otherwise():
    items, columns = pt.ReplayBuffer(9), pt.ReplayBuffer(9)
    items.extend([(1, 2.0), (3, 4.0), (5, 6.0)])
    assert_same(items.at(slice(None)), (np.array([1, 3, 5]), np.array([2.0, 4.0, 6.0])))
    columns.extend(SQUARE[:2], rows=False)
    assert columns.at(1) == (2, 5)


def test_a_list_of_steps_ends_episodes():
    buffer = pt.ReplayBuffer(6, pt.PSER(eps=0, initial=1e-3))
    buffer.extend([{"done": step == 1} for step in range(4)])
    buffer.update(buffer.ids(-1), [10.0])
    assert list(buffer.priorities.values()) == pytest.approx([1e-3, 1e-3, 4, 10])


def test_a_list_that_fits_neither_way_is_told_both_reasons():
    buffer = holding((np.zeros(4), 0.0))
    with pytest.raises(ValueError, match=r"neither as items \(.*shape.*\) nor as columns \("):
        buffer.extend([(1.0, 2.0), (3.0, 4.0)])
    with pytest.raises(TypeError, match="rows=True, extend takes a list"):
        buffer.extend({"a": [1]}, rows=True)
    with pytest.raises(TypeError, match="rows must be True"):
        buffer.extend([], rows="yes")


@pytest.mark.parametrize("on_disk", [False, True])
def test_pandas_labels_are_matched_as_keys_are(on_disk, tmp_path):
    first = pd.Series({"reward": 1.0, "cost": 2.0, "time": 3.0})
    other = first[["cost", "time", "reward"]]
    holding(first).save(tmp_path / "saved")
    disk = pt.Disk(tmp_path / "folder") if on_disk else None
    buffer = pt.ReplayBuffer.load(tmp_path / "saved", storage=disk)
    buffer.add(other), buffer.add([1, 2, 3]), buffer.extend([other, first])
    frame = pd.DataFrame([other, other])
    buffer.extend(frame), buffer.extend(pa.Table.from_pandas(frame))
    assert_same(buffer.at(slice(None)), np.tile([1.0, 2.0, 3.0], (9, 1)))
    with pytest.raises(ValueError, match=r"missing the field 'time'.*extra field 'tim'"):
        buffer.add(first.rename({"time": "tim"}))


def test_labels_are_learnt_from_the_first_row_that_has_any():
    buffer, row = holding(np.array([1.0, 2.0])), pd.Series({"reward": 1.0, "cost": 2.0})
    with pytest.raises(ValueError, match="NaN"):
        buffer.add(row[::-1], np.nan)
    buffer.add(row), buffer.add(row[::-1])
    assert buffer.at(slice(None)).tolist() == [[1, 2]] * 3


def test_a_window_that_moves_along_a_series_is_read_by_position():
    for index in (range(6), pd.date_range("2020", periods=6)):
        prices = pd.Series(np.arange(6.0), index)
        buffer = holding({"obs": prices.iloc[:3]})
        buffer.add({"obs": prices.iloc[2:5]})
        assert buffer.at(1)["obs"].tolist() == [2, 3, 4]


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.Table.from_pandas])
def test_a_frame_with_text_or_flags_is_a_dict_of_its_columns(convert):
    frame = pd.DataFrame({"note": ["a", "b", "c"], "reward": [1, 2, 3], "done": [False] * 3})
    buffer = pt.ReplayBuffer(9)
    buffer.extend(convert(frame))
    buffer.extend(convert(frame[["done", "note", "reward"]]))
    buffer.add(frame.iloc[1])
    data = buffer.at(slice(None))
    assert data["note"].tolist() == [*"abcabcb"]
    assert_same(data["reward"], np.array([1, 2, 3, 1, 2, 3, 2]))
    whole = pt.ReplayBuffer(9, storage=pt.Objects())
    whole.extend(convert(frame))
    assert whole.at(1).to_dict() == {"note": "b", "reward": 2, "done": False}


@pytest.mark.parametrize("how", ["frame", "table", "columns", "rows"])
def test_a_frames_column_of_vectors_is_an_array(how, tmp_path):
    states = np.arange(24, dtype=np.float32).reshape(4, 6)
    grids = np.arange(24).reshape(4, 2, 3)
    ragged = [[1], [2, 3], [4], [5]]
    written = {"obs.state": list(states), "grid": grids.tolist(), "index": range(4)}
    pd.DataFrame(written | {"tokens": ragged}).to_parquet(tmp_path / "steps.parquet")
    frame = pd.read_parquet(tmp_path / "steps.parquet")
    buffer = pt.ReplayBuffer(9, storage=pt.Objects("tokens") if how == "rows" else None)
    for _ in range(2):
        if how == "rows":
            for _, row in frame.iterrows():
                buffer.add(row)
        elif how == "columns":
            buffer.extend({name: column.to_numpy() for name, column in frame.items()})
        else:
            buffer.extend(frame if how == "frame" else pa.Table.from_pandas(frame))
    data = buffer.at(slice(4, None))
    assert_same(data["obs.state"], states)
    assert_same(data["grid"], grids)
    assert [tokens.tolist() for tokens in data["tokens"]] == ragged


def test_what_would_be_changed_on_its_way_into_an_array_is_refused():
    buffer, hidden = holding({"x": np.zeros(2)}), np.ma.array([1.0, 2.0], mask=[False, True])
    for value, message in [
        ([hidden, hidden], "masked"),
        ([Graph(), Graph()], "must be numbers"),
        (Graph(), "leading axis"),
        ([[2**53 + 1, 0.5]], "would round"),
        (pd.DataFrame({"id": [2**53 + 1], "reward": [0.5]}), "would round"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            buffer.extend({"x": value})
    assert len(buffer) == 1
    assert isinstance(holding({"x": Graph()}).at(0)["x"], Graph)


class Generator:
    """Makes items as plain dicts of values, and dresses them in one container or another."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.kinds = {name: self.pick(["float", "int", "vector", "row", "text"]) for name in "abc"}
        if self.pick([True, False]):
            self.kinds = dict.fromkeys("abc", self.pick(["float", "vector"]))
        self.by_position = self.pick([True, False])
        self.Named = namedtuple("Named", "a b c")

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def item(self):
        number = lambda: self.pick([0.5, -3.0, 1e300, float(self.random.random())])  # noqa: E731
        makers = {
            "float": number,
            "int": lambda: self.pick([0, 7, -1, 2**53 + 1]),
            "vector": lambda: [number() for _ in range(3)],
            "row": lambda: [number() for _ in range(3)],
            "text": lambda: self.pick(["", "abc", "1.5", "é\0"]),
        }
        return {name: makers[kind]() for name, kind in self.kinds.items()}

    def value(self, name, value, first):
        if self.kinds[name] == "row":
            row = pd.Series(value, ["x", "y", "z"])
            return row if first else row.iloc[self.random.permutation(3)]
        if self.kinds[name] != "vector":
            return value
        forms = [list, np.array, deque, lambda v: np.array(v, ">f8"), np.ma.array]
        if not first:
            forms += [tuple, lambda v: np.ma.array([9.0, *v[1:]], mask=[1, 0, 0])]
        return self.pick(forms)(value)

    def nested(self, values, first):
        if self.by_position:
            return self.pick([tuple, self.Named._make, *[list] * (not first)])(values.values())
        shuffled = {name: values[name] for name in self.random.permutation([*"abc"]).tolist()}
        return self.pick([dict, OrderedDict, UserDict])(shuffled)

    def dressed(self, item, first):
        values = {name: self.value(name, value, first) for name, value in item.items()}
        if not (first or self.by_position) and self.pick([False, False, True]):
            return pd.Series(values, dtype=object).iloc[::-1]
        return self.nested(values, first)

    def call(self, buffer, items):
        first, how = not len(buffer), self.pick(["add", "rows", "list", "columns", "frame"])
        if how == "add":
            del items[1:]
            return buffer.add(self.dressed(items[0], first))
        if how == "rows" or first:
            listed = self.pick([list, tuple, iter])([self.dressed(i, first) for i in items])
            return buffer.extend(listed, rows=True)
        if how == "list":
            return buffer.extend([self.dressed(item, first) for item in items])
        columns = {name: [self.value(name, i[name], first) for i in items] for name in "abc"}
        if how == "frame" and not self.by_position:
            return buffer.extend(pd.DataFrame(items)[[*"cab"]])
        return buffer.extend(self.nested(columns, first))


@pytest.mark.parametrize("on_disk", [False, True])
def test_what_is_accepted_comes_back_or_the_call_is_refused(on_disk, tmp_path):
    outcomes = {"stored": 0, "refused": 0, "ambiguous": 0}
    for seed in range(15 if on_disk else 120):
        generator = Generator(seed)
        buffer = pt.ReplayBuffer(9, storage=pt.Disk(tmp_path / str(seed)) if on_disk else None)
        for _ in range(8):
            items = [generator.item() for _ in range(generator.pick([1, 2, 3, 3]))]
            before = contents(buffer)
            try:
                ids = generator.call(buffer, items)
            except (ValueError, TypeError) as error:
                ambiguous = "3 items or 3 columns" in str(error)
                assert ambiguous or "masked" in str(error), (seed, error)
                assert_same(contents(buffer), before)
                outcomes["ambiguous" if ambiguous else "refused"] += 1
                continue
            data = buffer.get(ids)
            data = dict(zip("abc", data, strict=True)) if generator.by_position else data
            for name in "abc":
                assert data[name].tolist() == [item[name] for item in items], seed
            outcomes["stored"] += 1
    assert on_disk or min(outcomes.values()) >= 5, outcomes
    assert outcomes["stored"] > 2 * outcomes["refused"]
