"""Real actors and learners, which end, fork and are killed."""

import multiprocessing
import os
import shutil
import signal
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import pertools as pt
from experiments.audits.actor_soak import soak

LONG = 120  # seconds that only a hang takes
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")
FORK = multiprocessing.get_context("fork")


@contextmanager
def running(target, *arguments, context=FORK):
    process = context.Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def received(pipe):
    assert pipe.poll(LONG)
    return pipe.recv()


def add_and_end(client, first):
    for tag in range(first, first + 100):
        client.add({"tag": tag}, float(tag))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_an_actor_that_just_ends_has_sent_its_own_items_and_no_others(method):
    buffer = pt.ReplayBuffer(999, episodes=pt.Episodes(), end_flags={})
    with pt.serve(buffer, delay=0.5) as server, server.client() as client:
        add_and_end(client, 0)  # Most of these are still in its outbox when it is copied.
        with running(
            add_and_end, client, 200, context=multiprocessing.get_context(method)
        ) as actor:
            actor.join(LONG)
            assert actor.exitcode == 0
        add_and_end(client, 100)
    pairs = buffer.get(buffer.ids(), view=pt.Window(2))
    first, linked = pairs["tag"][:, 0], pairs["mask"][:, 1]
    assert sorted(first) == list(range(300))
    assert sorted(first[~linked]) == [199, 299]
    assert (pairs["tag"][linked, 1] == first[linked] + 1).all()
    assert (buffer.snapshot().error == first).all()


def add_five_hundred(client):
    for tag in range(500):
        client.add({"tag": tag})


@pytest.mark.parametrize("ending", ["wait", "close", "delay"])
def test_a_pool_that_is_terminated_loses_no_item(ending):
    buffer = pt.ReplayBuffer(9999)
    with pt.serve(buffer, delay=0.01 if ending == "delay" else 3600) as server:
        with FORK.Pool(2) as pool:
            pool.map(add_five_hundred, [server.client() for _ in range(4)])
        if ending == "wait":
            server.wait(1)
            assert len(buffer) == 2000
        deadline = time.monotonic() + LONG
        while ending == "delay" and len(buffer) < 2000:
            assert time.monotonic() < deadline
            time.sleep(0.005)
    assert np.bincount(buffer.at(slice(None))["tag"]).tolist() == [4] * 500


def add_and_die(client):
    for x in (1.0, 2.0, np.nan, 3.0):
        client.add({"x": x})
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("raiser", ["wait", "close"])
def test_a_killed_actors_items_are_stored_and_the_server_raises_its_refusal_once(raiser):
    buffer = pt.ReplayBuffer(9, storage=pt.Finite())
    with pt.serve(buffer, delay=3600) as server:
        with running(add_and_die, server.client()) as actor:
            actor.join(LONG)
            assert actor.exitcode == -signal.SIGKILL
        with pytest.raises(ValueError, match="must be finite"):
            server.wait(1) if raiser == "wait" else server.close()
    assert buffer.at(slice(None))["x"].tolist() == [1, 2, 3]


def test_an_actor_soon_notices_that_the_learner_has_died():
    here, there = FORK.Pipe()

    def learn():
        there.send(pt.serve(pt.ReplayBuffer(9)).client())
        time.sleep(LONG)

    with running(learn):
        client = received(here)
        client.add({"x": 0.0})
    shutil.rmtree(os.path.dirname(client.__reduce__()[1][0].__reduce__()[1][0]))
    time.sleep(0.06)
    with pytest.raises(ConnectionError, match="has died"):
        client.add({"x": 1.0})


def test_a_child_that_closes_the_server_closes_only_its_own_copy():
    buffer = pt.ReplayBuffer(9)
    with pt.serve(buffer) as server, server.client() as client:
        client.add({"tag": 0})
        with running(lambda: (client.close(), server.close())) as child:
            child.join(LONG)
            assert child.exitcode == 0
        client.add({"tag": 1})
        assert (len(client), len(server.client())) == (2, 2)


def learner_with_a_child(pipe):
    with pt.serve(pt.ReplayBuffer(999), samples_per_add=1, gather=4) as server:
        with suppress(TimeoutError):
            server.wait(1, timeout=0)
        pipe.send(server.client())
        pipe.recv()  # The client has connected, so this child inherits the other end.
        with running(time.sleep, LONG * 3) as child:
            pipe.send(child.pid)
            time.sleep(LONG * 3)


def test_a_stopped_learner_brings_a_timeout_and_a_dead_one_an_error(monkeypatch):
    monkeypatch.setattr("pertools.serving.outbox.GRACE", 0.05)
    here, there = FORK.Pipe()
    with running(learner_with_a_child, there) as learner:
        client = received(here)
        client.extend({"x": np.zeros(50)})
        here.send("connected")
        orphan = received(here)
        try:
            client.add({"x": 1.0})  # held back
            os.kill(learner.pid, signal.SIGSTOP)
            for wait in (client.flush, client.close):
                with pytest.raises(TimeoutError):
                    wait(0.05)
            learner.kill()
            for call in (
                lambda: client.flush(LONG),
                lambda: client.add({"x": 2.0}),
                lambda: client.wait(1, LONG),
                lambda: client.sample(1),
            ):
                with pytest.raises(ConnectionError, match="has died"):
                    call()
        finally:
            os.kill(orphan, signal.SIGKILL)
            shutil.rmtree(os.path.dirname(client.__reduce__()[1][0].__reduce__()[1][0]))


def test_the_ape_x_example_runs_and_its_actors_end_with_the_server():
    pytest.importorskip("torch"), pytest.importorskip("gymnasium")
    from experiments.examples.apex_cartpole import train

    assert train(updates=20, actors=1, seed=0) > 0
    assert not multiprocessing.active_children()


def test_actors_are_killed_and_replaced_and_every_added_item_arrives_once():
    counts = soak(kills=6, method="fork")
    assert counts["arrived"] >= counts["added"] > 0
