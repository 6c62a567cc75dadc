import numpy as np
import pandas as pd
import pytest

from pertools.study import Trace

ERRORS = [0.5, -1.25, 3.0]


def read(tmp_path, text, encoding="utf-8", **options):
    path = tmp_path / "errors.csv"
    path.write_bytes(text.encode(encoding))
    return Trace(path, **options).errors.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "index,td_error\n0,0.5\n1,-1.25\n2,3\n",
        "\ufeffIndex , TD Error\r\n0, 0.5\r\n\r\n1, -1.25\r\n,\r\n2, 3e0",
        "sep=;\nindex;td_error\n0;0,5\n1;\N{MINUS SIGN}1,25\n2;3\n",
        'Run of 3 May, 2024\n\n"td_error","reward"\n"0,5",1\n"-1,25",1\n3,1\n',
        "step\tloss\n0\t.5\n1\t-1.25\n2\t+3.\n",
        "# index td_error\n0   0.5\n1 -1.25\n2   3\n",
        "0.5\n-1.25\n3\n",
        "0.5\n# a note, with a comma\n-1.25\n3\n",
        "my errors\n0.5\n-1.25\n3\n",
        "0,0.5\n1,-1.25\n2,3\n",
        ",0\n0,0.5\n1,-1.25\n2,3\n",
        "td_error\n0,5\n-1,25\n3\n",
        "index,td_error,\n0,0.5,\nindex,td_error,\n1,-1.25,\n2,3,\n",
    ],
)
def test_text_as_people_save_it(tmp_path, text):
    assert read(tmp_path, text) == ERRORS


def test_utf16(tmp_path):
    assert read(tmp_path, "δ\tr\n0.5\t1\n-1.25\t1\n3\t1\n", "utf-16") == ERRORS


@pytest.mark.parametrize("column", ["b", "B", 1])
def test_a_column_by_name_or_position(tmp_path, column):
    assert read(tmp_path, "a,b\n7,0.5\n7,-1.25\n7,3\n", column=column) == ERRORS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n7,0.5\n7,1\n", "which of the columns"),
        ("0,5\n7,25\n", "which of the columns"),
        ("index,td_error\n0,0.5\n1,nan\n", "line 3: 'nan'"),
        ("index,td_error\n0,0.5\n1,\n2,1\n", "line 3: ''"),
        ("index,td_error\n0,n/a\n1,2\n", "line 2: 'n/a'"),
        ("0.5x\n1\n2\n", "line 1: '0.5x'"),
        ("index,td_error\n0,0.5\n1,1\nTotal,1.5\n", "line 4: 'Total'"),
        ("index,td_error\n0,0,5\n1,1,25\n", "line 2: 3 values, not 2"),
        ("index;td_error\n0;0.5\n1;1,234\n", "decimal comma"),
        ("index,td_error\n", "no numbers"),
        ("", "no numbers"),
    ],
)
def test_what_is_ambiguous_or_bad_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_npy_and_parquet(tmp_path):
    np.save(tmp_path / "flat.npy", np.array(ERRORS, dtype=">f2"))
    np.save(tmp_path / "tall.npy", np.array(ERRORS)[:, None])
    pd.DataFrame({"reward": 1, "td_error": ERRORS}, index=[4, 2, 9]).to_parquet(
        tmp_path / "t.parquet"
    )
    for name in ("flat.npy", "tall.npy", "t.parquet"):
        assert Trace(tmp_path / name).errors.tolist() == ERRORS


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([1.0, np.inf]), "error 1 .* is inf"),
        (np.ones((3, 2)), "which of the columns"),
        (np.ones((2, 2, 2)), "shape"),
        (np.array([1j]), "real numbers"),
        (np.array([{}], dtype=object), "not an NPY file of numbers"),
        (np.array([]), "no errors"),
    ],
)
def test_a_bad_array_is_refused(tmp_path, array, message):
    np.save(tmp_path / "errors.npy", array)
    with pytest.raises(ValueError, match=message):
        Trace(tmp_path / "errors.npy")
