from types import SimpleNamespace

import pytest

from experiments.benchmark import timing


@pytest.mark.parametrize("stall_at", range(0, 80, 5))
def test_a_stall_while_a_turn_is_sized_does_not_shorten_the_turns(monkeypatch, stall_at):
    clock, turns = [0.0], []

    def step(_):
        clock[0] += 0.5 if next(calls) == stall_at else timing.TURN_SECONDS / 100

    def inputs(count):
        turns.append(count)
        return range(count)

    calls = iter(range(10**6))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(timing.gc, "collect", lambda: 0)
    times = dict(timing.race({"only": timing.Task(step, inputs)}, rounds=2))
    assert turns[-1] >= 100
    assert times["only"][-1] == pytest.approx(1e6 * timing.TURN_SECONDS / 100)
