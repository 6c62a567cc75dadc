"""One set of rules for a trace and a priority table."""

import numpy as np
import pytest

import pertools as pt
from pertools.study import Trace
from pertools.support import text


def as_trace(path):
    return Trace(path, column="priority").errors.tolist()


def as_priorities(path):
    buffer = pt.ReplayBuffer(300)
    buffer.extend({"key": np.arange(300)})
    buffer.priorities[buffer.ids()] = 0
    buffer.priorities.read(path)
    return [value for value in buffer.priorities.values() if value]


@pytest.fixture(params=[as_trace, as_priorities])
def read(request, tmp_path):
    def read_text(content):
        (tmp_path / "table.csv").write_text(content, encoding="utf-8")
        return request.param(tmp_path / "table.csv")

    return read_text


def test_a_comma_before_three_digits_is_decimal_only_if_its_column_shows_that(read):
    assert read("id;priority\n0;1,234\n1;0,500\n") == [1.234, 0.5]
    with pytest.raises(ValueError, match=r"line 2: '1,234' could be 1234 or 1\.234"):
        read("id;priority\n0;1,234\n1;2\n")
    with pytest.raises(ValueError, match="line 2 has a decimal comma and line 3 a decimal point"):
        read("id;priority\n0;1,234\n1;2.5\n")


@pytest.mark.parametrize("odd", ["", "#7,0.5,", " , ", "id,priority,note"])
def test_a_long_file_keeps_every_digit_and_its_line_numbers(read, odd):
    values = np.random.default_rng(0).lognormal(0, 9, 300).tolist()
    rows = [f'{key},{value!r},"a\nb"' if key == 240 else f"{key},{value!r},c"
            for key, value in enumerate(values)]  # fmt: skip
    lines = ["id,priority,note", *rows[:250], odd, *rows[250:]]
    assert read("\n".join(lines)) == values
    with pytest.raises(ValueError, match=r"line 303: .*'1x'"):
        read("\n".join([*lines[:-1], "299,1x,c"]))


def test_an_open_quotation_mark_does_not_swallow_the_rest(read):
    with pytest.raises(ValueError, match="line 2: a quotation mark is not closed"):
        read('id,priority,note\n0,1,"big\n1,2,small\n')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_table_with_text_columns_keeps_its_text_and_lines(tmp_path, encoding):
    content = 'Résultats\r\n\r\nName;State;Score\r\n"a;b";done;0,5\r\n\r\ncafé 2;failed;\r\n'
    path = tmp_path / "scores.csv"
    path.write_bytes(content.encode(encoding))
    table = text.read_table(path, lambda row: "Score" in row)
    assert table.Name.to_dict() == {4: "a;b", 6: "café 2"}
    np.testing.assert_equal(text.numbers(path, table, 2).to_numpy(), [0.5, np.nan])


@pytest.mark.parametrize("content", ["δ\n1\n", "α", 'name = "α × β"', "é;1\n", "优先,1\n", "−1\n"])
def test_short_utf8_is_not_taken_for_another_encoding(tmp_path, content):
    (tmp_path / "short").write_text(content, encoding="utf-8")
    assert text.read_text(tmp_path / "short") == content
