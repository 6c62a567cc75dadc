"""Tests an n-step buffer: feeds it episodes, and works out each drawn item from their steps."""

import math
import reprlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from pertools.auditing.arguments import Sizes, check_make, sizes
from pertools.auditing.errors import Fault
from pertools.auditing.probe import Probe, Watchdog, drawn_numbers
from pertools.auditing.report import AuditReport, Verdict
from pertools.auditing.trial import MOST_FILLED
from pertools.support.checks import real_number, true_or_false, whole_number

CHECKS = {
    "calls": "every call returned, with steps that were added",
    "returns": "a return is the discounted sum of n rewards",
    "terminations": "a termination ends the return, and nothing is bootstrapped",
    "truncations": "a truncation ends the return, and its last state is bootstrapped",
    "seam": "no return runs from the newest step into the oldest",
    "discounts": "the discount is γ to the number of rewards",
    "next states": "the next state is the one after the last reward",
    "reachable": "steps with n rewards ahead of them are drawn",
    "last steps": "an episode's last steps are drawn",
}
_COLUMNS = ("tags", "returns", "next_tags", "discounts")
_ENDS = {"terminated": "terminations", "truncated": "truncations"}
_BATCHES = 300  # at most, between the adds of one trial


class NStepSubject(Protocol):
    def add(self, tag: int, reward: float, terminated: bool, truncated: bool) -> object:
        """Store the step from the state `tag` to `tag + 1`."""

    def sample(self, k: int) -> tuple[ArrayLike, ArrayLike, ArrayLike, ArrayLike]:
        """The tags, returns, next tags and discounts of `k` draws."""


class Step(NamedTuple):
    tag: int
    reward: float
    terminated: bool
    truncated: bool

    @property
    def end(self) -> str | None:
        return "terminated" if self.terminated else "truncated" if self.truncated else None


class Item(NamedTuple):
    tag: float
    value: float
    next_tag: float
    discount: float

    def __str__(self) -> str:
        return f"return {self.value:.6g}, next {self.next_tag:.8g}, discount {self.discount:.6g}"


class Finding(NamedTuple):
    """Findings sort with the smallest case first."""

    rewards: int
    added: int
    check: str
    cause: str
    case: str


def audit_returns(
    make: Callable[[int, int], NStepSubject],
    n: int,
    gamma: float,
    *,
    drops_last_steps: bool = False,
    capacities: Sizes = None,
    batch_sizes: Sizes = None,
    seed: int = 0,
    false_alarm: float = 1e-3,
    timeout: float = 150.0,
) -> AuditReport:
    """Test from outside whether a buffer's n-step returns are right.

    An item reaches over k steps: n, or fewer at its episode's end. Its return is Σ gamma^i · r_i,
    and its discount is gamma^k, or 0 after a termination. The newest n steps may be held back, or
    drawn with fewer rewards, and so may an episode be held back until it ends.

    Args:
        make: `make(capacity, seed)` returns a fresh object with `add(tag, reward, terminated,
            truncated)`, for the step from the state `tag` to `tag + 1`, and `sample(k) -> (tags,
            returns, next_tags, discounts)`, which draws about uniformly.
        n: The number of steps that it claims, up to 1,000.
        gamma: The discount for one step that it claims.
        drops_last_steps: It drops steps with fewer than n rewards ahead of them by design, so skip
            the check that they are drawn. Default False.
        capacities: The only capacities to build it with, from 4n + 8. By default two. One above
            10,000 is not filled, which leaves the seam untested.
        batch_sizes: The only batch sizes to ask for. By default 1 to 32, and at most what it holds.
        seed: Decides the episodes and the subjects' seeds. Default 0.
        false_alarm: The most that a correct buffer fails. Default 0.001.
        timeout: Seconds of CPU time after which a call counts as hung. Default 150.
    """
    check_make(make)
    n = whole_number("n", n, 1, 1000)
    gamma = real_number("gamma", gamma, high=1, above=True)
    drops_last_steps = true_or_false("drops_last_steps", drops_last_steps)
    least = 4 * n + 8
    capacities = sizes("capacities", capacities, least, 1 << 40) or (least, 8 * n + 37)
    batch_sizes = sizes("batch_sizes", batch_sizes, 1, 1 << 16)
    seed = whole_number("seed", seed)
    false_alarm = real_number("false_alarm", false_alarm, high=0.5, above=True)
    timeout = real_number("timeout", timeout, above=True)

    began = time.perf_counter()
    rng = np.random.default_rng(seed)
    findings: list[Finding] = []
    judged = Counter[str]()
    faults: dict[str, str] = {}
    with closing(Watchdog(timeout)) as watchdog:
        for capacity in capacities:
            trial = ReturnsTrial(n, gamma, capacity, batch_sizes, rng)
            try:
                probe = Probe(make, capacity, int(rng.integers(2**31)), watchdog)
                trial.run(probe, false_alarm / len(capacities))
            except Fault as fault:
                faults.setdefault("calls", f"{fault} ({trial.where})")
            findings += trial.findings
            judged += trial.judged
            if watchdog.fired:
                break

    # A sum that is wrong within an episode is wrong at its ends too, which then says nothing new.
    sums_are_wrong = any(finding.check == "returns" for finding in findings)
    for finding in sorted(findings):
        faults.setdefault(finding.check, f"{finding.cause}. Smallest case: {finding.case}")
    skipped = {}
    if sums_are_wrong:
        skipped = dict.fromkeys([*_ENDS.values(), "seam"], "the returns are wrong everywhere")
    if drops_last_steps:
        skipped["last steps"] = "the subject drops them by design"
    reasons = dict.fromkeys(CHECKS, "`calls` failed" if "calls" in faults else "no draw showed it")
    if "calls" not in faults and capacities[0] > MOST_FILLED:
        reasons["seam"] = f"it needs a capacity of at most {MOST_FILLED:,}, to wrap"
    verdicts = [
        Verdict(check, "skipped", skipped[check])
        if check in skipped
        else Verdict.of(check, claim, faults.get(check), judged[check], reasons[check])
        for check, claim in CHECKS.items()
        if check != "last steps" or n > 1
    ]
    return AuditReport(
        expect=f"{n}-step returns with γ = {gamma:g}",
        verdicts=tuple(verdicts),
        diagnosis=None,
        counts=None,
        false_alarm=false_alarm,
        seed=seed,
        draws=judged["calls"],
        seconds=time.perf_counter() - began,
    )


def _episodes(rng: np.random.Generator, n: int, capacity: int) -> Iterator[Step]:
    """Episodes shorter and longer than n, with each kind of end, until the buffer has wrapped."""
    ends = [(True, False), (False, True), (True, True)]
    lengths = sorted({1, 2, max(n - 1, 1), n, n + 1, 2 * n + 1})
    kinds = [(length, end) for length in lengths for end in ends]
    # The first is long enough to show the sums apart from any end, and the last fills the buffer.
    episodes = [(2 * n + 2, ends[0])]
    while sum(length for length, _ in episodes) < 2 * capacity or len(episodes) == 1:
        episodes += [kinds[index] for index in rng.permutation(len(kinds))]
    episodes.append((capacity + n, (False, False)))
    tag = 1000
    for length, end in episodes:
        rewards = rng.choice([-1, 1], length) * rng.integers(256, 1024, length) / 1024
        for t, reward in enumerate(rewards.tolist()):
            yield Step(tag + t, reward, *(end if t == length - 1 else (False, False)))
        # An episode's last state is not the next one's first, so that mixing them up shows.
        tag += length + 2


class ReturnsTrial:
    """One subject, and the steps that it has been given."""

    def __init__(
        self,
        n: int,
        gamma: float,
        capacity: int,
        batch_sizes: tuple[int, ...],
        rng: np.random.Generator,
    ):
        self.n = n
        self.gamma = gamma
        self.capacity = capacity
        self.findings: list[Finding] = []
        self.judged = Counter[str]()
        self._batch_sizes = batch_sizes
        self._rng = rng
        # The capacity, or the number of steps that stands in for one that is too large to fill.
        stand_in = 8 * max([n + 5, *batch_sizes])
        self._fill = capacity if capacity <= max(MOST_FILLED, stand_in) else stand_in
        self._steps = list(_episodes(rng, n, self._fill))
        self._index = {float(step.tag): t for t, step in enumerate(self._steps)}
        self._added = 0
        self._ended = 0  # steps of episodes that are over
        self._rounding = 2e-6 * (n + 4)
        # For each step, how many follow in its episode, itself included, up to n.
        self._reach = np.ones(len(self._steps), np.int64)
        for t in reversed(range(len(self._steps) - 1)):
            self._reach[t] = 1 if self._steps[t].end else min(self._reach[t + 1] + 1, n)

    @property
    def where(self) -> str:
        return f"capacity {self.capacity:,}, after {self._added:,} adds"

    def run(self, probe: Probe, false_alarm: float) -> None:
        stride = math.ceil(len(self._steps) / _BATCHES)
        most = min(self.capacity, len(self._steps))
        # Enough to see each step that is stored, if it has at least half the uniform probability.
        enough = 2 * (most + self.n) * math.log(len(self._steps) / false_alarm)
        for step in self._steps:
            probe.call("add", *step)
            self._added += 1
            self._ended = self._added if step.end else self._ended
            if self._added % (self._fill // 2) == 0:
                self._draw_all(probe, enough)
            elif self._added % stride == 0:
                self._draw(probe, 1)

    def _recent(self, end: int) -> range:
        """Buffers differ in what they count towards the capacity, and may hold n steps back."""
        return range(max(self._added - self._fill // 2, 0), max(min(self._added - self.n, end), 0))

    def _complete(self, steps: range) -> int:
        return int((self._reach[steps.start : steps.stop] == self.n).sum())

    def _draw(self, probe: Probe, draws: float) -> set[float]:
        """Judge at least so many draws, if the subject surely has enough. Returns their tags."""
        # The second count is for a subject that stores an episode only when it ends.
        complete = min(map(self._complete, (self._recent(self._added), range(self._ended))))
        k = int(self._rng.choice(self._batch_sizes or [min(complete, 32)]))
        if not complete or (k > complete and self._added < self.capacity + self.n):
            return set()
        items = Counter[Item]()
        for _ in range(math.ceil(draws / k)):
            returned = probe.call("sample", k)
            if not isinstance(returned, tuple | list) or len(returned) != len(_COLUMNS):
                shown = reprlib.repr(returned)
                raise Fault("calls", f"sample must return ({', '.join(_COLUMNS)}), not {shown}")
            named = zip(_COLUMNS, returned, strict=True)
            items.update(map(Item, *(drawn_numbers(*column, k).tolist() for column in named)))
        for item, count in items.items():
            self.judged.update(dict.fromkeys(self._judge(item), count))
        return {item.tag for item in items}

    def _draw_all(self, probe: Probe, draws: float) -> None:
        drawn = self._draw(probe, draws)
        for t in self._recent(self._ended) if drawn else ():
            steps = self._steps[t : t + self._reach[t]]
            check = "reachable" if len(steps) == self.n else "last steps"
            self.judged[check] += 1
            if steps[0].tag not in drawn:
                cause = "a stored step is never drawn"
                if check == "last steps":
                    cause = (
                        "steps with fewer than n rewards left in their episode are never drawn. "
                        "That is no wrong value: if they are dropped by design, give "
                        "drops_last_steps=True"
                    )
                self._note(check, cause, steps, f"is in none of {draws:,.0f} draws")

    def _note(self, check: str, cause: str, steps: list[Step], outcome: str) -> None:
        rewards = reprlib.repr([round(step.reward, 4) for step in steps])
        end = f", then {steps[-1].end}," if steps[-1].end else ""
        case = f"step {steps[0].tag} with rewards {rewards}{end} {outcome} ({self.where})"
        self.findings.append(Finding(len(steps), self._added, check, cause, case))

    def _sum(self, steps: list[Step], gamma: float) -> float:
        return sum(gamma**i * step.reward for i, step in enumerate(steps))

    def _judge(self, item: Item) -> list[str]:
        """Note what is wrong with an item, and return the checks that it speaks for."""
        t = self._index.get(item.tag, self._added)
        if t >= self._added:
            raise Fault("calls", f"the drawn tag {item.tag} was never added: an empty slot?")
        k = min(int(self._reach[t]), self._added - t)
        is_newest = t + self.n >= self._added
        if is_newest and item.discount and item.next_tag - item.tag in range(1, k):
            shorter = self._steps[t : t + int(item.next_tag - item.tag)]
            k = len(shorter) if self._is_sum(item, shorter, self.gamma) else k
        steps = self._steps[t : t + k]
        last = steps[-1]
        discount = 0.0 if last.terminated else self.gamma**k
        due = Item(item.tag, self._sum(steps, self.gamma), last.tag + 1, discount)

        def note(check: str, cause: str) -> None:
            self._note(check, cause, steps, f"gave {item}; expected: {due}")

        checks = ["calls", _ENDS[last.end] if last.end else "returns"]
        checks += ["seam"] if self._added > self.capacity else []
        if not self._is_sum(item, steps, self.gamma):
            note(*self._wrong_return(item, t, steps))
            return checks
        if not math.isclose(item.discount, discount, rel_tol=self._rounding, abs_tol=1e-37):
            note(*self._wrong_discount(item, steps))
        if last.terminated:  # Its next state is multiplied by 0.
            return checks
        if item.next_tag != due.next_tag:
            ahead = item.next_tag - item.tag
            note("next states", f"the next state is wrong: its tag is {ahead:g} ahead, not {k}")
        return [*checks, "discounts", "next states"]

    def _is_sum(self, item: Item, steps: list[Step], gamma: float, factor: float = 1) -> bool:
        return abs(item.value - factor * self._sum(steps, gamma)) <= 4 * self._rounding

    def _wrong_return(self, item: Item, t: int, steps: list[Step]) -> tuple[str, str]:
        """The check that fails, and the probable cause."""
        k = len(steps)
        is_stored = t + self.n <= self._added
        if end := steps[-1].end:
            kind = _ENDS[end][:-1]
            if k < self.n and (not is_stored or self._rewards_in(item, t) > k):
                return _ENDS[end], f"the return runs over a {kind}, into the next episode"
            return _ENDS[end], f"the return is wrong at a {kind}: it may run over it, or stop short"
        if not is_stored:
            return "seam", "the return runs past the newest step, into the oldest or empty slots"
        if self._added > self.capacity and self.judged["returns"] and not self._failed("returns"):
            return "seam", "the return is wrong once the buffer has wrapped"
        powers = [(steps, self.gamma, self.gamma), (steps, 1, 1), (steps[::-1], self.gamma, 1)]
        if any(self._is_sum(item, *power) for power in powers):
            return "returns", "the rewards have the wrong powers of γ, which are 1, γ, γ², ..."
        if count := self._rewards_in(item, t):
            return "returns", f"the return sums {count} rewards, not {k}"
        return "returns", "the return has the wrong rewards, or the wrong γ or powers of it"

    def _failed(self, check: str) -> bool:
        return any(finding.check == check for finding in self.findings)

    def _rewards_in(self, item: Item, t: int) -> int:
        """How many consecutive rewards give this return, whatever their episodes; else 0."""
        rewards = [step.reward for step in self._steps[t : t + self.n + 1]]
        sums = np.cumsum(self.gamma ** np.arange(len(rewards)) * rewards)
        fits = np.abs(sums - item.value) <= 4 * self._rounding
        return int(fits.argmax()) + 1 if fits.any() else 0

    def _wrong_discount(self, item: Item, steps: list[Step]) -> tuple[str, str]:
        last = steps[-1]
        if last.terminated:
            return "terminations", "a terminated episode is bootstrapped: the discount must be 0"
        if last.truncated and item.discount == 0:
            return "truncations", "a truncation is taken as a termination: its discount is 0"
        if self.gamma < 1 and item.discount > 0:
            power = math.log(item.discount, self.gamma)
            return (
                "discounts",
                f"the wrong power of γ: the discount is γ^{power:z.3g}, not γ^{len(steps)}",
            )
        return "discounts", f"the discount is not γ^{len(steps)}, though nothing terminated"
