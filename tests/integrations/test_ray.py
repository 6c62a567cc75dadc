"""A served buffer on a real Ray of two nodes, which all of these tests share."""

import importlib.util
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import pertools as pt
from experiments.local_ray import local_cluster

LONG = 240  # seconds that only a hang takes
ON_FIRST, ON_SECOND = ({"num_cpus": 0, "resources": {f"node{i}": 1}} for i in (0, 1))
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is an extra")


def steps(actor, first, n):
    """Large enough for a message to go through the object store."""
    tags = 10**6 * actor + np.arange(first, first + n)
    return {"tag": tags, "obs": np.repeat(tags[:, None], 512, 1)}


def assert_whole_and_in_order(buffer, least):
    pairs = buffer.get(buffer.ids(), view=pt.Window(2))
    tags, linked = pairs["tag"][:, 0], pairs["mask"][:, 1]
    assert (pairs["obs"][:, 0] == tags[:, None]).all()
    assert (pairs["tag"][linked, 1] == tags[linked] + 1).all()
    for actor, count in least.items():
        own = tags // 10**6 == actor
        assert (tags[own] % 10**6).tolist() == list(range(own.sum()))
        assert own.sum() >= count
        assert linked[own][:-1].all()


def an_actor_is_killed_and_then_the_buffer(ray, serve, folder):
    make = steps.__code__, {"np": np}  # Workers cannot import this module.
    own_steps = type(steps)(*make)

    class Actor:
        def add(self, client, actor, n):
            self.client = client
            client.extend(own_steps(actor, 0, n))
            client.flush()
            return os.getpid(), ray.get_runtime_context().get_node_id()

        def go_on(self, actor, first):
            for first in range(first, 3000, 64):  # noqa: B020
                self.client.extend(own_steps(actor, first, 64))

    buffer = pt.ReplayBuffer(5000, episodes=pt.Episodes(), end_flags={}, seed=0)
    with serve(buffer, samples_per_add=1, timeout=LONG, actor_options=ON_FIRST) as server:
        learner, doomed = server.client(), ray.remote(**ON_SECOND)(Actor).remote()
        pid, node = ray.get(doomed.add.remote(server.client(), 1, 100), timeout=LONG)
        assert node != ray.get_runtime_context().get_node_id()
        assert {n["NodeManagerAddress"] for n in ray.nodes()} == {"127.0.0.1"}
        doomed.go_on.remote(1, 100)
        for _ in range(8):
            learner.wait(64)
            learner.update((batch := learner.sample(64)).ids, batch.weights)
        server.save(folder / "during")
        os.kill(pid, signal.SIGKILL)  # samples_per_add is holding its next items back.

        learner.sample(1000)
        for tag in range(50):
            learner.add({name: rows[0] for name, rows in steps(2, tag, 1).items()})
        with pytest.raises(ValueError, match="must have shape"):
            learner.add({"tag": 0, "obs": [0]})
        with pytest.raises(ValueError, match="never issued"):
            learner.get([4999])
        learner.flush()
        server.save(folder / "after")
        assert_whole_and_in_order(pt.ReplayBuffer.load(folder / "during"), {1: 512})
        assert_whole_and_in_order(pt.ReplayBuffer.load(folder / "after"), {1: 512, 2: 50})
        assert len(buffer) == 0

        ray.kill(server.actor)
        deadline = time.monotonic() + LONG
        with pytest.raises(ConnectionError, match="dead"):
            while time.monotonic() < deadline:  # The kill takes a moment.
                len(learner)
        with pytest.raises(ConnectionError):
            learner.extend(steps(2, 50, 1))
            learner.flush()
        for call in (learner.flush, lambda: server.wait(1), lambda: server.save(folder / "after")):
            with pytest.raises(ConnectionError):
                call()

    twin = pt.ReplayBuffer.load(folder / "after")
    with serve(pt.ReplayBuffer.load(folder / "after"), actor_options=ON_SECOND) as server:
        client, view = server.client(), pt.Window(2)
        np.testing.assert_equal(*(tuple(one.sample(9, view=view)) for one in (client, twin)))
    with pytest.raises(ConnectionError):
        client.sample(1)


def a_function_builds_the_buffer_and_bad_input_is_refused(ray, serve, folder):
    with pytest.raises(ValueError, match="max_restarts"):
        serve(pt.ReplayBuffer(9), actor_options={"max_restarts": 1})
    with pytest.raises(TypeError, match="takes a ReplayBuffer"):
        serve("buffer")
    with (
        serve(lambda: pt.ReplayBuffer(9, storage=pt.Disk(folder / "disk"))) as server,
        server.client() as client,
    ):
        writer = pt.StepWriter(client, pt.NStep(2, 0.5))
        for t in range(3):
            writer.add({"obs": t, "reward": 1.0, "next_obs": t + 1, "terminated": t == 2})
    with pt.ReplayBuffer.load(folder / "disk") as stored:
        assert stored.at(slice(None))["reward"].tolist() == [1.5, 1.5, 1]


def a_refusal_that_no_client_has_raised_is_the_servers(serve):
    with serve(pt.ReplayBuffer(9, storage=pt.Finite(), min_size=2)) as server:
        client = server.client()
        client.add({"x": 1.0})
        client.add({"x": np.nan})  # The client's own thread sends it.
        for call in (lambda: server.wait(2, LONG), client.flush):
            with pytest.raises(ValueError, match="must be finite"):
                call()
        client.add({"x": np.nan})
        assert len(client) == 1
        with pytest.raises(ValueError, match="must be finite"):
            server.close()


def the_manuals_example_runs(ray, folder, monkeypatch):
    page = (Path(pt.__file__).parents[1] / "docs/scaling.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"actors_on_ray.py -->\n```python\n(.*?)```", page, re.S)
    monkeypatch.setattr(ray, "init", lambda: None)  # It is connected already.
    monkeypatch.chdir(folder)
    exec(code, names := {"__name__": "__main__"})

    class Dying:
        """A client whose worker dies once its items are safe."""

        def __init__(self, client):
            self.client = client

        def __enter__(self):
            return self

        def extend(self, items):
            self.client.extend(items)

        def __exit__(self, *exception):
            self.client.flush()
            os._exit(1)

    with names["serve"](pt.ReplayBuffer(999)) as server:
        with pytest.raises(ray.exceptions.WorkerCrashedError):
            ray.get(names["actor"].remote(Dying(server.client()), 0), timeout=LONG)
        assert len(server.client()) == 100


def test_on_two_nodes(tmp_path, monkeypatch):
    """One test, since a parallel run would start a cluster for each."""
    with local_cluster(nodes=2) as ray:
        from pertools.integrations.ray import serve

        an_actor_is_killed_and_then_the_buffer(ray, serve, tmp_path)
        a_function_builds_the_buffer_and_bad_input_is_refused(ray, serve, tmp_path)
        a_refusal_that_no_client_has_raised_is_the_servers(serve)
        the_manuals_example_runs(ray, tmp_path, monkeypatch)
    with pytest.raises(ConnectionError, match=r"ray\.init"):
        serve(pt.ReplayBuffer(9))
