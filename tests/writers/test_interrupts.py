"""Writers under Ctrl-C and under threads."""

import copy
import itertools
import sys
import threading

import numpy as np
import pytest

import pertools as pt
from tests.writers.naive import Episodes, assert_holds, flushed, items_of, random_steps

WRITING = ("pertools.writers.pending", "pertools.writers.steps", "pertools.buffer.contents")


def interrupted(call, line):
    """Run `call` with a KeyboardInterrupt before this line of WRITING; say whether it came."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith(WRITING):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("scheme", [pt.Proportional(), pt.PSER()], ids=["plain", "linked"])
def test_after_ctrl_c_a_step_has_happened_whole_or_not_at_all(scheme):
    steps = list(random_steps(2, 8, end_chance=0))
    steps[4]["terminated"][0] = True
    base = pt.StepWriter(pt.ReplayBuffer(99, scheme), pt.NStep(3, 0.9), num_envs=2)
    for rows in steps[:4]:
        base.add(rows)

    errors = [1.0, 2.0]  # The earlier steps have none, so the items go in several parts.

    def finished(writer):
        for rows in steps[writer.steps :]:
            writer.add(rows, errors)
        ids = writer.buffer.ids()
        writer.buffer.update(ids, 10.0 ** np.arange(len(ids)))
        return writer.buffer.sampler.columns(), flushed(writer)

    expected, happened = finished(copy.deepcopy(base)), set()
    for line in itertools.count():
        writer = copy.deepcopy(base)
        if not interrupted(lambda writer=writer: writer.add(steps[4], errors), line):
            break
        happened.add(writer.steps - 4)
        np.testing.assert_equal(finished(writer), expected)
    assert happened == {0, 1}


def test_actors_write_while_a_learner_samples():
    buffer, part, episodes = pt.ReplayBuffer(9999, pt.PSER(), seed=0), pt.NStep(3, 0.9), []

    def act(number):
        writer, own = pt.StepWriter(buffer, part, num_envs=2), Episodes(2)
        for rows in random_steps(2, 300, seed=number):
            rows["obs"] += number * 1000
            rows["next_obs"] += number * 1000
            writer.add(rows)
            own.add(rows)
        writer.end_episode()
        episodes.extend(own.cut())

    actors = [threading.Thread(target=act, args=(number,)) for number in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for actor in actors:
            actor.start()
        while any(actor.is_alive() for actor in actors):
            if len(buffer):
                batch = buffer.sample(8)
                buffer.update(batch.ids, batch.data["reward"])
    finally:
        sys.setswitchinterval(interval)
    assert len(buffer) == 1800
    assert_holds(buffer, items_of(episodes, part))
