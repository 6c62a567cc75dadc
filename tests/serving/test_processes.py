"""Real actors and learners, which end, fork and are killed."""

import multiprocessing
import os
import shutil
import signal
import time
from contextlib import contextmanager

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
    buffer = pt.ReplayBuffer(999, episodes=pt.Episodes())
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
        pipe.send(server.client())
        pipe.recv()  # The client has connected, so this child inherits the other end.
        with running(time.sleep, LONG * 3) as child:
            pipe.send(child.pid)
            time.sleep(LONG * 3)


def test_a_stopped_learner_brings_a_timeout_and_a_dead_one_an_error():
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


def test_actors_are_killed_and_replaced_and_every_flushed_item_arrives_once():
    counts = soak(kills=6, method="fork")
    assert counts["arrived"] >= counts["flushed"] > 0
