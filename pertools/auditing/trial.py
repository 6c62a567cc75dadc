"""One subject and its judge, driven in step, and the operations that scenarios use."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from pertools.auditing.census import Census, can_follow_many
from pertools.auditing.errors import Fault, Unfit
from pertools.auditing.judge import Judge
from pertools.auditing.oracle import NEAR_TIE, Floats, Ints, Oracle, Signals
from pertools.auditing.probe import Make, Probe, Raised, Reply, Watchdog
from pertools.schemes import Schedule, Scheme, ShareOfTotal
from pertools.schemes.base import declared_signals, replaces

Errors = Callable[[Ints], Floats]
# Errors lie on a grid of this many steps a doubling, so that rounding cannot reorder them.
_GRID = 64
_BLOCK_DRAWS = 1 << 20
_TIE_BREAKS = 6
_MOST_BATCHES = 2000
# Filling a larger buffer in every trial would take minutes.
MOST_FILLED = 10_000


def nearest(allowed: Iterable[int], wanted: int) -> int:
    return min(allowed, key=lambda size: max(size / wanted, wanted / size))


@dataclass(frozen=True)
class Setup:
    """What all trials of one audit share."""

    make: Make
    scheme: Scheme
    effort: float
    watchdog: Watchdog
    error_range: tuple[float, float]
    signal_ranges: dict[str, tuple[float, float]]
    capacities: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    undrawable: tuple[int, int]


def _holding(scheme: Scheme, errors: Floats, signals: Signals | None = None) -> Oracle:
    """An oracle with an item for each error, to see what the scheme makes of them."""
    oracle = Oracle(scheme, len(errors))
    oracle.add(len(errors))
    oracle.update(np.arange(len(errors)), errors, signals)
    return oracle


def error_range(scheme: Scheme) -> tuple[float, float]:
    """The smallest and largest error to use: those whose mass a float32 sampler can still hold."""

    def fits(error: float) -> bool:
        try:
            oracle = _holding(scheme, np.array([error, -error]))
            mass = oracle.masses().max()
        except ValueError:
            return False
        return max(mass, oracle.priorities.max()) <= 1e31 and (error > 1 or mass >= 1e-30)

    low = next((e for e in (1e-12, 1e-6, 1e-3, 0.1) if fits(e)), 0.5)
    return low, next((e for e in (1e30, 1e12, 1e6, 1e3, 30.0, 5.0) if fits(e)), 1.5)


def signal_ranges(scheme: Scheme) -> dict[str, tuple[float, float]]:
    """For each signal, the widest of a few ranges near its declared value that the scheme takes."""

    def fits(name: str, ends: tuple[float, float]) -> bool:
        try:
            oracle = _holding(scheme, np.ones(9), {name: np.linspace(*ends, 9)})
            return bool(oracle.masses().max() <= 1e31)
        except ValueError:
            return False

    ranges = {}
    for name, value in declared_signals(scheme).items():
        unit = value or 1.0
        candidates = [(unit / 8, 4 * unit), (unit / 8, unit), (unit, 4 * unit), (-unit, -unit / 8)]
        low, high = sorted(next((ends for ends in candidates if fits(name, ends)), (value, value)))
        ranges[name] = low, high
    return ranges


class AuditTrial:
    """`log` holds every call to the judge, so that other schemes can be tried on it."""

    def __init__(self, setup: Setup, check: str, planned: int, seeds: np.random.SeedSequence):
        self.setup = setup
        self.scheme = setup.scheme
        self._planned = planned
        self._hidden = sum(setup.undrawable)
        wanted = planned if check == "real capacity" else planned + self._hidden
        self.capacity = nearest(setup.capacities or [wanted], wanted)
        self.fill = self.capacity if self.capacity <= max(MOST_FILLED, wanted) else wanted
        """The capacity, or the number of items that stands in for one that is too large to fill."""
        self.cut_short: str | None = None
        self.rng = np.random.default_rng(seeds)
        self.seed, self.judge_seed = self.rng.integers(2**31, size=2).tolist()
        # Tags are not slot numbers, nor the 0 of an empty slot, and float32 holds them exactly.
        self.first_tag = int(self.rng.integers(1000, 9000))
        oracle = Oracle(self.scheme, self.capacity, setup.undrawable)
        self.judge = Judge(oracle, check, self.judge_seed)
        self._census = Census(self._probe_sample, self.batch_size, self.first_tag)
        self.log: list[tuple[str, tuple[Any, ...]]] = []
        self.keeps_log = True
        sample = _holding(self.scheme, np.array([1.0, -1.0]))
        sample.masses()  # Shows which columns the scheme reads, or raises if the scheme is broken.
        self._ranked = "rank" in sample.reads
        self.adds_in_bulk = self.scheme.evict != "random" or can_follow_many(sample)
        """Whether the oracle can follow several adds to a full buffer at once."""
        self.distribution_moves = (
            sample.moves_with_draws
            or isinstance(self.scheme.alpha, Schedule)
            or self.scheme.plan(0, 10**6) != self.scheme.plan(1, 10**6)
        )

    @property
    def oracle(self) -> Oracle:
        return self.judge.oracle

    def restart(self) -> None:
        """Go on with a fresh subject."""
        self.probe = self.subject(int(self.rng.integers(2**31)))
        self._to_judge("restart")

    def weigh_survival(self) -> None:
        """Test all the random evictions so far together."""
        self._to_judge("weigh_survival")

    def _drop_spent(self) -> None:
        if self.scheme.max_replays:
            self._to_judge("follow", "drop_spent")

    def subject(self, seed: int) -> Probe:
        return Probe(self.setup.make, self.capacity, seed, self.setup.watchdog)

    def _to_judge(self, method: str, *arguments: Any) -> None:
        if self.keeps_log:
            self.log.append((method, arguments))
        getattr(self.judge, method)(*arguments)

    @contextmanager
    def phase(self, situation: str) -> Iterator[None]:
        self._to_judge("begin", situation)
        yield
        self._to_judge("end")

    def times(self, count: int) -> int:
        """`count` at the default effort."""
        return max(1, round(count * self.setup.effort))

    def errors(self, sizes: Floats) -> Floats:
        """Errors of about these sizes with random signs, exact in float32."""
        low, high = self.setup.error_range
        steps = np.floor(np.log2(np.clip(sizes, low, high)) * _GRID) + 0.5
        rounded = (2 ** (steps / _GRID)).astype(np.float32).astype(np.float64)
        # Far below eps, float32 would tie priorities that float64 keeps apart.
        ordered = self._ranked or self.scheme.evict == "lowest"
        rounded[sizes <= (self.scheme.eps * 1e-3 if ordered else 0)] = 0
        return np.where(self.rng.random(len(sizes)) < 0.5, rounded, -rounded)

    def around(self, size: float, spread: float = 1.0) -> Errors:
        """Log-normal errors, `spread` being the standard deviation of their logarithm."""
        return lambda items: self.errors(
            size * np.exp(spread * self.rng.standard_normal(len(items)).clip(-3, 3))
        )

    def add(self, count: int, *, pinned: bool = False, signals: Sequence[str] = ()) -> None:
        """Add about `count` items, avoiding ties that a correct sampler may break either way."""
        oracle = self.oracle
        goal = oracle.added + count
        while oracle.added < goal:
            wanted = goal - oracle.added
            if oracle.fade and isinstance(self.scheme.initial, ShareOfTotal):
                # Shares of a fading total dwindle, and correct samplers underflow differently.
                wanted = min(wanted, math.ceil(50 * oracle.fade.half_life))
                if oracle.size and oracle.initial() < 1e-20:
                    self.learn(8, self.around(1))
            if not any(self._add_untied(wanted, pinned, signals) for _ in range(_TIE_BREAKS)):
                return

    def adapted(self, count: int) -> int:
        """A number of adds that wraps this buffer if `count` would have wrapped the planned one."""
        return count - self._planned + self.fill if count > self._planned else count + self._hidden

    def must_wrap(self) -> None:
        if self.fill < self.capacity:
            raise Unfit(f"it needs a capacity of at most {MOST_FILLED:,}, to fill many times")

    def load(self, count: int) -> None:
        """Add the first items. Where the lowest is evicted, they must differ before the wrap."""
        count = max(count, self._hidden + 1)
        self.add(min(count, self.capacity))
        if count > self.capacity:
            if self.scheme.evict == "lowest":
                self.assign(self.around(0.3))
            self.add(count - self.capacity)

    def _add_untied(self, wanted: int, pinned: bool, signals: Sequence[str]) -> bool:
        """Add items if no tie can affect them, or else change some priorities and return False."""
        self._drop_spent()
        oracle = self.oracle
        stored = oracle.priorities[: oracle.size]
        room = self.capacity - oracle.size
        count = wanted
        if self._ranked and self.scheme.initial == "mean" and (stored != 1).any():
            mean = oracle.initial()
            count = int(np.abs(stored - mean).min() > 10 * NEAR_TIE * mean)
        if count and self.scheme.evict == "lowest":
            count = min(count, room) or self._untied_offers(count, pinned)
        if count and self.scheme.evict == "random":
            count = min(count, room) or (count if self.adds_in_bulk and not pinned else 1)
        if not count:
            self.learn(min(oracle.size, 64), self.around(0.3 * (np.median(stored) or 1)))
            return False
        values = self.signals_for(np.arange(count), signals)
        for k in range(count):
            keywords: dict[str, Any] = {"pinned": True} if pinned else {}
            if values:
                keywords["signals"] = {name: float(column[k]) for name, column in values.items()}
            self.probe.call("add", self.first_tag + oracle.added + k, **keywords)
        if room or self.scheme.evict != "random":
            self._to_judge("follow", "add", count, pinned, values)
            return True
        kept, replies = self._census.take(oracle, count)
        self._to_judge("follow_evictions", count, pinned, values, kept)
        for _, alike in groupby(replies, lambda reply: len(reply.tags)):
            self._judge_batches(list(alike))
        return True

    def _untied_offers(self, wanted: int, pinned: bool) -> int:
        """How many adds to a buffer that evicts its lowest have an outcome that is certain."""
        oracle = self.oracle
        evictable = oracle.priorities[~oracle.pinned]
        least = evictable.min(initial=np.inf)
        if self.scheme.admit == "if_higher" and not pinned:
            # Before any update, equal priorities are equal however a subject rounds them.
            is_equal = oracle.initial() == least and not oracle.steps
            if is_equal or oracle.initial() < least * (1 - 100 * NEAR_TIE):
                return wanted
            if oracle.initial() <= least * (1 + 100 * NEAR_TIE):
                return 0
        # As many adds as there are lowest items evict them all, in whatever order.
        tied = int((evictable <= least * (1 + NEAR_TIE)).sum())
        if tied == 1:
            return 1
        # A share of the total may fall to the lowest priority while the group is being evicted.
        steady = not isinstance(self.scheme.initial, ShareOfTotal)
        above = oracle.initial() > least * (1 + 100 * NEAR_TIE)
        return tied if steady and above else 0

    def batch_size(self, n: int) -> int:
        """The batch size nearest to n that the scheme and the subject can draw."""
        if self.oracle.size <= self._hidden:
            raise Unfit("every item that it stores is undrawable")
        n = max(n, 1)
        allowed = self.setup.batch_sizes
        if self.scheme.draw != "without_replacement":
            return nearest(allowed or [n], n)
        most = self.oracle.distribution().drawable
        if allowed and allowed[0] > most:
            raise Unfit(f"it stores too few items for a batch of {allowed[0]:,} distinct ones")
        return nearest([size for size in allowed if size <= most] or [min(n, most)], n)

    def calls(self, n: int, batches: int) -> int:
        """How many of the subject's batches stand in for so many of n."""
        if not self.setup.batch_sizes:
            return batches
        return max(batches, min(batches * n // self.batch_size(n), _MOST_BATCHES))

    def _probe_sample(self, n: int) -> Reply:
        try:
            return self.probe.sample(n)
        except Raised:
            if self.setup.batch_sizes and n > self.oracle.size - self._hidden:
                raise Unfit(f"the subject refuses a batch of {n:,} from fewer items") from None
            raise

    def sample(self, n: int) -> Reply:
        self._drop_spent()
        reply = self._probe_sample(self.batch_size(n))
        self._judge_batches([reply])
        return reply

    def sample_for_later(self, n: int) -> Reply:
        """A batch whose handles no later call can overwrite."""
        reply = self.sample(n)
        return reply._replace(returned=(None, copy.deepcopy(reply.returned[1]), None))

    def _judge_batches(self, replies: list[Reply]) -> None:
        items = np.array([reply.tags for reply in replies]) - self.first_tag
        given = [reply.weights for reply in replies if reply.weights is not None]
        if 0 < len(given) < len(replies):
            ones = np.ones(items.shape[1], np.float32)
            given = [ones if reply.weights is None else reply.weights for reply in replies]
        self._to_judge("batches", items, np.array(given) if given else None)

    def update(
        self, reply: Reply, errors: Floats | None, *, signals: Signals | None = None
    ) -> None:
        """Without `signals`, each that the scheme declares is given its declared value."""
        if signals is None:
            signals = {n: np.full(len(reply.tags), v) for n, v in self.oracle.declared.items()}
        if changed := self.probe.update(reply.returned[1], errors, signals):
            self.judge.contradict("arrays", f"update changes the caller's {changed} in place")
        self._to_judge("follow", "update", reply.tags - self.first_tag, errors, signals)

    def pin(self, reply: Reply, pinned: bool) -> None:
        self.probe.call("pin", reply.returned[1], pinned)
        self._to_judge("follow", "pin", reply.tags - self.first_tag, pinned)

    def signals_for(self, items: Ints, names: Iterable[str]) -> Signals:
        """Values of these signals, exact in float32, and the same wherever an item repeats."""
        signals = {}
        distinct, indices = np.unique(items, return_inverse=True)
        for name in names:
            values = self.rng.uniform(*self.setup.signal_ranges[name], len(distinct))
            signals[name] = values.astype(np.float32).astype(np.float64)[indices]
        return signals

    def errors_for(self, reply: Reply, errors: Errors) -> Floats:
        """An error for each draw, and the same one wherever an item repeats."""
        distinct, indices = np.unique(reply.tags - self.first_tag, return_inverse=True)
        return errors(distinct)[indices]

    def learn(self, n: int, errors: Errors) -> None:
        reply = self.sample(n)
        self.update(reply, self.errors_for(reply, errors))

    def assign(self, errors: Errors, rounds: int = 1) -> None:
        """Give nearly all items new errors. Only a drawn item can be updated."""
        size = self.oracle.size
        n = min(4 * size + 8, max(2048, min(size // 2, 65_536)))
        # A priority that remembers the old one needs several updates to come down.
        if replaces(self.scheme, "priority") and rounds > 1:
            rounds *= 2
        for _ in range(self.calls(n, rounds * math.ceil(2 * size / n))):
            self.learn(n, errors)

    def draw(self, n: int, batches: int) -> None:
        """Draw batches and do nothing with them."""
        one_by_one = self.scheme.draw == "without_replacement" and self.distribution_moves
        block = 1 if one_by_one else max(1, _BLOCK_DRAWS // n)
        for done in range(0, batches, block):
            size = self.batch_size(n)
            self._judge_batches(
                [self._probe_sample(size) for _ in range(min(block, batches - done))]
            )

    def measure(self, situation: str, n: int, batches: int) -> None:
        """Judge `batches` batches of n, or of as many as suit draws without replacement."""
        if self.distribution_moves and batches > 100:
            batches = max(100, batches // 3)
        if self.scheme.draw == "without_replacement" and n > self.oracle.size > 1:
            # A batch of the whole buffer shows nothing of the distribution.
            smaller = max(1, self.batch_size(n) // 3)
            batches = max(batches, min(batches * n // smaller, 150))
            n = smaller
        with self.phase(f"{situation}, batches of {self.batch_size(n):,}"):
            self.draw(n, self.times(self.calls(n, batches)))

    def run(self, script: Callable[["AuditTrial"], None]) -> None:
        try:
            self.probe = self.subject(self.seed)
            script(self)
        except Unfit as reason:
            self.cut_short = str(reason)
        except Fault as fault:
            refused = isinstance(fault, Raised) and str(fault).startswith("sample(")
            if refused and self.oracle.may_refuse_sample():
                return
            self.judge.contradict(fault.check, str(fault))
            if self.judge.check != "draws":
                self.judge.contradict(self.judge.check, str(fault))
