"""Clients in the server's own process, against a buffer that is called directly."""

import copy
import gc
import os
import pickle
import socket
import stat
import struct
import sys
import threading
import time
import weakref
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing.connection import answer_challenge, deliver_challenge
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

import pertools as pt
from pertools.serving import Client, sockets
from pertools.serving.sockets import SocketRoute
from pertools.serving.spool import Spool

LONG = 120  # seconds that only a hang takes
NEVER = 3600  # a delay that leaves the sending to flush
Step = namedtuple("Step", "obs tag")


@dataclass(frozen=True)
class Doubt(pt.Scheme):
    signals = {"std": 1.0}  # noqa: RUF012
    depends_on = ("priority", "std")

    def mass(self, items):
        return items.priority / (items.std + 0.1)


class Unreadable:
    def __reduce__(self):
        return int, ("this fails where it is unpickled",)


def item(tag, **more):
    return {"tag": tag, "obs": np.full(3, tag, np.float32), **more}


def tags(buffer):
    return buffer.at(slice(None))["tag"].tolist()


def eventually(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def begin_learning(server):
    with pytest.raises(TimeoutError):
        server.wait(1, timeout=0)


def in_threads(*jobs):
    failures = []

    def run(job):
        try:
            job()
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=run, args=(job,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(LONG)
    assert not any(thread.is_alive() for thread in threads)
    assert failures == []


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    eventually(lambda: not any(t.name.startswith("pertools") for t in threading.enumerate()))


@pytest.mark.parametrize("gather", [1, 7, None])
def test_every_call_does_what_it_does_on_the_buffer(gather):
    buffer = pt.ReplayBuffer(150, Doubt(), seed=0, episodes=pt.Episodes())
    twin, rng = copy.copy(buffer), np.random.default_rng(0)
    with pt.serve(buffer, gather=gather) as server, server.client() as client:
        for tag in range(200):
            error = [None, rng.normal(), np.float32(2), np.array([3])][rng.integers(4)]
            options = [{}, {}, {"signals": {"std": rng.random(), "other": "ignored"}}][tag % 3]
            options |= {"pinned": True} if tag % 97 == 5 else {}
            options |= {"signals": {"std": 2}} if tag % 10 == 0 else {}
            # The reward starts as an integer, and the observation often needs converting.
            step = item(tag, reward=1 if tag < 50 else tag / 4, done=bool(rng.random() < 0.1))
            step["obs"] = [step["obs"], step["obs"].tolist(), np.float64(step["obs"])][tag % 7 % 3]
            for target in (client, twin):
                target.add(step, error, **options)
                if tag % 40 == 3:
                    target.extend([step, step], [1.0, 2.0], signals={"std": [3, 4]})
                if tag % 50 == 7:
                    target.end_episode()
                if tag % 60 == 59:
                    batch = target.sample(5, beta=0.3, view=pt.Window(3, before=1))
                    target.update(batch.ids, batch.data["reward"], reduce="max")
                    target.update(batch.ids, None, signals={"std": batch.weights})
                    target.set(batch.ids, {"tag": -np.arange(5)})
        assert len(client) == len(twin) == 150
        pd.testing.assert_frame_equal(buffer.snapshot(), twin.snapshot())
        view = pt.Window(4)
        np.testing.assert_equal(client.get(twin.ids(), view=view), twin.get(twin.ids(), view=view))
        np.testing.assert_equal(tuple(client.sample(9)), tuple(twin.sample(9)))
        with pytest.raises(ValueError, match="never issued"):
            client.update([10**9], [1.0])


@pytest.mark.parametrize(
    ("form", "storage"),
    [
        (lambda tag: float(tag), None),
        (lambda tag: Step({"x": np.arange(2.0) + tag}, tag), None),
        (lambda tag: {"tag": tag, "text": f"item {tag}"}, None),
        (lambda tag: {"tag": tag, "info": {f"key {tag}": [tag]}}, pt.Objects("info")),
        (lambda tag: {tag: (tag,)}, pt.Objects()),
        (lambda tag: {"obs": np.full((2, 4, 4), tag, np.uint8)}, pt.Frames()),
        (lambda tag: {"row": pd.Series({"a": tag, "b": 0.5}).iloc[:: tag % 2 * 2 - 1]}, None),
    ],
)
def test_items_of_any_form(form, storage):
    buffer, twin = (pt.ReplayBuffer(20, storage=storage) for _ in range(2))
    with pt.serve(buffer) as server, server.client() as client:
        for target in (client, twin):
            for tag in range(4):
                target.add(form(tag))
            target.extend([form(tag) for tag in range(4, 7)], rows=True)
            target.extend([])
        np.testing.assert_equal(client.get(twin.ids()), twin.get(twin.ids()))


def test_large_arrays_in_any_order_of_axes():
    film = np.arange(3 * 200 * 200.0).reshape(3, 200, 200)
    buffer = pt.ReplayBuffer(9)
    with pt.serve(buffer) as server, server.client() as client:
        for columns in (np.asfortranarray(film), film, film.transpose(0, 2, 1)):
            client.extend({"x": columns})
            assert np.array_equal(client.get(len(client) - 3 + np.arange(3))["x"], columns)


def test_pandas_labels_that_come_after_an_example_are_matched():
    buffer = pt.ReplayBuffer(9, example={"row": np.zeros(2)})
    with pt.serve(buffer) as server, server.client() as client:
        client.add({"row": pd.Series({"a": 1.0, "b": 2.0})})
        client.add({"row": pd.Series({"b": 2.0, "a": 1.0})})
        client.extend({"row": pd.DataFrame({"b": [2.0], "a": [1.0]})})
    assert buffer.at(slice(None))["row"].tolist() == [[1, 2]] * 3


def test_a_served_buffer_is_freed_without_the_cycle_collector():
    buffer = pt.ReplayBuffer(9, example=item(0), storage=pt.Finite())
    gone = weakref.ref(buffer)
    gc.disable()
    try:
        with pt.serve(buffer) as server:
            client = server.client()
            client.add(item(0))
            client.add(item(0) | {"obs": np.full(3, np.nan, np.float32)})
            assert len(client) == 1
            with pytest.raises(ValueError, match="must be finite"):
                client.close()
        del buffer, server
        assert gone() is None
    finally:
        gc.enable()


def test_a_buffer_on_a_device_is_served():
    torch = pytest.importorskip("torch")
    buffer = pt.ReplayBuffer(9, storage=pt.Device("cpu"))
    with pt.serve(buffer) as server, server.client() as client:
        for tag in range(3):
            client.add(item(tag))
        batch = client.sample(6)
        client.update(batch.ids, batch.data["tag"] + 1)
        assert torch.equal(batch.data["obs"][:, 0], batch.data["tag"].float())
    assert buffer.snapshot().error.tolist() == [1, 2, 3]


def test_tensors_travel_as_numbers():
    torch = pytest.importorskip("torch")
    buffer, values = pt.ReplayBuffer(9), torch.arange(6.0, requires_grad=True).reshape(3, 2)
    with pt.serve(buffer) as server, server.client() as client:
        client.add({"x": values[0]}, values[0, 1])
        client.add({"x": values[1]})
        client.extend({"x": values[2:]}, values[2, :1])
        client.update(torch.tensor([1]), values[1, :1])
    assert buffer.at(slice(None))["x"].tolist() == values.tolist()
    assert buffer.snapshot().error.tolist() == [1, 2, 4]


def test_items_are_copied_at_the_call_and_gathered_until_a_flush():
    buffer, obs = pt.ReplayBuffer(9, example=item(0)), np.zeros((1, 3), np.float32)
    with pt.serve(buffer, delay=NEVER) as server, server.client() as client:
        assert client.add({"tag": 0, "obs": obs[0]}) is None
        obs += 1
        assert client.extend({"tag": [1], "obs": obs}) is None
        obs += 1
        with pickle.loads(pickle.dumps(client)) as other:
            assert len(other) == 0
        client.flush()
        assert buffer.at(slice(None))["obs"][:, 0].tolist() == [0, 1]


def test_an_idle_clients_items_arrive_even_if_it_is_dropped():
    buffer = pt.ReplayBuffer(9, example=item(0))
    with pt.serve(buffer) as server:
        client = server.client()
        for tag in range(2):
            client.add(item(tag))
            eventually(lambda: len(buffer) == tag + 1)  # noqa: B023
        client.add(item(2))
        del client
        eventually(lambda: len(buffer) == 3)


def test_what_the_client_can_tell_is_refused_at_once():
    buffer = pt.ReplayBuffer(9)
    with pt.serve(buffer, delay=NEVER) as server, server.client() as client:
        with pytest.raises(ValueError, match="at least one field"):
            client.add({})
        client.add(item(0))
        for message, call in {
            "missing the field 'obs'": lambda: client.add({"tag": 1}),
            "must have shape": lambda: client.add({"tag": 1, "obs": [1.0]}),
            "must be numbers": lambda: client.add(item(1) | {"tag": "one"}),
            "NaN": lambda: client.add(item(1), np.nan),
            "position 1 holds inf": lambda: client.extend([item(1), item(2)], [1, np.inf]),
            "expected length 1": lambda: client.extend([item(1)], [1, 2]),
            "no argument 'follows'": lambda: client.extend([item(1)], follows=[0]),
            "timeout must be": lambda: client.flush(-1),
        }.items():
            with pytest.raises((ValueError, TypeError), match=message):
                call()
    assert tags(buffer) == [0]


def test_a_refusal_drops_only_its_own_call_and_reaches_only_its_own_client():
    buffer = pt.ReplayBuffer(
        99, example=item(0), storage=pt.Finite(), episodes=pt.Episodes(), end_flags={}
    )
    bad = {"tag": -1, "obs": np.full(3, np.nan, np.float32)}
    with pt.serve(buffer, delay=NEVER) as server, server.client() as other:
        client = server.client()
        other.add(item(10))
        for step in (item(0), item(1), bad, item(2), bad, item(3)):
            client.add(step)
        with pytest.raises(ValueError, match="must be finite") as caught:
            client.flush()
        assert "refused 2 calls" in caught.value.__notes__[0]
        assert tags(buffer) == [0, 1, 2, 3]
        linked = buffer.get(buffer.ids(), view=pt.Window(2))["mask"][:, 1]
        assert linked.tolist() == [True, False, False, False]

        client.add(bad)
        assert len(client) == 4
        with pytest.raises(ValueError, match="must be finite"):
            client.add(item(4))
        client.add(bad)
        with pytest.raises(ValueError, match="must be finite"):
            client.close()
        with pytest.raises(ConnectionError, match="client is closed"):
            client.add(item(5))
    assert tags(buffer) == [0, 1, 2, 3, 4, 10]


@pytest.mark.parametrize("with_errors", [False, True])
def test_of_several_extends_only_the_bad_one_is_dropped(with_errors):
    buffer = pt.ReplayBuffer(99, storage=pt.Finite())
    with pt.serve(buffer, delay=NEVER, gather=20) as server, server.client() as client:
        values = np.zeros(3)  # It is used again, so each call must copy it.
        for first in range(0, 60, 3):
            values[:] = first + np.arange(3)
            columns = {"tag": values, "reward": np.where(values == 7, np.nan, 0)}
            with pytest.raises(ValueError, match="must be finite") if first == 6 else nullcontext():
                client.extend(columns, values if with_errors else None)
    assert tags(buffer) == [*range(6), *range(9, 60)]
    assert (buffer.snapshot().error == tags(buffer)).all() == with_errors


def test_an_object_that_the_server_cannot_read_is_one_refusal():
    buffer = pt.ReplayBuffer(9, storage=pt.Objects())
    with pt.serve(buffer, delay=NEVER) as server, server.client() as client:
        for value in ("first", Unreadable(), "last"):
            client.add(value)
        with pytest.raises(ValueError, match="where it is unpickled"):
            client.flush()
    assert buffer.at(slice(None)).tolist() == ["first", "last"]


@pytest.mark.parametrize("across", [False, True])
def test_each_actor_environment_and_the_learner_have_their_own_links(across):
    buffer = pt.ReplayBuffer(999, episodes=pt.Episodes(across=across))
    with pt.serve(buffer, gather=5) as server:
        clients = [server.client() for _ in range(3)]
        writers = [pt.StepWriter(client, num_envs=2) for client in clients[:2]]
        for t in range(30):
            done = t % 10 == 9
            for i, writer in enumerate(writers):
                step = {"tag": 100 * np.array([2 * i, 2 * i + 1]) + t, "done": [done, done]}
                assert writer.add(step, errors=[t, t]) is None
            for stream, target in enumerate([clients[0], clients[2], buffer], 4):
                target.add({"tag": 100 * stream + t, "done": done}, float(t))
            clients[t % 3].flush()
        for client in clients:
            client.close()
        assert not buffer.writers
    pairs = buffer.get(buffer.ids(), view=pt.Window(2))
    first, linked = pairs["tag"][:, 0], pairs["mask"][:, 1]
    assert sorted(first) == [100 * stream + t for stream in range(7) for t in range(30)]
    assert (linked == (first % 100 != 29 if across else first % 10 != 9)).all()
    assert (pairs["tag"][linked, 1] == first[linked] + 1).all()
    assert (buffer.snapshot().error == first % 100).all()


@pytest.mark.parametrize(
    "parts", [{"n_step": pt.NStep(3, 0.5)}, {"sequences": pt.Sequences(4, overlap=2)}]
)
def test_a_writer_makes_the_same_items_through_a_client(parts):
    buffer, twin = (pt.ReplayBuffer(200, pt.PSER(), seed=0, check_gaps=False) for _ in range(2))
    rng = np.random.default_rng(0)
    with pt.serve(buffer) as server, server.client() as client:
        writers = [pt.StepWriter(target, **parts, num_envs=3) for target in (client, twin)]
        for t in range(40):
            obs, ended, errors = rng.random((3, 2)), rng.random(3) < 0.15, rng.random(3)
            step = {"obs": obs, "reward": obs[:, 0], "next_obs": obs + 1, "terminated": ended}
            for writer in writers:
                writer.add(step, errors, pinned=t == 4)
                if t % 13 == 12:
                    writer.end_episode([True, False, True])
                if t == 20:
                    writer.discard()
    for both in (buffer, twin):
        both.update(both.ids()[::5], np.full(len(both), 50.0)[::5])  # PSER follows the links.
    assert buffer.snapshot().pinned.any()
    np.testing.assert_equal(buffer.at(slice(None)), twin.at(slice(None)))
    pd.testing.assert_frame_equal(buffer.snapshot(), twin.snapshot())


@pytest.mark.parametrize("n_step", [None, pt.NStep(3, 0.5)])
def test_a_vector_environment_with_first_errors_and_signals(n_step):
    gym = pytest.importorskip("gymnasium")
    envs, rng = gym.make_vec("CartPole-v1", 3), np.random.default_rng(0)
    buffer, twin = (pt.ReplayBuffer(150, Doubt(), episodes=pt.Episodes()) for _ in range(2))
    with pt.serve(buffer, gather=7) as server, server.client() as client:
        writers = [pt.EnvWriter(target, envs, n_step=n_step) for target in (client, twin)]
        obs, _ = envs.reset(seed=0)
        for writer in writers:
            writer.reset(obs)
        for _ in range(70):
            actions, errors, stds = rng.integers(2, size=3), rng.random(3), rng.random(3)
            outcome = envs.step(actions)
            for writer in writers:
                writer.step(actions, *outcome, errors=errors, signals={"std": stds})
    snapshot = buffer.snapshot()
    assert snapshot["std"].nunique() == snapshot.error.count() == 150
    pd.testing.assert_frame_equal(snapshot, twin.snapshot())
    windows = [both.get(both.ids(), view=pt.Window(5, before=2)) for both in (buffer, twin)]
    np.testing.assert_equal(*windows)
    assert windows[0]["terminated"].any()


def test_a_writer_goes_on_after_it_raises_an_earlier_refusal():
    example = {"tag": 0.0, "done": False}
    buffer = pt.ReplayBuffer(9, example=example, storage=pt.Finite())
    with pt.serve(buffer, delay=NEVER) as server, server.client() as client:
        writer = pt.StepWriter(client)
        with pytest.raises(TypeError, match="build its writer there"):
            pickle.dumps(writer)
        client.add(example)
        client.add(example | {"tag": np.nan})
        assert len(client) == 1
        with pytest.raises(ValueError, match="must be finite"):
            writer.add(example | {"tag": 1.0})
        writer.add(example | {"tag": 2.0})
    assert (tags(buffer), writer.steps) == ([0, 1, 2], 2)


def test_a_view_may_hold_a_lambda():
    goals = {"achieved_goal": np.ones(2), "desired_goal": np.zeros(2)}
    buffer = pt.ReplayBuffer(9, episodes=pt.Episodes(), end_flags={})
    with pt.serve(buffer) as server, server.client() as client:
        client.add({"obs": goals, "next_obs": goals, "reward": 0.0})
        view = pt.Hindsight(lambda achieved, desired: (achieved + desired).sum(1), share=1)
        assert client.sample(2, view=view).data["reward"].tolist() == [4, 4]


@pytest.mark.parametrize(("width", "gather", "most"), [(1, 10, 20), (2**20, None, 16)])
def test_a_busy_learner_holds_an_actor_back(width, gather, most):
    step = {"tag": 0, "obs": np.zeros(width, np.uint8)}
    buffer, taken = pt.ReplayBuffer(32, example=step), 0
    with pt.serve(buffer, gather=gather, timeout=0.3, delay=NEVER) as server:
        client = server.client()
        eventually(lambda: answers(client))
        with buffer.lock:
            with pytest.raises(TimeoutError, match="added nothing"):
                for taken in range(100):
                    client.add(step | {"tag": taken})
            for wait, argument in ((client.flush, 0.01), (client.close, 0.01), (client.sample, 1)):
                with pytest.raises(TimeoutError):
                    wait(argument)
        client.close(LONG)
    assert 0 < taken <= most
    assert tags(buffer) == list(range(taken))


def answers(client):
    try:
        return client.layout
    except TimeoutError:
        return False


def test_a_call_that_timed_out_leaves_no_answer_for_the_next():
    buffer = pt.ReplayBuffer(9)
    buffer.extend([item(0), item(1)])
    with pt.serve(buffer, timeout=1) as server, server.client() as client:
        with buffer.lock, pytest.raises(TimeoutError):
            client.get([0])
        client.wait(1, LONG)
        assert client.get([1])["tag"] == [1]


@pytest.mark.parametrize(
    ("ratio", "n", "actors", "size", "keywords"),
    [
        (8, 32, 3, 1, {}),
        (0.25, 100, 4, 1, {}),  # A batch needs more adds than a client gathers.
        (2, 1, 1, 300, {}),  # One call is far more than the band.
        (1, 700, 20, 5, {"min_size": 200}),
        (50, 250, 2, 1, {"scheme": pt.Proportional(draw="without_replacement")}),
        (4, 16, 2, 1, {"episodes": pt.Episodes(horizon=200), "end_flags": {}}),
    ],
)
def test_draws_keep_to_the_ratio_and_nobody_waits_for_ever(ratio, n, actors, size, keywords):
    buffer, each = pt.ReplayBuffer(2000, **keywords), 1200 // actors
    ahead = []

    def act():
        with server.client() as client:
            for _ in range(each // size):
                client.add(item(0)) if size == 1 else client.extend([item(0)] * size)

    def learn():
        with server.client() as client:
            for batch in range(int(ratio * 1200 / n)):
                (client if batch % 8 == 1 else server).wait(n)
                ahead.append(len(buffer) - batch * n / ratio)
                (client if batch % 8 == 2 else buffer).sample(n)

    with pt.serve(buffer, samples_per_add=ratio, gather=16, timeout=LONG) as server:
        begin_learning(server)
        in_threads(learn, *[act] * actors)
        assert len(buffer) == 1200
        for waiter in (server, server.client()):
            with pytest.raises(TimeoutError, match="samples_per_add"):
                waiter.wait(n, timeout=0.01)
    assert min(ahead) >= n / ratio
    warm_up = 2 * 200 if keywords else 0  # No add is held until a batch can be drawn.
    assert max(ahead) <= max(n / ratio, 16, warm_up) + max(size, 16) + bool(keywords)


def test_held_adds_come_before_their_clients_own_draws_and_the_servers_end():
    buffer = pt.ReplayBuffer(999, example=item(0))
    with pt.serve(buffer, samples_per_add=1, gather=10) as server:
        begin_learning(server)
        client = server.client()
        for _ in range(2):
            client.extend([item(0)] * 50)
        with pytest.raises(TimeoutError, match="samples_per_add"):
            client.flush(timeout=0.05)
        assert len(buffer) == 50
        buffer.sample(41)
        client.flush(LONG)
        client.extend([item(1)] * 50)
        assert (len(buffer), len(client)) == (100, 150)
        client.sample(141)
        client.extend([item(2)] * 50)
        client.add(item(3))
    for call in (client.flush, lambda: client.add(item(4)), lambda: len(client)):
        with pytest.raises(ConnectionError, match="closed"):
            call()
    with pytest.raises(ConnectionError, match="closed"):
        server.wait(1)
    assert tags(buffer) == [0] * 100 + [1] * 50 + [2] * 50 + [3]


def test_an_actor_that_keeps_asking_is_held_back_all_the_same():
    buffer = pt.ReplayBuffer(999, example=item(0))
    with pt.serve(buffer, samples_per_add=1, gather=10, timeout=0.3) as server:
        begin_learning(server)
        client = server.client()
        with pytest.raises(TimeoutError, match="samples_per_add"):
            for tag in range(99):
                client.add(item(tag))
                assert len(client) == tag + 1
    assert len(buffer) == 10


def test_no_add_is_held_until_the_learner_has_drawn_or_waited():
    buffer = pt.ReplayBuffer(9999)
    with pt.serve(buffer, samples_per_add=8) as server:
        client = server.client()
        for tag in range(1000):
            client.add(item(tag))
        eventually(lambda: len(buffer) == 1000)
        buffer.sample(1)
        client.add(item(1000))
        with pytest.raises(TimeoutError, match="samples_per_add"):
            client.flush(timeout=0.02)
        assert len(buffer) == 1000


def test_threads_share_a_client_while_checkpoints_are_taken(tmp_path):
    buffer = pt.ReplayBuffer(9999, example=item(0), storage=pt.Disk(tmp_path / "disk"))

    def act(first):
        for tag in range(first, 3000, 3):
            client.add(item(tag))

    def save():
        for _ in range(3):
            buffer.save(tmp_path / "checkpoint")
            saved = pt.ReplayBuffer.load(tmp_path / "checkpoint").at(slice(None))
            assert (saved["obs"] == saved["tag"][:, None]).all()
            for first in range(3):
                own = saved["tag"][saved["tag"] % 3 == first]
                assert (own // 3).tolist() == list(range(len(own)))

    with buffer, pt.serve(buffer, gather=50) as server:
        with server.client() as client:
            in_threads(save, *(lambda first=first: act(first) for first in range(3)))
        assert sorted(tags(buffer)) == list(range(3000))


def test_only_its_own_clients_get_in_and_no_port_is_open():
    buffer, process = pt.ReplayBuffer(9), psutil.Process()
    ports = process.net_connections("inet") if hasattr(process, "net_connections") else None
    with pt.serve(buffer) as server, pt.serve(pt.ReplayBuffer(9)) as second:
        client, (path, _) = server.client(), address_of(server)
        client.add(item(0))
        assert ports is None or len(process.net_connections("inet")) <= len(ports)
        assert stat.S_IMODE(os.stat(os.path.dirname(path)).st_mode) == 0o700
        stranger = Client(SocketRoute(path, address_of(second)[1]), client.__reduce__()[1][1])
        with pytest.raises(ConnectionError):
            stranger.add(item(1))
        client.close()
        with pytest.raises(TypeError, match=r"server\.client\(\)"):
            pickle.dumps(server)
    assert tags(buffer) == [0]
    assert not os.path.exists(os.path.dirname(path))


def address_of(server):
    return server.client().__reduce__()[1][0].__reduce__()[1]


def test_a_connection_that_stops_half_way_stores_nothing_and_blocks_nobody():
    from multiprocessing.connection import Client as connect

    buffer = pt.ReplayBuffer(9)
    with pt.serve(buffer) as server, socket.socket(socket.AF_UNIX) as silent:
        path, key = address_of(server)
        silent.connect(path)
        with connect(path) as cut_short:
            answer_challenge(cut_short, key)
            deliver_challenge(cut_short, key)
            os.write(cut_short.fileno(), struct.pack("!i", 1000) + b"half")
            with server.client() as client:
                client.add(item(0))
        with server.client() as client:
            client.add(item(1))
    assert tags(buffer) == [0, 1]


def test_bad_settings_are_refused():
    buffer = pt.ReplayBuffer(9, pt.Uniform(draw="without_replacement"))
    for name, value in {"samples_per_add": 0, "delay": -1, "gather": 0, "timeout": "1"}.items():
        with pytest.raises((ValueError, TypeError), match=name):
            pt.serve(buffer, **{name: value})
    with pytest.raises(TypeError, match="takes a ReplayBuffer, a Mix"):
        pt.serve(buffer.sampler)
    with pytest.raises(ValueError, match="the buffer that actors add to"):
        pt.serve(pt.Mix({"a": buffer}), samples_per_add=1)
    with pt.serve(buffer) as server, pytest.raises(ValueError, match="never has 10 distinct"):
        server.wait(10)


@pytest.mark.parametrize(("platform", "is_set"), [("linux", True), ("darwin", False)])
def test_a_read_waits_for_its_whole_message_only_on_linux(platform, is_set, monkeypatch):
    if is_set and sys.platform != "linux":
        pytest.skip("other systems cap it")
    monkeypatch.setattr(sockets, "sys", SimpleNamespace(platform=platform))
    with sockets._Line(socket.socket(socket.AF_UNIX)) as line:
        assert (line.socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT) > 1) == is_set


def test_the_files_of_clients_that_have_ended_are_let_go():
    buffer, process = pt.ReplayBuffer(99), psutil.Process()
    with pt.serve(buffer, delay=NEVER) as server:
        files = process.num_fds()
        for tag in range(40):
            server.client().add(item(tag))
        eventually(lambda: process.num_fds() < files + 10)
    assert tags(buffer) == list(range(40))


def test_a_full_disk_refuses_the_call_and_tears_nothing(monkeypatch):
    def grow(spool, size):
        raise OSError("no space left")

    buffer = pt.ReplayBuffer(9, example={"x": np.zeros(2**14)})
    with pt.serve(buffer) as server, server.client() as client:
        client.extend([])
        with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
            patch.setattr(Spool, "_grow", grow)
            client.add({"x": np.zeros(2**14)})
        client.add({"x": np.ones(2**14)})
    assert buffer.at(slice(None))["x"].tolist() == [[1] * 2**14]
