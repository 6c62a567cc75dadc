"""Draws, weights and items that once went wrong in silence. Each test has the right value."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from itertools import count

import numba
import numpy as np
import pytest

import pertools as pt
from tests.buffer.test_threads_and_interrupts import interrupted

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")


def filled(scheme, errors, seed=0, **options):
    buffer = pt.ReplayBuffer(len(errors), scheme, seed=seed, **options)
    buffer.extend({"t": np.arange(len(errors)), "error": np.asarray(errors, float)}, errors)
    return buffer


# Weights


@pytest.mark.parametrize("normalize", ["batch", "buffer", "none"])
def test_a_mix_of_many_parts_keeps_its_weights_unbiased(normalize):
    errors, scheme = [0.1] * 90 + [10] * 10, pt.Proportional(alpha=1, beta=1, normalize=normalize)
    mix = pt.Mix({str(p): filled(scheme, errors, p) for p in range(8)}, seed=0)
    batches = [mix.sample(64) for _ in range(1000)]
    weighted = sum(batch.weights @ batch.data["error"] for batch in batches)
    mean = weighted / sum(batch.weights.sum() for batch in batches)
    assert mean == pytest.approx(1.09, abs=0.1 if normalize == "batch" else 0.04)


@pytest.mark.parametrize("normalize", ["batch", "buffer", "none"])
def test_a_mix_normalises_the_unscaled_weights_of_unlike_parts_once(normalize):
    first = pt.Proportional(alpha=1, beta=1, eps=0, normalize=normalize)
    second = pt.RankBased(alpha=1, beta=0.5, normalize=normalize)
    parts = {"a": filled(first, [1, 2, 5]), "b": filled(second, [3, 1])}
    mix = pt.Mix(parts | {"c": filled(pt.Uniform(), [1, 9])}, seed=0)
    unscaled = {
        "a": 8 / 3 / np.array([1, 2, 5]),
        "b": np.array([4 / 3, 2 / 3]) ** -0.5,
        "c": [1, 1],
    }
    for n in [1, 2, 5, 40] * 5:
        batch = mix.sample(n)
        rows = zip(mix.parts(batch.ids), batch.data["t"], strict=True)
        weights = np.array([unscaled[name][t] for name, t in rows])
        largest = {"batch": weights.max(), "buffer": 8 / 3, "none": 1}[normalize]
        np.testing.assert_allclose(batch.weights, weights / largest, rtol=1e-6)


def test_parts_that_disagree_on_normalize_are_refused():
    parts = {"a": filled(pt.Proportional(), [1]), "b": filled(pt.RankBased(normalize="none"), [1])}
    with pytest.raises(ValueError, match="one normalize"):
        pt.Mix(parts)


@pytest.mark.parametrize("draw", ["stratified", "iid", "without_replacement"])
@pytest.mark.parametrize("kind", [pt.Proportional, pt.RankBased, pt.Uniform, pt.CER])
def test_any_slice_of_a_batch_is_a_fair_batch(kind, draw):
    buffer = filled(kind(draw=draw), np.linspace(1, 3, 400))
    drawn = np.array([buffer.sample(16).data["t"] for _ in range(1500)])
    by_row = drawn.mean(0) - drawn.mean()
    assert abs(by_row).max() < 4 * drawn.std() / np.sqrt(1500)


@pytest.mark.parametrize(
    "scheme",
    [pt.Proportional, pt.RankBased, pt.CER, lambda **given: pt.UniformMixing(share=0.3, **given)],
)
def test_weights_without_replacement_are_unbiased(scheme):
    scheme = scheme(alpha=1, beta=1, normalize="none", draw="without_replacement")
    buffer = filled(scheme, [100] * 5 + [1] * 95)
    batches = [buffer.sample(32) for _ in range(3000)]
    totals = sum(np.bincount(batch.data["t"], batch.weights, 100) for batch in batches) / 3000 / 32
    assert totals[:5].sum() == pytest.approx(0.05, abs=0.001)
    assert totals.sum() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("scheme", [pt.Uniform, pt.Proportional, pt.DequePriority])
def test_without_replacement_is_exact_for_like_items_and_for_a_whole_buffer(scheme):
    scheme = scheme(draw="without_replacement", normalize="none")
    np.testing.assert_allclose(filled(scheme, [0.3] * 10).sample(4).probabilities, 1 / 10)
    whole = filled(scheme, [1, 5, 20]).sample(3, beta=1)
    np.testing.assert_allclose([whole.probabilities * 3, whole.weights], 1, rtol=1e-6)


@dataclass(frozen=True)
class UsedUp(pt.Scheme):
    depends_on = ("priority", "replays")

    def mass(self, items):
        return items.priority * (items.replays < 4)


def test_an_own_mass_of_zero_everywhere_is_refused_but_priorities_of_zero_are_not():
    buffer = filled(UsedUp(), [1.0])
    buffer.sample(4)
    with pytest.raises(ValueError, match=r"UsedUp\.mass is 0 for all 1 items"):
        buffer.sample(1)
    assert buffer.snapshot().probability.tolist() == [0]
    assert filled(UsedUp(eps=0), [0, 0]).sample(2).probabilities.tolist() == [0.5, 0.5]


def test_weights_that_underflow_are_refused_and_change_nothing():
    scheme = pt.Proportional(fade=pt.Fade(1), normalize="buffer")
    buffer, other = filled(scheme, np.ones(1000)), filled(pt.Uniform(), np.ones(1000))
    buffer.snapshot()  # Reading may rescale the faded masses.
    before = buffer.sampler.state(), other.sampler.state()
    for source in (buffer, pt.Mix({"other": other, "fading": buffer})):
        with pytest.raises(ValueError, match=r'underflow.*normalize="batch"'):
            source.sample(8)
    np.testing.assert_equal((buffer.sampler.state(), other.sampler.state()), before)
    assert filled(scheme, np.ones(100)).sample(8).weights.min() > 0


def test_a_mix_keeps_hindsight_rewards_that_only_one_part_widens():
    def part(first):
        buffer, t = pt.ReplayBuffer(9, episodes=pt.Episodes()), first + np.arange(3)
        obs, after = ({"achieved_goal": at, "desired_goal": t * 0} for at in (t, t + 1))
        buffer.extend({"obs": obs, "reward": t * 0, "next_obs": after, "done": t < 0})
        return buffer

    view = pt.Hindsight(lambda achieved, desired: np.where(achieved > 9, -0.25, 1), share=1)
    data = pt.Mix({"a": part(0), "b": part(10)}, seed=0).sample(8, view=view).data
    assert data["reward"].tolist() == np.where(data["obs"]["achieved_goal"] > 9, -0.25, 1).tolist()


# Signals


@dataclass(frozen=True)
class Doubt(pt.Scheme):
    signals = {"std": 1.0}  # noqa: RUF012
    depends_on = ("priority", "std")

    def mass(self, items):
        return items.priority / items.std


@pytest.mark.parametrize("typo", ["sdt", "Std", "stds"])
def test_a_misspelt_signal_is_refused_unless_it_was_given_beside_the_right_one(typo, tmp_path):
    buffer = filled(Doubt(), [1.0])
    buffer.update([0], [1.0], signals={"std": [2.0], "novelty": [0.0]})
    mix = pt.Mix({"only": buffer})
    for call in (
        lambda: buffer.update([0], None, signals={typo: [3.0]}),
        lambda: buffer.add({"t": 0, "error": 0.0}, signals={typo: 3.0}),
        lambda: mix.update(mix.sample(1).ids, [1.0], signals={typo: [3.0]}),
    ):
        with pytest.raises(ValueError, match=f"no signal '{typo}': did you mean 'std'"):
            call()
    buffer.update([0], None, signals={"loss": [3.0]})
    assert buffer.snapshot()["std"].tolist() == [2]
    buffer.update([0], None, signals={"std": [4.0], typo: [5.0]})
    buffer.save(tmp_path / "saved")
    loaded = pt.ReplayBuffer.load(tmp_path / "saved")
    loaded.update([0], None, signals={typo: [3.0]})
    assert loaded.snapshot()["std"].tolist() == [4]


# Child processes


def drawn(source):
    return tuple(source.sample(20).ids)


def send_drawn(source, queue):
    queue.put(drawn(source))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_draw_apart_unless_there_is_a_seed(method):
    context, errors = multiprocessing.get_context(method), np.ones(1000)
    unseeded, seeded = filled(pt.Proportional(), errors, None), filled(pt.Proportional(), errors)
    mix = pt.Mix({"a": filled(pt.Uniform(), [1], None), "b": filled(pt.Uniform(), [1], None)})
    queue = context.Queue()
    children = [context.Process(target=send_drawn, args=(unseeded, queue)) for _ in range(2)]
    for child in children:
        child.start()
    assert len({queue.get(timeout=120), queue.get(timeout=120), drawn(unseeded)}) == 3
    with context.Pool(1) as pool:
        sources = unseeded, mix, unseeded.sampler, seeded
        assert [len(set(pool.map(drawn, [source] * 3, 1))) for source in sources] == [3, 3, 3, 1]


KEPT = []


def fill_and_return(folder):
    KEPT.append(pt.ReplayBuffer(10, storage=pt.Disk(folder)))
    KEPT[-1].extend({"t": np.arange(7)})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_that_ends_without_close_leaves_a_whole_folder(method, tmp_path):
    child = multiprocessing.get_context(method).Process(target=fill_and_return, args=[tmp_path])
    child.start()
    child.join()
    with pt.ReplayBuffer.load(tmp_path) as buffer:
        assert buffer.at(slice(None))["t"].tolist() == list(range(7))


def test_a_folder_follows_updates_though_nothing_is_added(tmp_path):
    def after_a_kill():
        with buffer.lock:
            copy = shutil.copytree(tmp_path / "live", tmp_path / str(next(copies)))
        with pt.ReplayBuffer.load(copy) as reopened:
            return list(reopened.priorities.values())

    storage, copies = pt.Disk(tmp_path / "live", flush_every=0.1), count()
    with filled(pt.DequePriority(), [1.0, 2.0], storage=storage) as buffer:
        for priorities in ([1.0, 2.0], [5.0, 6.0]):
            buffer.update(buffer.ids(), priorities)
            deadline = time.monotonic() + 60
            while after_a_kill() != priorities:
                assert time.monotonic() < deadline
                time.sleep(0.2)


# Compiled callers


@numba.njit
def add_to_first(samplers):
    return samplers[0].add(5.0).id, len(samplers[0])


def test_a_sampler_in_a_typed_list_follows_pins_and_schemes():
    sampler = pt.Sampler(3, seed=0)
    held = numba.typed.List([sampler])
    sampler.pin(sampler.add().id)
    sampler.set_scheme(pt.RankBased())
    assert [add_to_first(held) for _ in range(3)] == [(1, 2), (2, 3), (5, 3)]
    assert sampler.ids().tolist() == [0, 2, 5]
    sampler.set_scheme(pt.LAP())
    with pytest.raises(ValueError, match="needs Python"):
        add_to_first(held)


def test_the_threads_of_a_prange_take_turns():
    script = """
import numba, numpy as np, pertools as pt

@numba.njit(parallel=True)
def work(sampler, tree, ids):
    for i in numba.prange(len(ids)):
        ids[i] = sampler.add(1.0).id
        draw = sampler.sample(4)
        sampler.update(draw.ids, draw.weights)
        tree.set(i % 512, 1.0 * (i % 512))

sampler, tree, ids = pt.Sampler(1000), pt.SumTree(512), np.zeros(50_000, np.int64)
work(sampler, tree, ids)
print(len(set(ids)), sampler.steps, round(sampler.columns()["probability"].sum(), 9), tree.total)
"""
    environment = os.environ | {"NUMBA_NUM_THREADS": "2", "NUMBA_THREADING_LAYER": "workqueue"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == ["50000", "50000", "1.0", str(511 * 256.0)]


# Items


def test_pinned_items_that_cannot_all_be_kept_are_refused():
    buffer = pt.ReplayBuffer(100)
    with pytest.raises(ValueError, match="150 items with pinned=True do not fit in the 100"):
        buffer.extend({"t": np.arange(150)}, pinned=True)
    assert len(buffer) == 0


@pytest.mark.parametrize("call", ["set", "update"])
def test_an_interrupt_leaves_all_parts_of_a_mix_changed_or_none(call):
    for line in count():
        parts = {name: filled(pt.LAP(), [1.0], recorder=pt.Recorder()) for name in "abc"}
        mix = pt.Mix(parts, seed=0)
        arguments = mix.sample(3).ids, {"error": [7.0] * 3} if call == "set" else [7.0] * 3
        if not interrupted(lambda mix, given=arguments: getattr(mix, call)(*given), mix, line):
            break
        seen = {(part.at(0)["error"], part.priorities[0]) for part in parts.values()}
        assert len(seen) == 1
    assert line > 20 and seen != {(1, 1)}


def test_ids_that_were_cut_to_32_bits_are_named():
    mix = pt.Mix({"only": filled(pt.Uniform(), [1, 2])})
    with pytest.raises(ValueError, match="cut to 32 bits"):
        mix.update(mix.sample(2).ids.astype(np.int32), [1, 2])
    sampler = pt.Sampler(2**20 + 1, pt.Uniform())
    sampler.update(np.int32([sampler.add().id]), [1])
    for _ in range(2**11):  # Each use of a slot adds 2^21 to its id.
        sampler.clear()
        last = sampler.add().id
    with pytest.raises(ValueError, match="cut to 32 bits"):
        sampler.update(np.int64([last]).astype(np.int32), [1])


def test_an_id_that_was_cut_to_an_earlier_one_is_refused():
    buffer = pt.ReplayBuffer(2**20, pt.Uniform())
    for _ in range(2**12 + 1):
        buffer.clear()
        last = buffer.add({"x": 0})
    cut = np.int64([last]).astype(np.int32)
    assert cut[0] == 0
    for call in (buffer.update, buffer.priorities.__setitem__):
        with pytest.raises(ValueError, match="cut to 32 bits"):
            call(cut, [1])
    with pytest.raises(ValueError, match="cut to 32 bits"):
        buffer.priorities[cut]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
def test_real_interrupts_never_leave_the_lock_held():
    def interrupt(*_):
        raise KeyboardInterrupt

    assert threading.current_thread() is threading.main_thread()
    buffer = filled(pt.Proportional(), np.ones(8))
    buffer.update(buffer.sample(2).ids, np.ones(2))
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-4, 3000):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    buffer.update(buffer.sample(2).ids, np.ones(2))
            assert not buffer.lock._is_owned()
    finally:
        signal.signal(signal.SIGALRM, previous)
