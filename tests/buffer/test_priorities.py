import numpy as np
import pandas as pd
import pytest

import pertools as pt
from tests.buffer.support import assert_same, contents, every_scheme


def wrapped(scheme=None):
    buffer = pt.ReplayBuffer(5, scheme or pt.Proportional(alpha=1, eps=0), seed=0, end_flags={})
    buffer.extend({"key": np.arange(8)}, np.arange(8) / 7)
    return buffer


def test_the_mapping_reads_and_writes():
    buffer = wrapped()
    ids, priorities = buffer.ids(), buffer.priorities
    assert list(priorities) == ids.tolist()
    assert list(priorities.values()) == [k / 7 for k in range(3, 8)]
    priorities[ids[0]] = 6
    priorities[ids[1:3]] = 0
    priorities.update({int(ids[3]): 1.0, ids[4]: 3.0})
    assert dict(priorities) == dict(zip(ids, [6, 0, 0, 1, 3], strict=True))
    np.testing.assert_allclose(buffer.snapshot().probability, [0.6, 0, 0, 0.1, 0.3])


def test_a_write_never_adds_an_entry():
    buffer = wrapped()
    before, first = contents(buffer), int(buffer.ids(0)[0])
    with pytest.raises(TypeError, match="integers"):
        buffer.priorities[str(first)] = 1.0
    with pytest.raises(ValueError, match="never issued"):
        buffer.priorities[10**9] = 1.0
    for bad in (-1.0, np.nan, np.inf):
        with pytest.raises(ValueError, match="position 1"):
            buffer.priorities.update({first: 2.0, first + 1: bad})
    assert_same(contents(buffer), before)
    assert str(first) not in buffer.priorities


def test_an_evicted_item_is_missing_and_a_late_write_is_counted():
    buffer = wrapped()
    before = dict(buffer.priorities)
    assert 0 not in buffer.priorities
    assert buffer.priorities.get(0) is None
    with pytest.raises(KeyError, match="no longer stored"):
        buffer.priorities[0]
    buffer.priorities[0] = 99.0
    assert (dict(buffer.priorities), buffer.stale_updates) == (before, 1)


@every_scheme
def test_recompute_is_one_update_of_every_item(scheme):
    buffer, twin, sizes = wrapped(scheme), wrapped(scheme), []
    reused = np.zeros(2)

    def errors_of(data):
        sizes.append(len(data["key"]))
        reused[: sizes[-1]] = -2.0 * data["key"]
        return reused[: sizes[-1]]

    buffer.recompute(errors_of, chunk_size=2)
    twin.update(twin.ids(), -2.0 * twin.get(twin.ids())["key"])
    assert sizes == [2, 2, 1]
    assert_same(contents(buffer), contents(twin))


@pytest.mark.parametrize("last", [[np.nan], [1.0, 2.0]])
def test_a_failed_recompute_changes_nothing(last):
    buffer = wrapped()
    before = contents(buffer)
    with pytest.raises(ValueError, match="errors must"):
        buffer.recompute(lambda data: [9.0, 9.0] if len(data["key"]) == 2 else last, 2)
    assert_same(contents(buffer), before)


def test_recompute_passes_over_items_that_leave_meanwhile():
    buffer = wrapped()

    def errors_of(data):
        if data["key"][0] == 3:
            buffer.extend({"key": [8, 9, 10]}, [0.5] * 3)
        return np.stack([data["key"], -3 * data["key"]], axis=1)

    buffer.recompute(errors_of, 2, reduce="mean")
    assert list(buffer.priorities.values()) == [12, 14, 0.5, 0.5, 0.5]


@pytest.mark.parametrize("by", ["id", "position"])
@pytest.mark.parametrize("name", ["table.txt", "table.csv"])
def test_the_table_comes_back_exactly(by, name, tmp_path):
    buffer, path = wrapped(), tmp_path / name
    before = dict(buffer.priorities)
    buffer.priorities.write(path, by=by)
    table = pd.read_csv(path).to_numpy() if name.endswith("csv") else np.loadtxt(path)
    assert table[:, 0].tolist() == (list(before) if by == "id" else [0, 1, 2, 3, 4])
    np.testing.assert_allclose(table[:, 1], list(before.values()))
    buffer.priorities[buffer.ids()] = 1.0
    buffer.priorities.read(path)
    assert dict(buffer.priorities) == before


@pytest.mark.parametrize("name", ["table.txt", "table.csv"])
def test_the_table_of_an_empty_buffer_is_read_and_changes_nothing(name, tmp_path):
    pt.ReplayBuffer(5).priorities.write(tmp_path / name)
    buffer = wrapped()
    before = dict(buffer.priorities)
    buffer.priorities.read(tmp_path / name)
    assert dict(buffer.priorities) == before


def three_items():
    buffer = pt.ReplayBuffer(5)
    buffer.extend({"key": np.arange(3)})
    return buffer


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "0 0.5\n2 12.25",
        "0.000000000000000000e+00 5.000000000000000000e-01\n2.0e+00 1.225e+01\n",
        "Index,Priority\r\n0,0.5\r\n,\r\n\r\n2,12.25\r\n",
        'Priorités, run 7\n\n"ID";"Priority"\n0;0,5\n2;12,25\n',
        "sep=;\npriority;id\n0.5;0\n12.25;2\n",
        ",id,priority,age\n0,0,0.5,2\n1,2,12.25,0\n",
        '0, "0,5"\r2, "12,25"\r',
        "After 3 epochs\n  0\t0.5\t\n# a remark\n  2\t12.25\t\n",
        "0 0,5\n2 12,25\n",
    ],
)
def test_tables_as_people_save_them(text, encoding, tmp_path):
    buffer = three_items()
    (tmp_path / "table").write_bytes(text.encode(encoding))
    buffer.priorities.read(tmp_path / "table")
    assert dict(buffer.priorities) == {0: 0.5, 1: 1.0, 2: 12.25}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("0 2\n1 nan", "line 2: the priority 'nan'"),
        ("0 2\n1 -1", "line 2: the priority '-1'"),
        ("0 2\n1.5 1", "line 2: '1.5' is no id"),
        ("O 2\n1 1", "line 1: 'O' is no id"),
        ("0 2\n0 3", "line 2: 0 was already on line 1"),
        ("0 2\n1 1\n2", "line 3: the priority ''"),
        ("0,\n1,1\n2,1", "line 1: the priority ''"),
        ("0,2\n1,0,5", "line 2: 3 values, not 2"),
        ("0;2\n1;1,234", "could be 1234 or 1.234"),
        ("0 2\n4 1", 'line 2: none of the 3 stored items has the id 4.*by="position"'),
        ("position,priority\n0,2\n3,1", "line 3: none of the 3 stored items has the position 3"),
        ("PK\x03\x04\0\0\0", "not a text file"),
    ],
)
def test_a_bad_table_names_its_line_and_changes_nothing(text, message, tmp_path):
    buffer = three_items()
    (tmp_path / "table").write_text(text)
    with pytest.raises(ValueError, match=message):
        buffer.priorities.read(tmp_path / "table")
    assert list(buffer.priorities.values()) == [1, 1, 1]
