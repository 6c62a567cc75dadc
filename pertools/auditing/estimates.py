"""Says what a sampler does instead: the exponents that its draws and weights really follow."""

import math
from typing import NamedTuple

import numpy as np

from pertools.auditing import statistics
from pertools.auditing.law import Floats, Ints
from pertools.auditing.oracle import Oracle
from pertools.auditing.tally import Tally, name_item
from pertools.schemes import RankBased, Schedule, Scheme, Uniform
from pertools.schemes.base import replaces

Guesses = list[tuple[str, float]]
_BISECTIONS = 30


class Fit(NamedTuple):
    text: str
    guesses: Guesses


def _log_bases(oracle: Oracle) -> Floats | None:
    """The logarithm of what α is the exponent of, where the law is a plain power."""
    scheme = oracle.scheme
    if replaces(scheme, "plan") or isinstance(scheme.alpha, Schedule):
        return None
    if type(scheme).mass is RankBased.mass:
        return -np.log(oracle.ranks)
    priorities = oracle.priorities[: oracle.size]
    plain = type(scheme).mass in (Scheme.mass, Uniform.mass)
    return np.log(priorities) if plain and priorities.all() else None


def _inclusion(chances: Floats, n: float) -> Floats:
    """Nearly the chance to be among n draws without replacement: 1 − e^(−tP), summing to n."""
    t = n
    for _ in range(_BISECTIONS):
        left = np.exp(-t * chances)
        t += (n - (1 - left).sum()) / max(chances @ left, 1e-300)
    return -np.expm1(-t * chances)


def exponent_of_draws(oracle: Oracle, tally: Tally) -> Fit | None:
    """The maximum-likelihood α, if it is not the claimed one and does fit the counts."""
    bases, observed = _log_bases(oracle), tally.by_slot(oracle)
    if bases is None or np.ptp(bases) < 1e-3 or not 5 <= len(bases) <= 10_000:
        return None
    draws = observed.sum()

    def expected(alpha: float) -> Floats:
        chances = np.exp(alpha * bases - (alpha * bases).max())
        chances /= chances.sum()
        if tally.simulated:
            return tally.batches * _inclusion(chances, draws / tally.batches)
        return draws * chances

    low, high = -4.0, 4.0 + 2 * oracle.scheme.alpha
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if (observed - expected(middle)) @ bases > 0 else (low, middle)
    fitted = expected(low)
    information = (expected(low + 1e-3) - fitted) @ bases / 1e-3
    cells = statistics.pool(fitted)
    fit = statistics.goodness_of_fit(
        statistics.pooled(cells, observed), statistics.pooled(cells, fitted)
    )
    error = 1 / math.sqrt(information) if information > 0 else math.inf
    if not fit > 1e-3 or abs(low - oracle.scheme.alpha) < 3 * error:
        return None
    digits = 2 if error >= 0.005 else 3
    shown = f"{round(low, digits) + 0:.{digits}f} ± {max(error, 0.001):.{digits}f}"
    guesses = [("alpha", round(max(low, 0), places)) for places in (1, 2)]
    return Fit(f"draws follow α = {shown}, not {oracle.scheme.alpha:g}", guesses)


def explain_weights(oracle: Oracle, slots: Ints, seen: Floats, due: Floats, beta: float) -> Fit:
    """What is wrong with the weights of one batch."""
    usable = np.isfinite(seen) & (seen > 0)
    if not usable.all():
        at = int(usable.argmin())
        return Fit(f"a weight is {seen[at]:g}, where {due[at]:.4g} is expected", [])
    logs, due_logs = np.log(seen), np.log(np.clip(due, 1e-300, 1e300))
    if np.ptp(logs - due_logs) < 1e-4:
        ratio = math.exp(min((logs - due_logs).mean(), 700))
        how = f"normalize={oracle.scheme.normalize!r}"
        return Fit(f"all weights of a batch are {ratio:.5g} times those of {how}", [])
    if len(np.unique(due_logs.round(3))) >= 4:
        slope, offset = np.polyfit(due_logs, logs, 1)
        if np.abs(offset + slope * due_logs - logs).max() < 1e-4:
            alpha, found = oracle.active.alpha, round(slope * beta, 5) + 0
            text = (
                f"weights follow β = {found:.5g}, not {beta:.5g}, "
                f"or else α = {round(slope * alpha, 5) + 0:.4g}, not {alpha:g}"
            )
            return Fit(text, [("beta", round(found, 4)), ("alpha", round(slope * alpha, 4))])
    # Normalising moves all weights with one, so blame the item that stands out from the rest.
    gaps = logs - due_logs
    _, distinct = np.unique(slots, return_index=True)
    at = int(np.abs(gaps - np.median(gaps[distinct])).argmax())
    if abs(gaps[at]) < 1e-4:
        at = int(np.abs(gaps).argmax())
    name = name_item(oracle, oracle.items[slots[at]])
    return Fit(f"{name} has the weight {seen[at]:.5g}, where {due[at]:.5g} is expected", [])
