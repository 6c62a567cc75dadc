from itertools import count
from statistics import median
from types import SimpleNamespace

import pytest

from experiments.benchmark import timing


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
