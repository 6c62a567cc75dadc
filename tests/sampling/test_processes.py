"""A buffer that a child process inherits or is handed."""

import multiprocessing
import os
import threading
import warnings

import numpy as np
import pytest

import pertools as pt

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")


def filled(seed=0):
    buffer = pt.ReplayBuffer(1000, seed=seed)
    buffer.extend({"x": np.arange(1000), "y": np.arange(1000)})
    return buffer


def in_child(method, target, *arguments):
    context = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=target, args=(*arguments, sender), daemon=True)
    child.start()
    try:
        assert receiver.poll(120), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def report_newest(buffer, sender):
    sender.send(buffer.at([-2, -1])["x"].tolist())


@needs_fork
def test_a_fork_waits_for_another_threads_change():
    buffer, started = filled(), threading.Event()

    def change():
        with buffer.lock:
            buffer.add({"x": -1, "y": 0})
            started.set()
            threading.Event().wait(0.2)
            buffer.add({"x": -2, "y": 0})

    thread = threading.Thread(target=change)
    thread.start()
    started.wait()
    assert in_child("fork", report_newest, buffer) == [-1, -2]
    thread.join()


# joblib registers methods of its own.
START_METHODS = [m for m in multiprocessing.get_all_start_methods() if not m.startswith("loky")]


def report_warnings(buffer, sender):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        buffer.sample(2)
        while_reading = len(caught)
        buffer.add({"x": 1, "y": 1}), buffer.add({"x": 2, "y": 2})
    sender.send((while_reading, [str(warning.message) for warning in caught]))


@pytest.mark.parametrize("method", START_METHODS)
def test_a_child_that_changes_its_copy_is_told_once(method):
    while_reading, messages = in_child(method, report_warnings, filled())
    assert while_reading == 0
    assert len(messages) == 1
    assert "private copy" in messages[0]
    assert "serve" in messages[0]


def test_reseed_starts_the_stream_of_that_seed():
    sampler, fresh = filled(seed=1).sampler, filled(seed=7).sampler
    sampler.sample(5)
    with pytest.raises(ValueError, match="seed must be"):
        sampler.reseed(-1)
    sampler.reseed(7)
    assert sampler.sample(50).ids.tolist() == fresh.sample(50).ids.tolist()


class Batches:
    def __init__(self, buffer):
        self.buffer = buffer

    def __len__(self):
        return 2

    def __getitem__(self, _):
        return self.buffer.sample(8).ids


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_each_data_loader_worker_and_epoch_has_its_own_draws(method):
    torch = pytest.importorskip("torch")

    def batches(epochs):
        loader = torch.utils.data.DataLoader(
            Batches(filled()),
            batch_size=None,
            num_workers=2,
            multiprocessing_context=method,
            generator=torch.Generator().manual_seed(0),
        )
        return [tuple(batch.tolist()) for _ in range(epochs) for batch in loader]

    if method == "spawn":  # Its workers take seconds to start.
        assert len(set(batches(1))) == 2
    else:
        assert len(set(batches(2))) == 4
        assert batches(2) == batches(2)
