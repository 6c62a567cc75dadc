"""Tests of importance weights: against the closed form where there is one, and by their bias."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pertools.auditing import statistics
from pertools.auditing.draws import Finding, Guesses, name_item
from pertools.auditing.oracle import Distribution, Floats, Ints, Oracle, Simulated

TOLERANCE = 1.5e-4


def _logs(weights: NDArray, dtype: np.dtype) -> Floats:
    """The logarithms of weights, held to what float32 (or the subject's float16) can represent."""
    kind = np.finfo(np.float16 if dtype == np.float16 else np.float32)
    return np.log(np.clip(weights.astype(np.float64), float(kind.tiny), float(kind.max)))


def _tolerance(distribution: Distribution, weights: NDArray, betas: Floats) -> float:
    least = 2e-3 if weights.dtype == np.float16 else TOLERANCE
    power = np.abs(1 - betas).max() if distribution.reweighted else betas.max()
    return max(least, TOLERANCE * distribution.alpha * power)


def wrong_weights(
    oracle: Oracle, distribution: Distribution, slots: Ints, weights: NDArray, betas: Floats
) -> tuple[str, Guesses] | None:
    """What is wrong with the first weights that cannot be right, and settings that would fit."""
    tolerance = _tolerance(distribution, weights, betas)
    logs = _logs(weights, weights.dtype)
    due = distribution.weights(slots, betas)
    wrong = ~(weights >= 0)
    is_random = distribution.distinct and betas.any() and slots.shape[1] > distribution.plan.newest
    if not is_random or wrong.any():
        wrong |= ~(np.abs(logs - _logs(due, weights.dtype)) <= tolerance)
        if not wrong.any():
            return None
        row = int(wrong.any(axis=1).argmax())
        return _explain(oracle, slots[row], weights[row].astype(float), due[row], betas[row])
    # An inclusion probability grows with P, but no faster than P.
    order = distribution.rates[slots].argsort(axis=1)
    fall = -np.diff(np.take_along_axis(logs, order, axis=1))
    with np.errstate(all="ignore"):
        most = betas[:, None] * np.diff(np.log(np.sort(distribution.rates[slots])))
    for row, at in np.argwhere((fall < -2 * tolerance) | (fall > most + 2 * tolerance))[:1]:
        name = name_item(oracle, oracle.items[slots[row, order[row, at]]])
        text = (
            f"{name} has {math.exp(fall[row, at]):.5g} times the weight of the next likelier item, "
            f"where 1 to {math.exp(min(most[row, at], 700)):.5g} is expected"
        )
        return text, []
    return None


class BiasTests:
    """Collects the weights of one phase."""

    def __init__(self, oracle: Oracle):
        self._oracle = oracle
        self.draws = 0
        self._differences: list[Floats] = []
        self._summed = self._gap = self._variance = self._reach = 0.0

    def add(
        self,
        distribution: Distribution,
        slots: Ints,
        weights: NDArray | None,
        betas: Floats,
        simulated: Simulated | None,
    ) -> None:
        """Batches without replacement come with twice as many `simulated` ones."""
        if not (betas.any() and distribution.weights_certain):
            return
        weights = np.ones(slots.shape) if weights is None else weights
        corrects_fully = distribution.normalize == "none" and (betas == 1).all()
        if simulated is not None:
            self._differences.append(_against(simulated, distribution, slots, weights, betas))
        elif corrects_fully and distribution.chances.all() and distribution.newest is None:
            self._add_mean(distribution.chances, slots, weights)
        else:
            return
        self.draws += slots.size

    def _add_mean(self, chances: Floats, slots: Ints, weights: NDArray) -> None:
        """Estimate the mean of 1 + the relative age, which is 1.5."""
        size = len(chances)
        values = 1 + (self._oracle.items[:size].argsort().argsort() + 0.5) / size
        with np.errstate(over="ignore", invalid="ignore"):
            terms = values / (size * chances)
            self._variance += chances @ (terms - 1.5) ** 2 * slots.size
            self._gap += (weights * values[slots] - 1.5).sum()
        self._summed += slots.size
        self._reach = max(self._reach, terms.max(), 1.5)

    def tests(self) -> Iterator[Finding]:
        if self._summed and math.isfinite(self._gap + self._variance + self._reach):
            beyond = max(abs(self._gap) - 2 * TOLERANCE * self._summed, 0)
            text = (
                f"a weighted mean is {1 + self._gap / self._summed / 1.5:.4g} times the plain one"
            )
            yield text, statistics.bernstein(beyond, self._variance, self._reach)
        if self._differences:
            for group, gaps in zip(("more", "less"), np.hstack(self._differences), strict=True):
                text = (
                    f"the {group} likely items get too {'much' if gaps.sum() > 0 else 'little'} "
                    "weight: without replacement, weights follow from inclusion probabilities, "
                    "not from the first draw's P"
                )
                yield text, statistics.symmetric(np.nan_to_num(gaps))


def _against(
    simulated: Simulated, distribution: Distribution, slots: Ints, weights: NDArray, betas: Floats
) -> Floats:
    """How much more weight each batch gives the more and the less likely items than its twin.

    A twin is a simulated batch. Weights are divided by those at a typical time and raised to 1 / β,
    which leaves terms near 1 whose sum is the same on average for any unbiased weights.
    """
    batches = len(slots)
    twins = simulated[0][:batches]
    if distribution.newest is not None:
        twins = np.column_stack([twins, np.full(batches, distribution.newest)])
    times, spare_times = np.split(simulated[1], [batches])
    typical = np.full(batches, np.median(spare_times))
    powers = 1 / np.maximum(betas, 0.01)

    def excess(slots: Ints, given: NDArray) -> Floats:
        usual = distribution.weights(slots, betas, typical)
        logs = _logs(given, weights.dtype) - _logs(usual, weights.dtype)
        terms = np.expm1(np.minimum(logs * powers[:, None], 100))
        is_likely = distribution.chances[slots] * distribution.drawable > 1
        return np.array([terms * is_likely, terms * ~is_likely]).mean(axis=2)

    gaps = excess(slots, weights) - excess(twins, distribution.weights(twins, betas, times))
    rounding = _tolerance(distribution, weights, betas) * powers
    return gaps - gaps.clip(-rounding, rounding)


def _explain(
    oracle: Oracle, slots: Ints, seen: Floats, due: Floats, beta: float
) -> tuple[str, Guesses]:
    """What is wrong with the weights of one batch."""
    rest = (seen != 0) | (due != 0)
    slots, seen, due = slots[rest], seen[rest], due[rest]
    for at in np.flatnonzero(~(np.isfinite(seen) & (seen > 0))):
        return f"a weight is {seen[at]:g}, where {due[at]:.4g} is expected", []
    logs = np.log(seen)
    due_logs = np.log(np.clip(due, 1e-300, 1e300))
    gaps = logs - due_logs
    reweighted = oracle.scheme.draw == "reweighted"
    if np.ptp(gaps) < 1e-4:
        ratio = math.exp(min(gaps.mean(), 700))
        how = 'draw="reweighted"' if reweighted else f"normalize={oracle.scheme.normalize!r}"
        return f"all weights of a batch are {ratio:.5g} times those of {how}", []
    if len(np.unique(due_logs.round(3))) >= 4 and not reweighted:
        slope, offset = np.polyfit(due_logs, logs, 1)
        if np.abs(offset + slope * due_logs - logs).max() < 1e-4:
            alpha = oracle.active.alpha
            text = (
                f"weights follow β = {slope * beta:z.4f}, not {beta:.4f}, "
                f"or else α = {slope * alpha:z.4f}, not {alpha:g}"
            )
            return text, [("beta", round(slope * beta, 4)), ("alpha", round(slope * alpha, 4))]
    at = np.abs(gaps).argmax()
    name = name_item(oracle, oracle.items[slots[at]])
    return f"{name} has the weight {seen[at]:.5g}, where {due[at]:.5g} is expected", []
