"""Looks for the one setting that, if changed, would make a failed audit pass."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from pertools.auditing.judge import Judge
from pertools.auditing.oracle import Oracle, value_at
from pertools.auditing.report import Fault
from pertools.auditing.trial import AuditTrial
from pertools.schemes import Scheme
from pertools.schemes.base import DRAWS, EVICTIONS, INITIALS, NORMALIZATIONS

_USUAL: dict[str, tuple[Any, ...]] = {
    "draw": DRAWS,
    "normalize": NORMALIZATIONS,
    "initial": (*INITIALS, 1.0),
    "evict": EVICTIONS,
    "eps": (0.0, *(10.0**-power for power in range(1, 11))),
    "beta": (0.0, 0.4, 0.5, 0.6, 1.0),
    "clip": (None, 1.0, 10.0, 100.0, 1000.0),
}


class _Rival(NamedTuple):
    text: str
    scheme: Scheme
    older_first: bool = False


def _rivals(scheme: Scheme, trials: list[AuditTrial]) -> Iterator[_Rival]:
    estimated = [(name, float(value)) for trial in trials for name, value in trial.judge.guesses]
    usual: list[tuple[str, Any]] = [
        (name, value) for name, values in _USUAL.items() for value in values
    ]
    if fade := scheme.fade:
        fades = [replace(fade, clock="sample" if fade.clock == "add" else "add"), None]
        # The third is exp(-age / half_life), and the last a fade of the priority, not the mass.
        for factor in (0.5, 2, math.log(2), 1 / (value_at(scheme.alpha, 0) or 1)):
            fades.append(replace(fade, half_life=max(factor * fade.half_life, 1e-3)))
        usual += [("fade", other) for other in fades]
    for name, value in [*list(dict.fromkeys(estimated))[:8], *usual]:
        if value != (claimed := getattr(scheme, name)):
            setting: dict[str, Any] = {name: value}
            # Not every scheme takes every setting.
            with contextlib.suppress(ValueError, TypeError):
                changed = replace(scheme, **setting)
                yield _Rival(f"{name}={value!r} in place of {claimed!r}", changed)
    if any("rank" in trial.oracle.reads for trial in trials):
        yield _Rival("the older item ranked first among equal priorities", scheme, True)


def _explains(rival: _Rival, trial: AuditTrial, threshold: float) -> bool:
    oracle = Oracle(rival.scheme, trial.capacity, older_first=rival.older_first)
    judge = Judge(oracle, trial.judge.check, trial.judge_seed)
    seen = 0
    try:
        for method, arguments in trial.log:
            getattr(judge, method)(*arguments)
            if any(evidence.refutes(threshold) for evidence in judge.evidence[seen:]):
                return False
            seen = len(judge.evidence)
    except (Fault, ValueError):
        return False
    return True


def diagnose(scheme: Scheme, trials: list[AuditTrial], threshold: float) -> str | None:
    """Replays what was seen under neighbouring schemes, without calling the subject again."""
    against = [[e.check for e in t.judge.evidence if e.refutes(threshold)] for t in trials]
    failed = [trial for trial, checks in zip(trials, against, strict=True) if checks]
    no_setting_explains = {"calls", "arrays", "seed", "bad input", "real capacity"}
    if not failed or any(no_setting_explains.intersection(checks) for checks in against):
        return None
    order = sorted(trials, key=lambda trial: (trial not in failed, trial.oracle.steps))
    for rival in _rivals(scheme, trials):
        for at, trial in enumerate(order):
            if not _explains(rival, trial, threshold):
                # The trial that refuted one rival is the likeliest to refute the next.
                order.insert(0, order.pop(at))
                break
        else:
            return f"Everything seen fits {rival.text}."
    return None
