import contextlib
import copy
import gc
import linecache
import pickle
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import pertools as pt
from tests.buffer.support import assert_same, assert_whole, contents, numbered, stacked, train

PACKAGE = str(Path(pt.__file__).parent)


def plain(number):
    return {"number": number, "state": np.full(3000, number, np.float32)}


def assert_plain(data):
    assert (data["state"] == data["number"][:, None]).all()


@pytest.fixture(params=["plain", "frames", "disk"])
def kind(request, tmp_path):
    """A storage, how to make its items, and how to check them."""
    if request.param == "plain":
        return None, plain, assert_plain
    disk = [pt.Disk(tmp_path / "folder")] * (request.param == "disk")
    return [pt.Frames(), *disk], numbered, assert_whole


@pytest.fixture
def hasty_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("hasty_threads")
@pytest.mark.parametrize("scheme", [pt.Proportional(), pt.RankBased()], ids=repr)
def test_actors_add_while_a_learner_samples_updates_and_saves(kind, scheme, tmp_path):
    storage, make, check = kind
    buffer = pt.ReplayBuffer(64, scheme, storage=storage, recorder=pt.Recorder())
    buffer.add(make(0), 0)

    def act(first):
        ids = []
        for number in range(first, first + 450, 3):
            ids.append(buffer.add(make(number), number))
            pair = [number + 1, number + 2]
            ids.extend(buffer.extend(stacked([make(n) for n in pair]), pair))
        return ids

    with ThreadPoolExecutor(3) as pool:
        actors = [pool.submit(act, first) for first in (1000, 2000, 3000)]
        for step in count():
            batch = buffer.sample(8)
            check(batch.data)
            buffer.update(batch.ids, -batch.data["number"])
            if step % 40 == 0:
                buffer.save(tmp_path / "saved")
                assert_consistent(pt.ReplayBuffer.load(tmp_path / "saved"), check)
            if all(actor.done() for actor in actors):
                break
    assert len({i for actor in actors for i in actor.result()}) == 1350
    assert buffer.sampler.added == 1351
    assert_consistent(buffer, check)


def assert_consistent(buffer, check):
    """Each item is whole and has its own error, and the trees are those of a fresh buffer."""
    items, columns = buffer.get(buffer.ids()), buffer.sampler.columns()
    check(items)
    assert np.array_equal(np.abs(columns["error"]), items["number"])
    fresh = pt.Sampler.from_state(buffer.sampler.state(), buffer.scheme)
    np.testing.assert_allclose(columns["probability"], fresh.columns()["probability"], rtol=1e-12)


@pytest.mark.usefixtures("hasty_threads")
def test_no_update_is_lost_between_learners():
    buffer = pt.ReplayBuffer(4000, pt.Proportional(alpha=1, eps=0))
    ids = buffer.extend(np.arange(3000), np.ones(3000))

    def learn(own):
        for round_ in range(2, 200):
            buffer.update(own, np.full(len(own), float(round_)))
            assert (buffer.priorities[own] == round_).all()
            buffer.add(0, 199), buffer.sample(200)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(learn, [ids[k::3] for k in range(3)]))
    np.testing.assert_allclose(buffer.snapshot().probability, 1 / (3000 + 3 * 198), rtol=1e-12)


class Rebinds(str):
    """A key whose look-up lets "another thread" in, as any moment does without the GIL."""

    item = None

    def __hash__(self):
        if self.item is not None:
            self.item.update(dict.fromkeys(["first", "last"], np.ones(3)))
        return super().__hash__()


def test_without_the_gil_an_item_is_stored_as_it_was_at_one_moment(monkeypatch):
    monkeypatch.setattr("pertools.storage.packed.HAS_GIL", False)
    buffer, key, zeros = pt.ReplayBuffer(4), Rebinds("middle"), np.zeros(3)
    item = {"first": zeros, key: zeros, "last": zeros}
    buffer.add(item)
    key.item = item
    buffer.add(item)
    key.item = None
    assert item["first"].all()
    assert_same(buffer.at(1), buffer.at(0))


def assert_unlocked(buffer):
    def try_lock():
        with contextlib.ExitStack() as stack:
            if taken := buffer.lock.acquire(timeout=5):
                stack.callback(buffer.lock.release)
            return taken

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(try_lock).result()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
# A signal may land in another library's callback of the garbage collector.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("scheme", [pt.Proportional(), pt.CuriousReplay()], ids=repr)
def test_real_signals_leave_the_buffer_consistent(kind, scheme):
    assert threading.current_thread() is threading.main_thread()
    storage, make, check = kind
    buffer, items = pt.ReplayBuffer(16, scheme, storage=storage), [make(n) for n in range(1300)]
    buffer.add(items[0], 0), buffer.update(buffer.sample(1).ids, [0.0])
    numbers, armed = count(), False

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 250):
            try:
                armed = True
                # It repeats, because Python drops an exception that lands in a finalizer.
                signal.setitimer(signal.ITIMER_REAL, delay, 0.05)
                while True:
                    number = next(numbers) % len(items)
                    buffer.add(items[number], number)
                    batch = buffer.sample(4)
                    buffer.update(batch.ids, -batch.data["number"])
            except KeyboardInterrupt:
                armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert_consistent(buffer, check)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_unlocked(buffer)


def interrupted(call, buffer, place):
    """Raise KeyboardInterrupt at one of the lines that `call` runs. False if it has fewer.

    A line that runs again and again is a place only twice. Leaving a `with` block is no place:
    Python handles no signal between the block's end and the release of its lock, nor at a `try`.
    """
    places, visits, entered = count(), {}, set()

    def trace(frame, event, _):
        file, line = frame.f_code.co_filename, frame.f_lineno
        if not file.startswith(PACKAGE) or frame.f_code.co_name == "__del__":
            return None
        if event == "line" and linecache.getline(file, line).strip() != "try:":
            if linecache.getline(file, line).lstrip().startswith("with "):
                entered.symmetric_difference_update([(frame, line)])
                if (frame, line) not in entered:
                    return trace
            visits[file, line] = visits.get((file, line), 0) + 1
            if visits[file, line] <= 2 and next(places) == place:
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    gc.disable()  # An earlier buffer's finalizer would swallow the interrupt.
    sys.settrace(trace)
    try:
        call(buffer)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
        gc.enable()
    return False


def assert_one_of(found, *states):
    for state in states[:-1]:
        with contextlib.suppress(AssertionError):
            return assert_same(found, state)
    return assert_same(found, states[-1])


ITEMS = [numbered(number) for number in range(30)]
CALLS = {
    "add": lambda b: b.add(ITEMS[19], 2.0),
    "add an episode's end": lambda b: b.add(ITEMS[20]),
    "add and widen": lambda b: b.add(ITEMS[21] | {"number": 0.5}),
    "extend": lambda b: b.extend(stacked(ITEMS[20:23]), [1, 2, 3]),
    "sample": lambda b: b.sample(3),
    "update": lambda b: b.update(b.ids([1, -1]), [7, 8]),
    "set priorities": lambda b: b.priorities.update(dict.fromkeys(b.ids([0, 2]), 9.0)),
    "recompute": lambda b: b.recompute(lambda data: data["number"], 3),
    "set": lambda b: b.set(b.ids([0, 2]), stacked(ITEMS[20:22]) | {"done": [True, True]}),
    "remove": lambda b: b.remove(b.ids([0, 2])),
    "clear": lambda b: b.clear(),
    "set_scheme": lambda b: b.set_scheme(pt.RankBased()),
    "flush": lambda b: b.flush(),
}


@pytest.mark.parametrize(
    ("scheme", "name"),
    [(pt.PSER(), name) for name in CALLS]
    + [(pt.CuriousReplay(), name) for name in ("add", "extend", "sample", "update")],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_call_interrupted_at_any_line_has_happened_or_not(scheme, name):
    def outcome(buffer):
        """What it holds, and what it does next."""
        now = buffer.scheme, buffer.sampler.columns()
        buffer.extend(later), buffer.update(buffer.ids(-1), [50.0])
        data = buffer.get(buffer.ids())
        return now, data | {"number": data["number"] * 1.0}, buffer.sample(4)[1:]

    original, later = pt.ReplayBuffer(5, scheme, seed=0, storage=pt.Frames()), stacked(ITEMS[:2])
    train(original, 0, 9)
    done = copy.deepcopy(original)
    CALLS[name](done)
    states = outcome(copy.deepcopy(original)), outcome(done)
    pickled = pickle.dumps(original)
    for place in count():
        buffer = pickle.loads(pickled)
        if not interrupted(CALLS[name], buffer, place):
            break
        assert not buffer.lock._is_owned()
        assert_one_of(outcome(buffer), *states)
    assert place > 5


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("keys", [2, [2, 7, 8, 7]])
def test_an_interrupted_add_by_key_or_admission_has_happened_or_not(key, keys):
    def call(buffer):
        if keys == 2:
            return buffer.add({"k": 2, "text": "new"}, 9.0)
        return buffer.extend({"k": keys, "text": list("wxyz")}, [9.0, 5.0, 0.5, 6.0])

    def outcome(buffer):
        return buffer.sampler.columns(), buffer.at(slice(None)), key and buffer.find(range(9))

    original = pt.ReplayBuffer(3, pt.Proportional(evict="lowest", admit="if_higher"), key=key)
    original.extend({"k": [1, 2, 3], "text": list("abc")}, [1.0, 2.0, 3.0])
    call(done := copy.deepcopy(original))
    for place in count():
        if not interrupted(call, buffer := copy.deepcopy(original), place):
            break
        assert_one_of(outcome(buffer), outcome(original), outcome(done))
    assert place > 5


@pytest.mark.parametrize("storage", [None, pt.Frames()])
def test_an_interrupted_first_add_or_growth(storage):
    stacks = np.random.default_rng(0).integers(0, 256, (200, 8, 3, 3), np.uint8)
    for place in count():
        buffer = pt.ReplayBuffer(200, storage=storage)
        if not interrupted(lambda b: b.extend({"obs": stacks}), buffer, place):
            break
        if not len(buffer):
            buffer.extend({"obs": stacks})
        assert_same(buffer.at(slice(None))["obs"], stacks)


def test_a_folder_is_valid_wherever_an_add_with_its_flush_is_interrupted(tmp_path):
    folder = tmp_path / "live"
    buffer = pt.ReplayBuffer(3, storage=[pt.Frames(), pt.Disk(folder, flush_every=0)])
    buffer.extend(stacked(ITEMS[:3]), [0, 1, 2])
    for place in count():
        number = place % 30
        if not interrupted(lambda b, n=number: b.add(ITEMS[n], n), buffer, place):
            break
        assert_consistent(buffer, assert_whole)
        if place % 8 == 0:
            with pt.ReplayBuffer.load(shutil.copytree(folder, tmp_path / str(place))) as reopened:
                assert len(reopened) in (0, 3)
                if len(reopened):
                    assert_consistent(reopened, assert_whole)
    assert not list(folder.glob("*.partial"))


def test_an_interrupted_save_leaves_the_old_checkpoint_or_the_new(tmp_path):
    buffer, path = pt.ReplayBuffer(3, seed=0), tmp_path / "saved"
    buffer.add(plain(1))
    buffer.save(path)
    old = contents(buffer)
    buffer.add(plain(2))
    for place in count():
        if not interrupted(lambda b: b.save(path), buffer, place):
            break
        assert_one_of(contents(pt.ReplayBuffer.load(path)), old, contents(buffer))
    assert list(tmp_path.iterdir()) == [path]
