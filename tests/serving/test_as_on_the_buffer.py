"""A client's calls against the same calls on a buffer, where the order or the stream matters."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import pertools as pt

NEVER = 3600  # a delay under which the server finds many calls at once


@dataclass(frozen=True)
class Doubt(pt.Scheme):
    signals = {"std": 1.0}  # noqa: RUF012


@pytest.fixture
def client_of():
    servers = []

    def serve(buffer):
        servers.append(pt.serve(buffer, delay=NEVER))
        return servers[-1].client()

    yield serve
    for server in servers:
        server.close()


def linked(**keywords):
    return pt.ReplayBuffer(99, episodes=pt.Episodes(), **keywords)


def has_next(buffer):
    return buffer.get(buffer.ids(), view=pt.Window(2))["mask"][:, 1].tolist()


def test_low_items_push_out_each_other_and_not_the_high_ones(client_of):
    buffer = pt.ReplayBuffer(1000, pt.DictPriority())
    buffer.extend({"tag": np.arange(1000)}, np.full(1000, 50.0))
    with client_of(buffer) as client:
        for tag in range(1000, 4000):
            client.add({"tag": tag}, 0.01)
    tags = buffer.at(slice(None))["tag"]
    assert (tags < 1000).sum() == 999
    assert tags[-1] == 3999


@pytest.mark.parametrize(
    "scheme",
    [
        pt.Proportional(),
        pt.Proportional(initial="mean"),
        pt.Proportional(evict="lowest"),
        pt.RankBased(),
        pt.PSER(),
        pt.CuriousReplay(),
        Doubt(),
    ],
    ids=repr,
)
def test_many_adds_at_once_leave_what_one_after_another_would(scheme, client_of):
    buffer, twin = (pt.ReplayBuffer(16, scheme, seed=0) for _ in range(2))
    rng = np.random.default_rng(0)
    with client_of(buffer) as client:
        for tag in range(120):
            step = {"tag": tag, "done": bool(rng.random() < 0.1)}
            error = rng.normal() if tag // 25 % 2 else None
            signals = {"std": rng.random()} if tag > 90 else None
            for target in (client, twin):
                target.add(step, error, signals=signals, pinned=tag == 60)
    pd.testing.assert_frame_equal(buffer.snapshot(), twin.snapshot())
    np.testing.assert_equal(tuple(buffer.sample(50)), tuple(twin.sample(50)))


def test_a_second_thread_is_refused_while_the_first_has_an_episode_open(client_of):
    buffer = linked()
    with client_of(buffer) as client, ThreadPoolExecutor(1) as other:
        client.add({"tag": 0, "done": False})
        client.add({"tag": 1, "done": False})
        for _ in range(2):
            with pytest.raises(ValueError, match="another thread has this episode open"):
                other.submit(client.add, {"tag": -1, "done": False}).result()
        client.add({"tag": 2, "done": True})
        other.submit(client.add, {"tag": 3, "done": False}).result()
        with pytest.raises(ValueError, match="another thread has this episode open"):
            client.extend({"tag": [-1], "done": [False]})
    assert buffer.at(slice(None))["tag"].tolist() == [0, 1, 2, 3]


def test_a_thread_that_has_ended_hands_its_episode_on(client_of):
    buffer = linked()
    with client_of(buffer) as client:
        for tag in range(3):
            thread = threading.Thread(target=client.add, args=({"tag": tag, "done": False},))
            thread.start()
            thread.join()
    assert has_next(buffer) == [True, True, False]


def test_threads_with_a_writer_each_are_never_joined(client_of):
    def act(first):
        writer = pt.StepWriter(client)
        for t in range(20):
            writer.add({"tag": first + t, "done": False})
            turn.wait(60)

    buffer, turn = linked(), threading.Barrier(2)
    with client_of(buffer) as client, ThreadPoolExecutor(2) as threads:
        list(threads.map(act, [0, 100]))
    pairs = buffer.get(buffer.ids(), view=pt.Window(2))
    assert np.diff(pairs["tag"][pairs["mask"][:, 1]]).ravel().tolist() == [1] * 38


def test_an_env_writers_extra_field_is_no_end_flag(client_of):
    gym = pytest.importorskip("gymnasium")
    buffer, env = linked(), gym.make("Pendulum-v1")
    with client_of(buffer) as client:
        writer, action = pt.EnvWriter(client, env), np.zeros(1, np.float32)
        writer.reset(env.reset(seed=0)[0])
        for _ in range(4):
            writer.step(action, *env.step(action), terminal=True)
    assert has_next(buffer) == [True, True, True, False]
    discounts = buffer.get(buffer.ids(), view=pt.NStep(2, 0.5))["discount"]
    assert discounts.tolist() == [0.25, 0.25, 0.25, 0.5]


def test_markers_are_asked_for_and_then_followed(client_of):
    steps = [{"tag": tag, "episode_index": tag // 5} for tag in range(15)]
    with client_of(linked()) as client, pytest.raises(ValueError, match="end_flags="):
        client.add(steps[0])
    buffer = linked(end_flags={"episode_index": "episode"})
    with client_of(buffer) as client:
        for step in steps:
            client.add(step)
    assert has_next(buffer) == [True, True, True, True, False] * 3


@pytest.mark.parametrize("check_gaps", [True, False])
def test_a_gap_ends_an_episode(check_gaps, client_of):
    buffer = linked(check_gaps=check_gaps)
    with client_of(buffer) as client:
        for obs in (0, 1, 2, 100, 101, 102):
            client.add({"obs": obs, "next_obs": obs + 1, "done": False})
    assert has_next(buffer) == [True, True, not check_gaps, True, True, False]


def test_too_many_gaps_are_refused_from_the_same_step_on(client_of):
    buffer, twin = linked(), linked()
    steps = [{"obs": 10 * t, "next_obs": 10 * t + 1, "done": False} for t in range(10)]
    with pytest.raises(ValueError, match="more than 8"):
        for step in steps:
            twin.add(step)
    with pytest.raises(ValueError, match="more than 8"), client_of(buffer) as client:
        for step in steps:
            client.add(step)
    assert len(buffer) == len(twin) == 9


@pytest.mark.parametrize("bad", [np.nan, [1.0, 2.0]], ids=["by the server", "by the client"])
@pytest.mark.parametrize("follows", [None, True, False])
def test_the_step_after_a_refused_one_must_show_that_it_follows(bad, follows, client_of):
    def step(obs, reward=0.0):
        pair = {} if follows is None else {"obs": obs, "next_obs": obs + 1}
        return {"reward": reward, "done": False, **pair}

    buffer = linked(storage=pt.Finite())
    with client_of(buffer) as client:
        client.add(step(0))
        client.add(step(1))
        with pytest.raises(ValueError, match="must"):
            client.add(step(2, bad))
            client.flush()
        for obs in (2, 3) if follows else (3, 4):
            client.add(step(obs))
    assert has_next(buffer) == [True, bool(follows), True, False]


def test_a_misspelt_signal_is_refused(client_of):
    buffer = pt.ReplayBuffer(9, Doubt())
    with client_of(buffer) as client:
        for std in (2.0, 3.0):
            client.add({"x": 0}, signals={"std": std})
        for call in (
            lambda: client.add({"x": 0}, signals={"sdt": 4.0}),
            lambda: client.add({"x": 0}, signals={"sdt": 4.0}),
            lambda: client.extend({"x": [0]}, signals={"sdt": [4.0]}),
            lambda: client.update([0], None, signals={"sdt": [4.0]}),
            lambda: pt.StepWriter(client).add({"x": 0}, signals={"sdt": 4.0}),
        ):
            with pytest.raises(ValueError, match="did you mean 'std'"):
                call()
                client.flush()
    assert buffer.snapshot()["std"].tolist() == [2, 3]


def test_a_client_follows_the_buffers_settings():
    buffer = pt.ReplayBuffer(9)
    with pt.serve(buffer, delay=0.001) as server, server.client() as client:
        assert (client.scheme, client.links_steps) == (pt.Proportional(), False)
        buffer.set_scheme(pt.PSER())
        assert client.schemes == (pt.PSER(),)
        for _ in range(20_000):  # The server tells it, unasked.
            if client.links_steps:
                break
            threading.Event().wait(0.003)
        assert (client.scheme, client.links_steps) == (pt.PSER(), True)
        buffer.set_scheme(pt.PSER(alpha=0.25))
        buffer.check_gaps = False
        client.flush()
        assert (client.scheme.alpha, client.end_flags.check_gaps) == (0.25, False)


def test_a_windows_ids_go_back_with_its_mask(client_of):
    buffer = linked()
    buffer.extend({"state": [0.0, 0.0, 0.0], "done": [False, False, True]})
    with client_of(buffer) as client:
        window = client.get([1], view=pt.Window(3, ids=True))
        client.update(window["ids"], [[5.0, 6.0, 7.0]], mask=window["mask"])
        client.set(window["ids"], {"state": [[1.0, 2.0, 3.0]]}, mask=window["mask"])
    assert buffer.at(slice(None))["state"].tolist() == [0, 1, 2]
    np.testing.assert_equal(buffer.snapshot().error.to_numpy(), [np.nan, 5, 6])


@pytest.mark.parametrize("wrap", [lambda mix: mix, lambda mix: pt.LaBER(mix, lambda d: d["x"])])
def test_a_mix_or_a_laber_is_drawn_from_while_its_part_is_added_to(wrap):
    def build():
        parts = {name: pt.ReplayBuffer(9, pt.Uniform(), seed=0) for name in ("demos", "online")}
        parts["demos"].extend({"x": [1.0, 2.0]})
        return parts["online"], wrap(pt.Mix(parts, seed=0))

    (online, source), (twin_online, twin) = build(), build()
    with pt.serve(source) as server, pt.serve(online) as adding, server.client() as learner:
        with pytest.raises(TypeError, match="serve the buffer that actors add to"):
            learner.add({"x": 3.0})
        with pytest.raises(TimeoutError):
            learner.wait(4, timeout=0)
        for target in (adding.client(), twin_online):
            target.add({"x": 3.0})
        learner.wait(4)
        batch = learner.sample(4)
        np.testing.assert_equal(tuple(batch), tuple(twin.sample(4)))
        learner.update(batch.ids, batch.data["x"])
        learner.set(batch.ids, {"x": np.full(4, 7.0)})
        assert learner.get(batch.ids)["x"].tolist() == [7] * 4
        assert (len(learner), learner.steps, learner.schemes) == (3, twin.steps, twin.schemes)
