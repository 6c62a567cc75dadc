"""What every `Source` and every `Sink` of pertools/buffer/protocols.py must do alike."""

import inspect
from contextlib import ExitStack

import numpy as np
import pytest

import pertools as pt
from pertools.buffer.protocols import Sink, Source
from tests.combined.setups import Doubting

SCHEME = pt.Uniform(eps=0)  # which LaBER needs, and which keeps priorities all the same
EPISODE = 4
SIZE = 12


def steps(tags):
    tags = np.asarray(tags)
    return {
        "obs": tags,
        "next_obs": tags + 1,
        "reward": np.ones(tags.shape),
        "state": np.zeros(tags.shape),
        "terminated": tags % EPISODE == EPISODE - 1,
    }


def empty_buffer(**keywords):
    return pt.ReplayBuffer(SIZE, SCHEME, seed=0, episodes=pt.Episodes(), **keywords)


def column(buffers, name):
    """By tag, from the fields or the snapshot of the buffers behind a source."""
    values = {}
    for buffer in buffers:
        items = buffer.get(buffer.ids())
        columns = buffer.sampler.columns() | items
        values |= zip(items["obs"].tolist(), columns[name].tolist(), strict=True)
    return values


def state_of(buffers):
    names = ["id", "priority", "replays", "state", "terminated"]
    return [column(buffers, name) for name in names], [buffer.steps for buffer in buffers]


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda buffer: stack.enter_context(
            stack.enter_context(pt.serve(buffer, timeout=60)).client()
        )


def assert_follows(protocol, value):
    """It has each member, and takes each argument by the same name and with the same default."""
    for name, member in vars(protocol).items():
        if isinstance(member, property):
            getattr(value, name)
        elif inspect.isfunction(member) and (name == "__len__" or name[0] != "_"):
            _, *wanted = inspect.signature(member).parameters.values()
            own = list(inspect.signature(getattr(value, name)).parameters.values())
            described = [(each.name, each.kind, each.default) for each in own]
            for place, each in enumerate(wanted):
                assert (each.name, each.kind, each.default) in described, f"{name}: {each}"
                assert each.kind is each.KEYWORD_ONLY or own[place].name == each.name


class TestSource:
    @pytest.fixture(
        autouse=True,
        params=["buffer", "mix", "client", "LaBER of buffer", "LaBER of mix", "LaBER of client"],
    )
    def build(self, request, connect):
        kind = request.param
        self.buffers = [empty_buffer() for _ in range(2 if "mix" in kind else 1)]
        for place, buffer in enumerate(self.buffers):
            buffer.extend(steps(100 * place + np.arange(SIZE)))
        self.source = self.buffers[0]
        if "mix" in kind:
            self.source = pt.Mix(dict(zip("ab", self.buffers, strict=True)), seed=0)
        if "client" in kind:
            self.source = connect(self.source)
        self.multiple = 3 if "LaBER" in kind else 1
        if "LaBER" in kind:
            self.source = pt.LaBER(self.source, equal_errors, self.multiple, seed=0)

    def test_it_has_the_protocols_members(self):
        assert_follows(Source, self.source)

    def test_its_size_schemes_and_steps_follow_the_buffers(self):
        count = len(self.buffers)
        assert (len(self.source), self.source.steps) == (SIZE * count, 0)
        assert self.source.schemes == (SCHEME,) * count
        self.source.sample(8)
        self.buffers[0].remove(self.buffers[0].ids(0))
        self.buffers[0].set_scheme(pt.Uniform(eps=0.5))
        assert (len(self.source), self.source.steps) == (SIZE * count - 1, count)
        assert self.source.schemes[0] == pt.Uniform(eps=0.5)

    def test_a_batch_has_stored_items_under_ids_that_get_takes(self):
        batch = self.source.sample(8, beta=0.5)
        assert isinstance(batch, pt.Batch)
        dtypes = batch.ids.dtype, batch.weights.dtype, batch.probabilities.dtype
        assert dtypes == (np.int64, np.float32, np.float64)
        np.testing.assert_equal(batch.data, steps(batch.data["obs"]))
        np.testing.assert_equal(self.source.get(batch.ids), batch.data)
        assert batch.weights.tolist() == [1] * 8
        among = 8 * self.multiple if self.multiple > 1 else SIZE * len(self.buffers)
        assert batch.probabilities.tolist() == pytest.approx([1 / among] * 8)
        assert sum(column(self.buffers, "replays").values()) == 8 * self.multiple

    def test_a_batch_is_the_callers_own(self):
        batch = self.source.sample(8)
        tags = batch.data["obs"].tolist()
        batch.data["state"] += 1
        self.source.sample(8)
        assert batch.data["obs"].tolist() == tags
        assert not any(column(self.buffers, "state").values())

    def test_a_view_shapes_what_is_drawn_and_what_is_got(self):
        view = pt.NStep(2, 0.5)
        batch = self.source.sample(32, view=view)
        left = EPISODE - batch.data["obs"] % EPISODE
        assert batch.data["reward"].tolist() == np.where(left > 1, 1.5, 1).tolist()
        assert batch.data["discount"].tolist() == np.where(left > 2, 0.25, 0).tolist()
        before = state_of(self.buffers)
        np.testing.assert_equal(self.source.get(batch.ids, view=view), batch.data)
        assert state_of(self.buffers) == before

    @pytest.mark.parametrize(("reduce", "factor"), [(None, 1), ("mean", 2), ("max", 3)])
    def test_update_reaches_the_drawn_items_and_no_others(self, reduce, factor):
        batch = self.source.sample(8)
        tags = batch.data["obs"]
        errors = np.outer(tags + 2.0, [1, -3]) if reduce else -(tags + 2.0)
        wanted = column(self.buffers, "priority") | {tag: factor * (tag + 2) for tag in tags}
        self.source.update(batch.ids, errors, reduce=reduce)
        assert column(self.buffers, "priority") == wanted

    def test_update_passes_signals_on(self):
        batch = self.source.sample(8)
        for buffer in self.buffers:
            buffer.set_scheme(Doubting())
        tags = batch.data["obs"]
        wanted = column(self.buffers, "doubt") | {tag: tag + 2 for tag in tags}
        self.source.update(batch.ids, None, signals={"doubt": tags + 2.0})
        assert column(self.buffers, "doubt") == wanted

    def test_set_overwrites_the_named_field_of_the_drawn_items(self):
        batch = self.source.sample(8)
        tags = batch.data["obs"]
        wanted = column(self.buffers, "state") | {tag: tag + 0.5 for tag in tags}
        self.source.set(batch.ids, {"state": tags + 0.5})
        assert column(self.buffers, "state") == wanted
        assert set(column(self.buffers, "reward").values()) == {1}

    def test_the_ids_of_a_window_go_back_with_its_mask(self):
        batch = self.source.sample(4, view=pt.Window(EPISODE, before=1, ids=True))
        ids, mask, tags = (batch.data[name] for name in ("ids", "mask", "obs"))
        assert ids[:, 1].tolist() == batch.ids.tolist()
        assert not mask.all() and (ids[~mask] == -1).all()
        changed = {tag: tag + 2 for tag in tags[mask]}
        wanted = [column(self.buffers, name) | changed for name in ("priority", "state")]
        values = np.where(mask, tags + 2.0, np.nan)
        self.source.update(ids, values, mask=mask)
        self.source.set(ids, {"state": values}, mask=mask)
        assert [column(self.buffers, name) for name in ("priority", "state")] == wanted

    def test_late_calls_are_harmless_but_a_late_get_is_refused(self):
        ids = self.source.sample(8).ids
        for place, buffer in enumerate(self.buffers):
            buffer.extend(steps(100 * place + SIZE + np.arange(SIZE)))
        before = state_of(self.buffers)
        self.source.update(ids, np.full(8, 9.0))
        self.source.set(ids, {"state": np.full(8, 9.0)})
        with pytest.raises(ValueError, match="no longer"):
            self.source.get(ids)
        assert state_of(self.buffers) == before
        assert sum(buffer.stale_updates for buffer in self.buffers) == 8

    def test_a_refused_call_names_the_cause_and_changes_nothing(self):
        source = self.source
        ids = source.sample(8).ids
        nines = np.full(8, 9.0)
        before = state_of(self.buffers)
        for cause, call in [
            ("NaN", lambda: source.update(ids, [*nines[1:], np.nan])),
            ("errors", lambda: source.update(ids, nines[1:])),
            ("-1", lambda: source.update([*ids[1:], -1], nines)),
            ("never issued", lambda: source.update([*ids[1:], 2**50], nines)),
            ("reduce", lambda: source.update(ids, nines, reduce="median")),
            ("mask", lambda: source.update(ids, nines, mask=[True])),
            ("stait", lambda: source.set(ids, {"state": nines, "stait": nines})),
            ("shape", lambda: source.set(ids, {"state": np.ones((8, 2))})),
            ("-1", lambda: source.set([*ids[1:], -1], {"state": nines})),
            ("-1", lambda: source.get([-1])),
            ("-1", lambda: source.sample(-1)),
            ("beta", lambda: source.sample(8, beta=-1)),
            ("gain", lambda: source.sample(8, view=pt.NStep(2, 0.5, reward="gain"))),
        ]:
            with pytest.raises((ValueError, TypeError), match=cause):
                call()
            assert state_of(self.buffers) == before, cause

    def test_max_replays_holds_or_is_refused(self):
        for buffer in self.buffers:
            buffer.set_scheme(pt.Uniform(max_replays=1, draw="without_replacement"))
        if self.multiple > 1:
            with pytest.raises(ValueError, match="max_replays"):
                self.source.sample(2)
            return
        drawn = []
        for _ in range(len(self.source) // 4):
            batch = self.source.sample(4)
            self.source.update(batch.ids, np.ones(4))
            drawn += self.source.get(batch.ids)["obs"].tolist()
        assert len(set(drawn)) == len(drawn) == SIZE * len(self.buffers)
        with pytest.raises(ValueError, match="max_replays"):
            self.source.sample(4)
        assert (len(self.source), sum(b.stale_updates for b in self.buffers)) == (4, 0)

    @pytest.mark.parametrize(
        "keywords", [{"normalize": "mean"}, {"draw": "reweighted"}, {"revisit": 0.5}]
    )
    def test_weights_follow_the_scheme_or_it_is_refused(self, keywords):
        self.source.sample(2)
        for buffer in self.buffers:
            buffer.update(buffer.ids(), np.arange(1.0, SIZE + 1))
            buffer.set_scheme(pt.Proportional(alpha=1, beta=0.25, eps=0, **keywords))
        if self.multiple > 1:
            with pytest.raises(ValueError, match="uniform"):
                self.source.sample(2)
            return
        earlier = self.source.sample(4).data["obs"]
        batch = self.source.sample(16)
        tags = batch.data["obs"]
        chances = (tags % 100 + 1) / (SIZE * (SIZE + 1) / 2)
        if "revisit" in keywords:
            waiting = [SIZE - len(set(earlier[earlier // 100 == tag // 100])) for tag in tags]
            chances = (chances + ~np.isin(tags, earlier) / waiting) / 2
        weights = (SIZE * chances) ** -0.25
        if "draw" in keywords:
            weights, chances = weights * SIZE * chances, 1 / SIZE
        else:
            weights /= weights.mean() if "normalize" in keywords else weights.max()
        np.testing.assert_allclose(batch.weights, weights, rtol=1e-5)
        np.testing.assert_allclose(batch.probabilities, chances / len(self.buffers))

    def test_it_refuses_to_draw_from_nothing(self):
        for buffer in self.buffers:
            buffer.clear()
        with pytest.raises(ValueError, match="empty"):
            self.source.sample(8)


def equal_errors(data):
    return np.ones(len(data["reward"]))


class TestSink:
    @pytest.fixture(autouse=True, params=["buffer", "client"])
    def build(self, request, connect):
        self.buffer = empty_buffer(end_flags={"timeouts": None}, storage=pt.Finite("reward"))
        self.is_client = request.param == "client"
        self.sink_of = connect if self.is_client else lambda buffer: buffer
        self.sink = self.sink_of(self.buffer)

    def flush(self):
        if self.is_client:
            self.sink.flush()

    def episodes(self):
        """The tags of each stored episode."""
        self.flush()
        data = self.buffer.get(self.buffer.ids(), view=pt.Window(SIZE, before=1))
        rows = zip(data["obs"], data["mask"], strict=True)
        return [tags[mask].tolist() for tags, mask in rows if not mask[0]]

    def test_it_has_the_protocols_members(self):
        assert_follows(Sink, self.sink)
        with self.sink.lock, self.sink.lock:
            self.sink.add(steps(0))
        assert self.episodes() == [[0]]

    def test_it_tells_a_writer_about_the_buffer(self):
        sink = self.sink
        assert (sink.layout, sink.scheme, sink.links_steps) == (None, SCHEME, True)
        assert sink.end_flags.named == {"timeouts": None}
        sink.add(steps(0))
        self.flush()
        assert [field.name for field in sink.layout.fields] == list(steps(0))
        plain = self.sink_of(pt.ReplayBuffer(4, storage=pt.Objects("moves")))
        assert (plain.object_fields, plain.links_steps) == ({"moves"}, False)

    def test_items_are_copied_and_stored_in_order_with_their_errors(self):
        columns = steps([1, 2])
        first = self.sink.add(steps(0), -3.0)
        others = self.sink.extend(columns, [0.5, 2.0])
        columns["state"] += 1
        self.sink.extend([steps(3), steps(4)])
        assert self.episodes() == [[0, 1, 2, 3], [4]]
        assert column([self.buffer], "priority") == {0: 3, 1: 0.5, 2: 2, 3: 3, 4: 3}
        assert not any(column([self.buffer], "state").values())
        if self.is_client:
            assert first is None and others is None
        else:
            assert [first, *others] == self.buffer.ids()[:3].tolist()

    def test_end_episode_and_a_gap_each_end_an_episode(self):
        self.sink.add(steps(0))
        self.sink.end_episode()
        self.sink.extend(steps([1, 2]))
        self.sink.add(steps(5))
        assert self.episodes() == [[0], [1, 2], [5]]

    def test_check_refuses_what_extend_would_and_stores_nothing(self):
        self.sink.add(steps(0))
        self.flush()
        self.sink.check(steps([1, 2]))
        with pytest.raises(ValueError, match="state"):
            self.sink.check(steps([1, 2]) | {"state": np.ones((2, 3))})
        self.sink.add(steps(1))
        assert self.episodes() == [[0, 1]]

    @pytest.mark.parametrize(
        ("cause", "fields", "errors"),
        [
            ("state", {"state": np.ones((2, 3))}, None),
            ("extra", {"extra": [1, 2]}, None),
            ("reward", {"reward": [1.0, np.inf]}, None),
            ("NaN", {}, [1.0, np.nan]),
        ],
    )
    def test_a_refusal_drops_that_call_alone(self, cause, fields, errors):
        self.sink.add(steps(0))
        with pytest.raises(ValueError, match=cause):
            self.sink.extend(steps([1, 2]) | fields, errors)
            self.flush()
        self.sink.extend(steps([1, 2]))
        assert self.episodes() == [[0, 1, 2]]

    def test_each_environment_of_a_writer_is_a_stream_of_its_own(self):
        writer = pt.StepWriter(self.sink, num_envs=2, name="actor")
        for t in range(2):
            offered = self.sink.offered
            writer.add(steps([t, 100 + t]), errors=[2.0, 3.0])
            assert self.sink.offered > offered
            self.sink.add(steps(200 + t), 4.0)
        writer.end_episode([True, False])
        writer.add(steps([2, 102]), errors=[2.0, 3.0])
        assert self.episodes() == [[0, 1], [100, 101, 102], [200, 201], [2]]
        priorities = column([self.buffer], "priority")
        assert priorities == {tag: 2 + tag // 100 for tag in priorities}
        assert dict(self.sink.writers) == {"actor": writer}

    def test_a_declined_item_is_no_refusal_and_a_stored_key_is_overwritten(self):
        scheme = pt.Uniform(eps=0, evict="lowest", admit="if_higher")
        buffer = pt.ReplayBuffer(2, scheme, key="obs")
        sink = self.sink_of(buffer)
        sink.extend(steps([0, 1]), [5.0, 3.0])
        assert sink.add(steps(2), 3.0) is None
        sink.add(steps(0) | {"state": 0.5}, 1.0)
        pt.StepWriter(sink, num_envs=2).add(steps([3, 4]), errors=[0.5, 2.0])
        assert sink.find([0, 1, 2, 3, 4]).tolist() == [-1, buffer.ids()[0], -1, -1, buffer.ids()[1]]
        assert (buffer.added, buffer.declined, buffer.offered) == (3, 2, 6)

    def test_a_writer_gives_signals_to_a_scheme_that_was_set_later(self):
        writer = pt.StepWriter(self.sink)
        writer.add(steps(0), signals={"doubt": 2.0})
        self.flush()
        self.buffer.set_scheme(Doubting())
        writer.add(steps(1), signals={"doubt": 3.0})
        self.flush()
        assert column([self.buffer], "doubt") == {0: 1, 1: 3}
