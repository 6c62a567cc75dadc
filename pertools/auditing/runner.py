"""Runs the scenarios and weighs their evidence together."""

import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from pertools.auditing.arguments import Sizes, check_make, sizes
from pertools.auditing.diagnosis import diagnose
from pertools.auditing.holding import readings
from pertools.auditing.probe import Make, Watchdog
from pertools.auditing.report import CHECKS, AuditReport, Evidence, Verdict
from pertools.auditing.scenarios import Scenario, scenarios
from pertools.auditing.trial import AuditTrial, Setup, error_range, signal_ranges
from pertools.schemes import Scheme
from pertools.schemes.base import declared_signals
from pertools.support.checks import fits_in_memory, real_number, whole_number

MAX_CAPACITY = 1 << 25
PROGRESS_DELAY = 3.0  # seconds
# A subject may compile code in these.
_COLD_TRIALS = 3
_ALWAYS = ("calls", "contents", "reachable", "batches", "weights")


def audit(
    make: Make,
    expect: Scheme,
    *,
    seed: int = 0,
    false_alarm: float = 1e-3,
    late_updates: bool = False,
    seeded: bool = False,
    bad_input: bool = False,
    pins: bool = False,
    capacity: int | None = None,
    capacities: Sizes = None,
    batch_sizes: Sizes = None,
    undrawable: tuple[int, int] = (0, 0),
    effort: float = 1.0,
    timeout: float = 15.0,
    progress: bool | None = None,
) -> AuditReport:
    """Test from outside whether a sampler follows the scheme `expect`.

    It tolerates float32 rounding, any order of slots or within a batch, and any choice among
    equally low items to evict. Among equal priorities `RankBased` must rank the newer first. A
    faded mass below 1e-190 of the total may be 0. `sample` must raise where a scheme's own mass is
    0 for every item, and may where weights under `normalize="buffer"` could underflow a float32.

    Without replacement, the false-alarm rate holds for weights from q = 1 − exp(−P·τ), where τ is
    when the first exponential clock outside the batch rings. For other unbiased weights it is
    approximate. A `Linear` is followed past its end if it has up to 20,000 steps, or a million in
    the thorough mode. A `Fade` of many thousands of calls shows only in the weights, so audit the
    same code with a short one.

    Args:
        make: `make(capacity, seed)` returns a fresh object with `add(tag)`,
            `sample(n) -> (tags, handles, weights)` and `update(handles, errors)`.
        expect: The scheme that it claims to follow. If that declares signals, `add` and `update`
            must take `signals=` as a buffer's do.
        seed: Decides the errors and the subjects' seeds. Default 0.
        false_alarm: The most that a correct sampler fails, over all checks together. Default 0.001.
        late_updates: Also use handles after further adds. Default False.
        seeded: Also ask for the same draws from the same seed. Default False.
        bad_input: Also ask that a NaN error and the like be refused. Default False.
        pins: Also test `add(tag, pinned=True)` and `pin(handles, pinned)`. Default False.
        capacity: Turns on the thorough mode, which also fills a buffer of this size (up to 2^25).
            It draws about 23 times as many items, and makes a million updates to a small buffer.
        capacities: The only capacities to build it with. By default many, from 1 to 6,000.
            One above 10,000 is not filled, so the checks of eviction are skipped.
        batch_sizes: The only batch sizes to ask for. By default many, from 1 to 4,097.
        undrawable: How many of the `(oldest, newest)` stored items it never draws. Default (0, 0).
            The newest may wait in the buffer or before it, and get their priority when they are
            added or released: the audit tries each, and reports the one that fits best.
        effort: Scales the number of draws, about 600,000 at the default of 1.
        timeout: Seconds of CPU time after which a call counts as hung, which fails the audit and
            ends it; ten times that in the first trials and at the real capacity. Default 15.
        progress: Whether an audit that lasts over three seconds shows a progress bar. By default
            it does in a terminal.

    >>> from pertools import Proportional
    >>> from pertools.auditing.subjects import pertools_subject
    >>> audit(pertools_subject(Proportional(alpha=0.5)), Proportional()).diagnosis
    'Everything seen fits alpha=0.5 in place of 0.6.'
    """
    check_make(make)
    if not isinstance(expect, Scheme):
        raise TypeError(f"expect must be a scheme, such as Proportional(), not {expect!r}")
    seed = whole_number("seed", seed)
    false_alarm = real_number("false_alarm", false_alarm, high=0.5, above=True)
    effort = real_number("effort", effort, high=100, above=True)
    if capacity is not None:
        capacity = whole_number("capacity", capacity, 1, MAX_CAPACITY)
        fits_in_memory(f"auditing a capacity of {capacity:,}", 400 * capacity, "lower it")
    timeout = real_number("timeout", timeout, above=True)
    if np.shape(undrawable) != (2,):
        raise TypeError(f"undrawable must be a pair (oldest, newest), not {undrawable!r}")
    oldest, newest = (whole_number("undrawable", count, 0, 1000) for count in undrawable)
    capacities = sizes("capacities", capacities, oldest + newest + 1, MAX_CAPACITY)
    batch_sizes = sizes("batch_sizes", batch_sizes, 1, 1 << 16)
    if capacities and capacity not in (None, *capacities):
        raise ValueError(f"capacity={capacity} must be one of capacities={list(capacities)}")

    began = time.perf_counter()
    wanted = {"late updates": late_updates, "seed": seeded, "bad input": bad_input, "pins": pins}
    planned = [s for s in scenarios(expect, capacity) if wanted.get(s.check, True)]
    bar = tqdm(
        total=len(planned), delay=PROGRESS_DELAY, leave=False, miniters=0, mininterval=0.5,
        disable=None if progress is None else not progress,
        bar_format="audit: {bar:20} {n}/{total} trials, {elapsed}{postfix}",
    )  # fmt: skip
    trials: list[AuditTrial] = []
    reports: dict[int, AuditReport] = {}  # by how many trials failed

    def show_progress(calls: int) -> None:
        for trial in trials[-1:]:
            bar.set_postfix_str(f"{calls:,} calls, {trial.judge.check}", refresh=False)
            bar.update(len(trials) - 1 - bar.n)

    with bar, closing(Watchdog(timeout, show_progress)) as watchdog:
        ranges = error_range(expect), signal_ranges(expect)
        given = Setup(
            make, expect, effort, watchdog, *ranges, capacities, batch_sizes, (oldest, newest)
        )
        # A pin or a signal goes with its own item, which must therefore be stored at once.
        for setup in [given] if pins or declared_signals(expect) else readings(given):
            trials.clear()
            seeds = np.random.SeedSequence(seed).spawn(len(planned))
            for (check, size, script), stream in zip(planned, seeds, strict=True):
                slow = len(trials) < _COLD_TRIALS or size == capacity
                watchdog.patience = timeout * (10 if slow else 1)
                trials.append(AuditTrial(setup, check, size, stream))
                trials[-1].run(script)
                if watchdog.fired:
                    break
            report = _report(expect, planned, trials, false_alarm, seed)
            if watchdog.fired or report.passed:
                break
            misfits = sum(bool(trial.judge.refuted(false_alarm / 1000)) for trial in trials)
            reports.setdefault(misfits, report)
        else:
            report = reports[min(reports)]
    return replace(report, seconds=time.perf_counter() - began)


def _report(
    expect: Scheme, planned: list[Scenario], trials: list[AuditTrial], false_alarm: float, seed: int
) -> AuditReport:
    evidence = [found for trial in trials for found in trial.judge.evidence]
    exercised = sum((trial.judge.exercised for trial in trials), Counter[str]())
    exercised["calls"] = exercised["contents"]
    tests = sum(found.p is not None for found in evidence)
    threshold = false_alarm / max(tests, 1)
    due = {*_ALWAYS, *(scenario.check for scenario in planned), *exercised}
    diagnosis = diagnose(expect, trials, threshold)
    if diagnosis is None or "alpha=" in diagnosis:
        evidence = [replace(found, text=found.exponent or found.text) for found in evidence]
    verdicts = [
        _verdict(check, trials, evidence, exercised[check], threshold, tests)
        for check in CHECKS
        if check in due
    ]
    counted = [found for found in evidence if found.counts is not None]
    shown = [found for found in counted if found.refutes(threshold)] or counted
    return AuditReport(
        expect=expect,
        verdicts=tuple(verdicts),
        diagnosis=diagnosis,
        counts=shown[0].counts if shown else None,
        false_alarm=false_alarm,
        seed=seed,
        draws=exercised["contents"],
        seconds=0.0,
    )


def _verdict(
    check: str,
    trials: list[AuditTrial],
    evidence: list[Evidence],
    draws: int,
    threshold: float,
    tests: int,
) -> Verdict:
    evidence = [found for found in evidence if found.check == check]
    against = [found for found in evidence if found.refutes(threshold)]
    values = [min(found.p * tests, 1.0) for found in evidence if found.p is not None]
    p = min(values, default=np.nan)
    # The scenarios run from plain to special, so the first finding is the easiest to act on.
    fault = against[0].text if against else None
    own = [trial for trial in trials if trial.judge.check == check] or trials
    reasons = (trial.cut_short for trial in own if trial.cut_short)
    why_not = next(reasons, "not reached: a fault or a refusal ended its trial")
    if all(trial.cut_short for trial in own):
        draws = 0  # They may have ended before the state that would show a fault.
    return Verdict.of(check, CHECKS[check], fault, draws, why_not)._replace(p_value=p)


def assert_sampler(make: Make, expect: Scheme, **options: Any) -> AuditReport:
    """`audit` for a test suite: raises AssertionError, with the report as its message.

    Args:
        make: Builds the sampler, as for `audit`.
        expect: The scheme that it claims to follow.
        **options: Any keywords of `audit`.
    """
    __tracebackhide__ = True
    report = audit(make, expect, **options)
    if not report.passed:
        raise AssertionError(f"\n{report}")
    return report
