"""The states that a subject is put in. Each is built to make one kind of fault large."""

import math
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from pertools.auditing import turnover
from pertools.auditing.errors import Unfit
from pertools.auditing.oracle import Floats, Ints
from pertools.auditing.probe import fingerprint
from pertools.auditing.trial import AuditTrial
from pertools.schemes import Linear, Schedule, Scheme
from pertools.schemes.base import declared_signals
from pertools.support.arrays import to_numpy


class Scenario(NamedTuple):
    check: str
    capacity: int
    script: Callable[[AuditTrial], None]


def _plain(trial: AuditTrial, *, count: int, size: float, batches: dict[int, int]) -> None:
    trial.load(trial.adapted(count))
    trial.assign(trial.around(size, 1.5), rounds=2 if size < 1 else 1)
    for n, calls in batches.items():
        trial.measure(f"errors near {size:g}", n, calls)


def _two_levels(trial: AuditTrial) -> None:
    """Half the mass on a few large errors: the split between the levels is the best gauge of α."""
    alpha = trial.oracle.active.alpha
    gap = 3.4 / max(alpha, 0.3)
    high = min(np.exp(gap / 2), trial.scheme.clip or np.inf)
    is_high = trial.rng.permutation(trial.fill) < trial.fill / (1 + np.exp(alpha * gap))
    levels = np.where(is_high, high, high * np.exp(-gap))
    trial.add(trial.fill)
    trial.assign(lambda items: trial.errors(levels[items]), rounds=2)
    trial.measure("a few large errors among small ones", 64, 900)


def _batch_sizes(trial: AuditTrial) -> None:
    """Mild errors, under which a batch that recurs or depends on another stands out."""
    trial.load(trial.fill + 45)
    trial.assign(trial.around(1, 0.3))
    for n, calls in {4: 200, 8: 200, 16: 300, 31: 60, 33: 60, 64: 60, 100: 40, 128: 40}.items():
        trial.measure("errors close to 1", n, calls)
    with trial.phase("batches of every size up to 70, and some far larger"):
        for n in (*range(1, 71), 96, 127, 129, 200, 255, 500, 2048, 4097):
            trial.draw(n, 1)


def _extremes(trial: AuditTrial) -> None:
    trial.load(45)
    # Above α = 1, the ratio of two masses would leave float32's range.
    for decades in np.array([4, 12]) / max(1, trial.oracle.active.alpha):

        def wide(items: Ints, decades: float = decades) -> Floats:
            return trial.errors(10 ** trial.rng.uniform(-decades, decades, len(items)))

        trial.assign(wide)
        trial.measure(f"errors from 1e-{decades:.2g} to 1e{decades:.2g}", 256, 80)


def _bounds(trial: AuditTrial) -> None:
    """Errors where eps and clip decide the distribution."""
    scheme = trial.scheme
    trial.load(19)
    trial.assign(trial.around(scheme.eps or 1e-10, 1.5), rounds=3)
    trial.measure("errors near eps" if scheme.eps else "errors near 1e-10", 256, 60)
    if scheme.clip is not None:
        trial.assign(trial.around(scheme.clip, 1.0))
        trial.measure("errors near clip", 256, 60)


def _zeros(trial: AuditTrial) -> None:
    trial.load(11)
    usual = trial.around(100 * trial.scheme.eps or 1.0)
    # The first and last slots are among the zeros: a faulty descent ends there.
    trial.assign(lambda items: np.where(items % 5 < 2, 0.0, usual(items)), rounds=2)
    trial.measure("some errors 0", 64, 60)
    trial.assign(lambda items: np.zeros(len(items)), rounds=3)
    trial.measure("all errors 0", 32, 40)
    trial.learn(1, usual)
    trial.measure("all errors 0 but one", 32, 10)


def _updates(trial: AuditTrial) -> None:
    trial.load(trial.fill * 3 // 2)
    trial.assign(trial.around(1, 0.3))
    for n in (1, 2, 7):
        trial.learn(n, trial.around(30, 0.3))
        trial.measure(f"after {n} large error{'s' * (n > 1)}", 128, 10)
        trial.assign(trial.around(1, 0.3))
    earlier = trial.sample_for_later(5)
    trial.sample(5)
    trial.update(earlier, trial.errors_for(earlier, trial.around(30, 0.3)))
    trial.measure("after an update of the batch before the last", 128, 10)
    with trial.phase("an update after each batch"):
        for _ in range(trial.times(120)):
            trial.learn(4, trial.around(1, 2.5))


def _duplicates(trial: AuditTrial) -> None:
    trial.load(9 + sum(trial.setup.undrawable))
    for n in (12, 40, 300):
        reply = trial.sample(n)
        if len(np.unique(reply.tags)) == len(reply.tags):
            raise Unfit("no batch held an item twice")
        trial.update(reply, trial.around(1, 1.5)(reply.tags))
        situation = f"after {len(reply.tags)} different errors for {trial.oracle.size} items"
        trial.measure(situation, 256, 8)


def _new_items(trial: AuditTrial, *, count: int) -> None:
    """The largest priority falls below 1, rises, and falls again, which tells the rules apart."""
    trial.load(trial.adapted(count))
    trial.measure("no error yet", 64, 10)
    for size, history in ((0.03, "errors below 1"), (40, "errors rose"), (2, "errors fell")):
        trial.assign(trial.around(size, 0.7), rounds=2)
        trial.add(3)
        trial.measure(f"items added after {history}", 256, 16)
    for sign in (1, -1):
        reply = trial.sample(6)
        errors = trial.errors_for(reply, trial.around(2, 0.7))
        record = abs(trial.errors(np.array([4 * trial.oracle.max_seen]))[0])
        errors[reply.tags == reply.tags[len(errors) // 2]] = sign * record
        trial.update(reply, errors)
        trial.add(2)
        trial.measure(f"items added after the error {sign * record:.3g}", 256, 6)
    trial.add(trial.fill - 3)
    trial.measure("nearly all items added after the last update", 256, 6)


def _largest_is_evicted(trial: AuditTrial) -> None:
    """The oldest item has by far the largest priority when its turn comes to be evicted."""
    trial.load(trial.fill)
    usual = trial.around(2, 0.3)
    trial.assign(lambda items: usual(items) * np.where(items == 0, 32, 1))
    trial.add(1)
    trial.measure("an item added when the oldest had the largest error", 256, 6)
    trial.assign(trial.around(0.1, 0.3), rounds=2)
    trial.add(1)
    trial.measure("an item added after the largest error fell", 256, 6)


def _eviction(trial: AuditTrial) -> None:
    """Measures the buffer on both sides of each wrap."""
    trial.must_wrap()
    capacity = trial.capacity
    for goal in [*(capacity + k for k in (-1, 0, 1, capacity, capacity + 1)), 5 * capacity]:
        if goal > max(trial.oracle.added, sum(trial.setup.undrawable)):
            trial.add(goal - trial.oracle.added)
            trial.measure(f"after add number {trial.oracle.added}", 64, min(2 + capacity // 2, 200))
            trial.assign(trial.around(0.4, 0.7))


def _agent(trial: AuditTrial, *, steps: int, n: int) -> None:
    """Adds, draws and updates in turn, so that anything refreshed too late is out of date."""
    trial.load(min(trial.fill, trial.adapted(4)))
    with trial.phase(f"adds, batches of {n} and updates in turn"):
        for _ in range(trial.times(steps)):
            trial.add(int(trial.rng.integers(3)))
            if trial.rng.random() < 0.3:
                trial.sample(n)
                trial.add(1)
            trial.learn(n, trial.around(0.5, 1.0))
    trial.measure("after adds, batches and updates in turn", 128, 20)


def _schedules(trial: AuditTrial, *, most: int) -> None:
    """Runs past the end of a schedule, where it can be reached."""
    scheme = trial.scheme
    ends = [s.steps for s in (scheme.alpha, scheme.beta) if isinstance(s, Linear)]
    calls = max((end + 50 for end in ends if end <= most), default=2000)
    trial.load(trial.fill)
    trial.assign(trial.around(1, 1.5))
    for _ in range(4):
        with trial.phase("along the schedule"):
            trial.draw(4, min(calls // 4 + 1, 100))
        trial.draw(4, max(calls // 4 - 99, 0))
        trial.measure(f"after {trial.oracle.steps:,} sample calls", 256, 16)


def _drift(trial: AuditTrial, *, count: int, rounds: int, n: int) -> None:
    """Sums kept by differences lose the small masses whenever a huge one passes through."""
    trial.load(trial.adapted(count))
    trial.assign(trial.around(1))
    for step in range(trial.times(rounds)):
        trial.learn(n, trial.around(1))
        if step % 16 == 0 and count > trial.fill:
            trial.add(3)
    trial.measure(f"after {trial.oracle.steps:,} updates", 256, 40)
    for huge in (1e6, 1e12, 1e30):
        if trial.judge.refuted(1e-9):
            break
        for _ in range(3):
            trial.learn(8, trial.around(huge / 30))
            trial.assign(trial.around(1e-3), rounds=2)
        trial.measure(f"errors near 0.001 after some near {huge:g}", 256, 12)


def _late_updates(trial: AuditTrial, *, adds: int) -> None:
    trial.must_wrap()
    adds = adds if adds == 1 else math.ceil(adds * trial.capacity / 24)
    trial.load(trial.fill + 3)
    trial.assign(trial.around(0.3, 0.3))
    late = trial.sample_for_later(trial.fill // 2)
    trial.add(adds)
    trial.update(late, trial.errors_for(late, trial.around(100, 0.3)))
    trial.measure(f"an update that came {adds} add{'s' * (adds > 1)} late", 256, 12)


def _signals(trial: AuditTrial) -> None:
    """Signals with errors, alone, one at a time, not at all, and for new items."""
    names = list(trial.oracle.declared)
    usual = trial.around(1, 0.3)

    def give(situation: str, given: list[str], *, errors: bool) -> None:
        for _ in range(trial.calls(4 * trial.fill, 1)):
            reply = trial.sample(4 * trial.fill)
            new_errors = trial.errors_for(reply, usual) if errors else None
            trial.update(reply, new_errors, signals=trial.signals_for(reply.tags, given))
        trial.measure(situation, 256, 8)

    trial.load(trial.fill)
    give("signals given with errors", names, errors=True)
    for name in names:
        give(f"the signal {name!r} given without errors", [name], errors=False)
    give("errors given without signals", [], errors=True)
    trial.add(trial.fill // 2)
    trial.measure("items added in the place of some that had signals", 256, 8)
    give("signals for items that have had no error", names, errors=False)
    trial.add(trial.fill // 2, signals=names)
    trial.measure("items added with signals", 256, 8)
    give("a first error for items that were added with signals", [], errors=True)


def _fading(trial: AuditTrial, *, most: int) -> None:
    """Ages that differ by half-lives on the claimed clock alone, and then very many half-lives."""
    fade = trial.oracle.fade
    assert fade is not None
    by_adds = fade.clock == "add"
    usual = trial.around(1, 0.3)

    def wait(half_lives: float) -> None:
        ticks = min(math.ceil(half_lives * fade.half_life), most)
        if by_adds:
            trial.add(ticks)
        else:
            trial.draw(1, ticks)
            trial.add(3)

    trial.add(trial.adapted(3))
    for _ in range(4):
        wait(min(0.7, trial.fill / 5 / fade.half_life) if by_adds else 0.7)
        trial.draw(1, 5)
        trial.learn(8, usual)
    trial.measure("items of ages up to a few half-lives", 256, 24)
    trial.assign(usual)
    trial.measure("after new errors for old items", 256, 24)
    # 2^(birth / half_life) leaves float64 after 1,024 half-lives.
    if 1100 * fade.half_life <= most:
        wait(1100)
        wait(1)
        trial.assign(usual)
        trial.measure("after 1,100 half-lives", 256, 12)


def _pins(trial: AuditTrial) -> None:
    """The pinned items are the oldest, or the lowest, so eviction must pass them over."""
    trial.must_wrap()
    capacity = trial.capacity
    usual = trial.around(0.4, 0.3)
    trial.load(capacity)
    if capacity < 12 or trial.batch_size(capacity // 3) > capacity // 2:
        raise Unfit("it needs a capacity of at least 12, and of twice a batch")
    trial.assign(usual)
    reply = trial.sample(capacity // 3)
    trial.update(reply, trial.errors_for(reply, trial.around(0.1, 0.1)))
    trial.pin(reply, True)
    trial.measure("some items pinned", 128, 8)
    for count in (capacity - 2, capacity + 1):
        trial.add(count)
        trial.measure("adds after some items were pinned", 128, 12)
        trial.assign(usual)
    trial.pin(trial.sample(2 * capacity), False)
    trial.add(2)
    trial.measure("adds after the pinned items were released", 128, 8)
    trial.add(2, pinned=True)
    trial.add(capacity + 1)
    trial.measure("adds after some items were added pinned", 128, 12)
    for _ in range(capacity):
        if not trial.oracle.pinned.all():
            trial.add(1, pinned=True)
    if trial.oracle.pinned.all():
        tag = trial.first_tag + trial.oracle.added
        trial.probe.must_refuse("pins", "an add with every item pinned", "add", tag)
        trial.measure("every item pinned", 128, 8)


def _real_capacity(trial: AuditTrial) -> None:
    """Masses of 1 and 0.02: beyond a total of 2^18, float32 cannot resolve the small ones."""
    trial.keeps_log = False
    capacity = trial.fill
    # The oracle scans the buffer for each victim, and must draw every item to find a random one.
    evicted = max(1, min(capacity // 8, 2**27 // capacity))
    trial.load(capacity if trial.scheme.evict == "random" else capacity + evicted)
    small = 0.02 ** (1 / max(trial.oracle.active.alpha, 0.3))
    is_small = trial.rng.random(2 * trial.oracle.added) < 0.5
    trial.assign(lambda items: np.abs(trial.errors(np.where(is_small[items], small, 1.0))), 2)
    # Where the oracle takes O(N) for each batch, the batches are few and large.
    costly = trial.distribution_moves or trial.scheme.draw == "without_replacement"
    n = max(32, capacity // 16 if costly else min(capacity // 32, 4096))
    trial.measure(f"errors of 1 and {small:.2g} mixed", n, max(100, 16 * capacity // n))
    trial.assign(trial.around(1, 1.5))
    trial.measure("errors near 1", n, max(30, capacity // n))


def _arrays(trial: AuditTrial) -> None:
    trial.load(trial.fill)
    trial.assign(trial.around(1))
    for n in (32, 32, 8, 1, 256):
        kept = trial.sample(n)
        before = [fingerprint(part) for part in kept.returned]
        for _ in range(3):
            trial.learn(n, trial.around(1))
        trial.add(trial.fill // 2)
        names = zip(("tags", "handles", "weights"), kept.returned, before, strict=True)
        if changed := [name for name, part, was in names if fingerprint(part) != was]:
            text = f"later calls overwrite the {' and '.join(changed)} of a batch that was kept"
            trial.judge.contradict("arrays", text)
    handles = kept.returned[1]
    kind = to_numpy(handles, "handles").dtype if fingerprint(handles) is not None else None
    if kind in (np.float16, np.float32):
        text = f"handles are {kind}, which names the wrong item above 2^{np.finfo(kind).nmant + 1}"
        trial.judge.contradict("calls", text)
    trial.judge.exercised["arrays"] += trial.judge.exercised["contents"]


def _isolation(trial: AuditTrial) -> None:
    trial.load(trial.fill)
    trial.assign(trial.around(0.3))
    other = trial.subject(trial.seed // 2)
    for tag in range(trial.fill):
        other.call("add", trial.first_tag + 10_000 + tag)
    n = trial.batch_size(4)
    other.update(other.sample(n).returned[1], trial.around(100)(np.arange(n)))
    trial.add(2)
    trial.measure("while a second buffer is in use", 128, 12)


def _seed(trial: AuditTrial) -> None:
    def global_state() -> bytes:
        return pickle.dumps(np.random.get_state(legacy=False))  # noqa: NPY002

    def draws(seed: int) -> list[int]:
        subject = trial.subject(seed)
        for tag in range(trial.fill):
            subject.call("add", trial.first_tag + tag)
        n = trial.batch_size(1 if trial.scheme.draw == "without_replacement" else 3)
        return [tag for _ in range(50) for tag in subject.sample(n).tags.tolist()]

    trial.add(trial.fill)  # The oracle then knows whether these samples may be refused.
    trial.sample(1)
    before = global_state()
    first, again, other = draws(trial.seed), draws(trial.seed), draws(trial.seed + 1)
    trial.judge.exercised["seed"] += 3 * len(first)
    if global_state() != before:
        trial.judge.contradict("seed", "NumPy's global random state is used or changed")
    if first != again:
        trial.judge.contradict("seed", "the same seed gives other draws")
    if first == other and len(set(first)) > 10:
        trial.judge.contradict("seed", "another seed gives the same draws")


def _bad_input(trial: AuditTrial) -> None:
    demand_refusal = partial(trial.probe.must_refuse, "bad input")
    demand_refusal("a sample from an empty buffer", "sample", min(trial.setup.batch_sizes or [4]))
    trial.load(trial.fill)
    trial.assign(trial.around(1, 0.3))
    if not trial.setup.batch_sizes:
        demand_refusal("a batch size of -1", "sample", -1)
    if trial.scheme.draw == "without_replacement" and not trial.setup.batch_sizes:
        demand_refusal("a batch of more distinct items than exist", "sample", trial.fill + 1)
    reply = trial.sample(4)
    n = len(reply.tags)
    handles = reply.returned[1]
    for value in (np.nan, np.inf):
        errors = np.append([50.0] * (n - 1), value)
        demand_refusal(f"an error of {value}", "update", handles, errors)
    for count in sorted({1, n // 2, n + 2} - {0, n}):
        what = f"an array of length {count} as the errors of {n} handles"
        demand_refusal(what, "update", handles, np.full(count, 50.0))
    trial.add(1)
    trial.measure("after calls that were refused", 128, 20)


def scenarios(scheme: Scheme, capacity: int | None) -> Iterator[Scenario]:
    """The trials for a claim. `capacity` is that of the thorough mode."""
    usual = _usual(scheme, capacity)
    return _under_max_replays(list(usual)) if scheme.max_replays else usual


def _under_max_replays(usual: list[Scenario]) -> Iterator[Scenario]:
    """No state lasts long enough to be measured, so an agent's loop stands in where it can."""
    loop = partial(turnover.spending, steps=400)
    own = [
        Scenario("draws", 300, loop),
        Scenario("draws", 24, loop),
        Scenario("max replays", 12, loop),
        Scenario("eviction", 12, partial(loop, steps=100, overfill=2)),
        Scenario("admission", 12, partial(loop, steps=100, overfill=2)),
        Scenario("revisit", 12, loop),
        Scenario("pins", 12, partial(loop, steps=100, pinned=2)),
    ]
    due = dict.fromkeys(["max replays", *(scenario.check for scenario in usual)])
    for check in due:
        chosen = [scenario for scenario in own if scenario.check == check]
        yield from chosen or [Scenario(check, 12, turnover.used_up)]


def _usual(scheme: Scheme, capacity: int | None) -> Iterator[Scenario]:
    def plain(capacity: int, count: int, size: float, batches: dict[int, int]) -> Scenario:
        return Scenario("draws", capacity, partial(_plain, count=count, size=size, batches=batches))

    yield plain(300, 300, 1, {32: 600, 256: 120})
    yield Scenario("draws", 1500, _two_levels)
    yield plain(13, 31, 1, {1024: 80, 1: 800, 2: 400, 3: 400, 5: 200})
    yield plain(100, 37, 1e-3, {64: 100, 7: 100})
    yield plain(64, 100, 1e4, {512: 30})
    yield plain(1024, 1024, 20, {128: 80})
    yield plain(1, 1, 1, {1: 3, 4: 3})
    yield plain(2, 2, 1, {1: 100, 32: 30})
    yield plain(3, 4, 0.2, {2: 100, 257: 30})
    yield plain(6000, 6150, 0.5, {1000: 60})
    yield Scenario("draws", 257, _batch_sizes)
    yield Scenario("draws", 50, _extremes)
    yield Scenario("draws", 24, _bounds)
    yield Scenario("draws", 16, _zeros)
    yield Scenario("updates", 37, _updates)
    if scheme.draw != "without_replacement":
        yield Scenario("duplicates", 7, _duplicates)
    yield Scenario("new items", 40, partial(_new_items, count=12))
    yield Scenario("new items", 20, partial(_new_items, count=27))
    yield Scenario("new items", 6, _largest_is_evicted)
    if scheme.evict == "random":
        yield Scenario("eviction", 5, turnover.random_eviction)
    else:
        yield from (Scenario("eviction", size, _eviction) for size in (1, 2, 8, 21))
    yield Scenario("updates", 48, partial(_agent, steps=200, n=8))
    if isinstance(scheme.alpha, Schedule) or isinstance(scheme.beta, Schedule):
        yield Scenario("schedules", 16, partial(_schedules, most=10**6 if capacity else 20_000))
    yield Scenario("arrays", 40, _arrays)
    yield Scenario("isolation", 12, _isolation)
    yield Scenario("seed", 40, _seed)
    yield Scenario("bad input", 12, _bad_input)
    for adds in (1, 9, 24, 48):
        yield Scenario("late updates", 24, partial(_late_updates, adds=adds))
    if capacity is not None:
        yield Scenario("real capacity", capacity, _real_capacity)
        yield plain(10, 70_000 if scheme.evict == "oldest" else 7000, 1, {256: 40})
        yield Scenario("drift", 32, partial(_drift, count=32, rounds=32_000, n=32))
    yield Scenario("drift", 50, partial(_drift, count=70, rounds=1100, n=48))
    yield Scenario("drift", 50, partial(_drift, count=29, rounds=10, n=32))
    if declared_signals(scheme):
        yield Scenario("signals", 16, _signals)
    if fade := scheme.fade:
        size = int(np.clip(4 * fade.half_life, 24, 6000)) if fade.clock == "add" else 24
        yield Scenario("fading", size, partial(_fading, most=10**5 if capacity else 6000))
    yield Scenario("pins", 12, _pins)
    if scheme.admit == "reservoir":
        yield Scenario("admission", 2, turnover.reservoir)
    if scheme.admit == "if_higher":
        yield Scenario("admission", 8, turnover.if_higher)
    if scheme.revisit:
        yield Scenario("revisit", 8, turnover.revisit)
