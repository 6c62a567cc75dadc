"""Looks for the one setting that, if changed, would make a failed audit pass."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pertools.auditing.errors import Fault
from pertools.auditing.judge import Judge
from pertools.auditing.oracle import Oracle, value_at
from pertools.auditing.trial import AuditTrial
from pertools.schemes import Scheme
from pertools.schemes.base import DRAWS, INITIALS, NORMALIZATIONS

_NO_SETTING_EXPLAINS = {"calls", "arrays", "seed", "bad input", "real capacity"}
_USUAL: dict[str, tuple[Any, ...]] = {
    "draw": DRAWS,
    "normalize": NORMALIZATIONS,
    "initial": (*INITIALS, 1.0),
    "evict": ("oldest", "lowest"),
    "admit": ("always",),
    "revisit": (0.0,),
    "eps": (0.0, *(10.0**-power for power in range(1, 11))),
    "alpha": (0.0, 0.4, 0.5, 0.6, 0.7, 1.0),
    "beta": (0.0, 0.4, 0.5, 0.6, 1.0),
    "clip": (None, 1.0, 10.0, 100.0, 1000.0),
}


def _rivals(scheme: Scheme, trials: list[AuditTrial]) -> Iterator[tuple[str, Scheme]]:
    """Schemes that differ in one setting, each after that setting's name."""
    estimated = [(name, float(value)) for trial in trials for name, value in trial.judge.guesses]
    usual = [(name, value) for name, values in _USUAL.items() for value in values]
    if fade := scheme.fade:
        fades = [replace(fade, clock="sample" if fade.clock == "add" else "add"), None]
        # The third is exp(-age / half_life), and the last a fade of the priority, not the mass.
        for factor in (0.5, 2, math.log(2), 1 / (value_at(scheme.alpha, 0) or 1)):
            fades.append(replace(fade, half_life=max(factor * fade.half_life, 1e-3)))
        usual += [("fade", other) for other in fades]
    if limit := scheme.max_replays:
        usual += [("max_replays", other) for other in (limit + 1, limit - 1, None)]
    settings: list[tuple[str, Any]] = [*list(dict.fromkeys(estimated))[:8], *usual]
    for name, value in settings:
        if value != getattr(scheme, name):
            # Not every scheme takes every setting.
            with contextlib.suppress(ValueError, TypeError):
                yield name, replace(scheme, **{name: value})


def _explains(rival: Scheme, trial: AuditTrial, threshold: float) -> bool:
    oracle = Oracle(rival, trial.capacity, trial.setup.undrawable)
    judge = Judge(oracle, trial.judge.check, trial.judge_seed)
    try:
        for method, arguments in trial.log:
            getattr(judge, method)(*arguments)
            if judge.refuted(threshold):
                return False
    except (Fault, ValueError):
        return False
    return True


def diagnose(scheme: Scheme, trials: list[AuditTrial], threshold: float) -> str | None:
    """Replays what was seen under neighbouring schemes, without calling the subject again."""
    refuted = {check for trial in trials for check in trial.judge.refuted(threshold)}
    if not refuted or refuted & _NO_SETTING_EXPLAINS:
        return None
    # The short trials that failed are the quickest to refute a rival.
    order = sorted(trials, key=lambda t: (not t.judge.refuted(threshold), t.oracle.steps))
    for name, rival in _rivals(scheme, trials):
        if all(_explains(rival, trial, threshold) for trial in order):
            found = getattr(rival, name)
            return f"Everything seen fits {name}={found!r} in place of {getattr(scheme, name)!r}."
    return None
