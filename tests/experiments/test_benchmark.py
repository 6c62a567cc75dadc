from itertools import count
from pkgutil import resolve_name
from statistics import median
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from analysis import benchmark as page
from experiments.benchmark import cases, table, timing
from experiments.benchmark.checkouts import process_in


@pytest.mark.parametrize("slow", [range(0), range(10, 11), range(90)], ids=["none", "one", "all"])
def test_slow_first_steps_do_not_shorten_the_later_turns(monkeypatch, slow):
    clock, turns, calls, usual = [0.0], [], count(), timing.TURN_SECONDS / 100

    def step(_):
        clock[0] += 0.5 if next(calls) in slow else usual

    def inputs(steps):
        turns.append(steps)
        return range(steps)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    times = dict(timing.race({"only": timing.Task(step, inputs)}, rounds=41))
    assert 100 <= turns[-1] <= 130  # with the warm-up
    assert median(times["only"]) == pytest.approx(1e6 * usual)


def test_a_partial_run_replaces_only_its_own_rows(tmp_path):
    path = tmp_path / "table.csv"
    for case, values in (("growth", [1, 2, 9]), ("frames", [5]), ("growth", [7])):
        table.merge(path, case, [table.row("cycle", "ours", values, "µs", batch=32)])
    assert pd.read_csv(path).set_index("case")["median"].to_dict() == {"frames": 5, "growth": 7}


def test_a_target_is_met_only_by_all_its_values():
    rows = [table.row("cycle", "2^20", [10], "µs", batch=n) for n in (32, 256, 4096)]

    def line(*times):
        sizes = zip(times, (32, 256, 4096), strict=False)
        larger = [table.row("cycle", "2^24", [time], "µs", batch=n) for time, n in sizes]
        found = cases.targets_of(pd.DataFrame(rows + larger).assign(case="growth"))
        return table.targets_table(found).splitlines()[-1]

    assert line(10, 20, 25).endswith("| ≤ 2.5 | 1.00 / 2.00 / 2.50 | yes |")
    assert line(10, 26, 20).endswith("| **no** |")
    assert line(10, 20).endswith("| 1.00 / 2.00 / – | not measured |")


def test_a_machine_that_changes_speed_within_a_round_does_not_turn_a_ratio_over():
    ours, theirs = np.array([1, 1, 2, 2, 2]), 1.25 * np.array([1, 1, 1, 2, 2])
    rows = [table.row("cycle", "ours", ours, "µs"), table.row("cycle", "theirs", theirs, "µs")]
    assert table.Medians(pd.DataFrame(rows)).ratios("cycle", "theirs", "ours") == [1.25]


@pytest.mark.parametrize("name", cases.NAMES)
def test_a_case_claims_nothing_that_was_not_measured(name):
    nothing = table.Medians(pd.DataFrame(columns=table.COLUMNS))
    assert {target.verdict for target in cases.load(name).targets(nothing)} == {"not measured"}


def test_the_page_has_a_place_for_each_part_of_the_stored_table():
    for name, text in page.parts(pd.read_csv(table.STORED)).items():
        assert text
        assert f"<!-- {name} -->" in page.PAGE.read_text(encoding="utf-8")


def test_a_process_imports_the_package_of_the_other_checkout(tmp_path):
    (tmp_path / "pertools").mkdir()
    (tmp_path / "pertools/__init__.py").write_text("__version__ = 'other'")
    with process_in(tmp_path) as process:
        assert process.submit(resolve_name, "pertools:__version__").result() == "other"
