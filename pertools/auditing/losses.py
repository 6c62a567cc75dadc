"""Tests whether a loss applies importance weights, by finite differences of its value."""

import reprlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pertools.auditing.arguments import Sizes, sizes
from pertools.auditing.errors import Fault
from pertools.auditing.oracle import Floats
from pertools.auditing.probe import Watchdog
from pertools.auditing.report import AuditReport, Verdict
from pertools.support.arrays import to_numpy
from pertools.support.checks import fits_in_memory, real_number, whole_number

Singles = NDArray[np.float32]
Loss = Callable[[Singles, Singles, Singles], object]
Evaluate = Callable[[Floats, Floats, Floats], float]

TOLERANCE = 0.02
_ROUNDING = 8 * float(np.finfo(np.float32).eps)
# Errors on both sides of any usual Huber threshold.
_SCALES = (1.0, 0.03, 0.3, 4.0, 30.0, 500.0)
_ATTEMPTS = 6  # to find batches whose gradients show above the rounding
_ITEMS = 8  # of a batch, whose gradients are taken
CHECKS = {
    "calls": "the loss returns one number, which depends on the predictions",
    "weights": "each item's gradient is its own weight times its unweighted gradient",
    "targets": "each prediction meets its own target",
}


class Case(NamedTuple):
    """A batch, and the finite difference by which each item's predictions are moved."""

    name: str
    predictions: Floats
    targets: Floats
    weights: Floats
    steps: Floats


class Ratios(NamedTuple):
    """Weighted over unweighted gradients, ± `slack`, of the `items` that rounding leaves clear."""

    case: Case
    items: NDArray[np.intp]
    values: Floats
    slack: Floats

    @property
    def weights(self) -> Floats:
        return self.case.weights[self.items]

    def follow(self, due: Floats) -> bool:
        """Whether they are `due` times one positive factor."""
        least = ((self.values - self.slack) / due).max()
        return bool(0 < least <= ((self.values + self.slack) / due).min())


def audit_loss(
    loss: Loss,
    shape: int | Sequence[int] = (),
    *,
    batch_sizes: Sizes = None,
    seed: int = 0,
    timeout: float = 150.0,
) -> AuditReport:
    """Test whether each item's gradient is its own weight times its unweighted gradient.

    One factor that the batch shares is free, so a sum, a mean and a weighted mean all pass.

    Args:
        loss: `loss(predictions, targets, weights)` takes float32 NumPy arrays and returns a scalar.
            Predictions and targets have the shape `(n, *shape)`, and weights (n,).
        shape: That of one item's prediction, exactly as the network gives it: `(1,)` for a column.
        batch_sizes: The only values of n to use. By default 2, 3, 8 and 32.
        seed: Decides the batches. Default 0.
        timeout: Seconds of CPU time after which a call counts as hung. Default 150.

    >>> def loss(predictions, targets, weights):
    ...     return (weights * (predictions - targets) ** 2).mean()
    >>> audit_loss(loss).passed, audit_loss(loss, shape=(1,)).passed
    (True, False)
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function of (predictions, targets, weights), not {loss!r}")
    lengths = shape if isinstance(shape, Sequence) else [shape]
    shape = tuple(whole_number("each length in shape", length, 1) for length in lengths)
    batch_sizes = sizes("batch_sizes", batch_sizes, 2, 4096) or (2, 3, 8, 32)
    numbers = int(batch_sizes[-1] * np.prod(shape, dtype=float))
    fits_in_memory(f"auditing the shape {shape}", 400 * numbers, "use a smaller one")
    seed = whole_number("seed", seed)
    timeout = real_number("timeout", timeout, above=True)

    began = time.perf_counter()
    rng = np.random.default_rng(seed)
    measured: list[Ratios] = []
    faults: dict[str, str] = {}
    with closing(Watchdog(timeout)) as watchdog, np.errstate(all="ignore"):
        evaluate = partial(_evaluate, loss, watchdog)
        for n in batch_sizes:
            try:
                measured += _measure(evaluate, partial(_cases, rng, (n, *shape)), watchdog)
            except Fault as fault:
                faults.setdefault("calls", f"{fault} (predictions {(n, *shape)}, weights ({n},))")
            if watchdog.fired:
                break
        if measured and "calls" not in faults and _ignores_pairing(evaluate, measured):
            faults["targets"] = (
                "shuffling the targets leaves the loss as it is: predictions and targets probably "
                f"broadcast into a matrix (smallest case: a batch of {batch_sizes[0]})"
            )
    if wrong := [ratios for ratios in measured if not ratios.follow(ratios.weights)]:
        faults["weights"] = f"{_cause(measured)}. {_shown(wrong[0])}"
    gradients = sum(len(ratios.items) for ratios in measured)
    judged = {"targets": 0} if "calls" in faults else {}
    verdicts = [
        Verdict.of(check, claim, faults.get(check), judged.get(check, gradients), "`calls` failed")
        for check, claim in CHECKS.items()
    ]
    tested = ", ".join(["n", *map(str, shape)]) if shape else "n,"
    return AuditReport(
        expect=f"a weighted loss of predictions of shape ({tested}), so shape={shape}",
        verdicts=tuple(verdicts),
        diagnosis=None,
        counts=None,
        false_alarm=0.0,
        seed=seed,
        draws=gradients,
        seconds=time.perf_counter() - began,
    )


def _evaluate(loss: Loss, watchdog: Watchdog, *arrays: Floats) -> float:
    singles = [array.astype(np.float32) for array in arrays]
    value = watchdog.run("the loss", partial(loss, *singles))
    try:
        return float(to_numpy(value, "the loss").item())
    except (TypeError, ValueError):
        shown = f"the shape {value.shape}" if hasattr(value, "shape") else reprlib.repr(value)
        raise Fault("calls", f"the loss must return one number, not {shown}") from None


def _cases(rng: np.random.Generator, shape: tuple[int, ...]) -> Iterator[Case]:
    def signed() -> Floats:
        return rng.choice([-1, 1], shape) * rng.uniform(0.5, 1.5, shape)

    def weights(largest: float) -> Floats:
        # From three items on they are never in order, so that sorting them shows.
        ladder = np.geomspace(largest / 4, largest, shape[0])
        return (
            ladder if shape[0] == 2 else np.append(ladder[1], rng.permutation(np.delete(ladder, 1)))
        )

    def probabilities() -> Floats:
        values = rng.uniform(0.2, 0.8, shape)
        return values / values.sum(-1, keepdims=True) if shape[1:] and shape[-1] > 1 else values

    # One item's share of the loss falls with n, and its change must stay above float32's rounding.
    step = min(max(shape[0] / 256, 1 / 64), 0.5)
    # Some normalisations give weights above 1.
    for largest in (1.0, 3.0):
        for scale in _SCALES:
            targets = rng.normal(0, max(scale, 1), shape)
            errors = scale * signed()
            steps = step * errors * rng.uniform(0.5, 1, shape)
            name = f"errors near {scale:g}"
            yield Case(name, targets + errors, targets, weights(largest), steps)
        # For a loss that takes the logarithm of its input.
        predictions = probabilities()
        targets = probabilities()
        room = np.min([predictions, 1 - predictions, 2 * np.abs(targets - predictions)], axis=0)
        steps = step * room * np.where(targets > predictions, 1, -0.5)
        yield Case("probabilities", predictions, targets, weights(largest), steps)


def _measure(
    evaluate: Evaluate, cases: Callable[[], Iterator[Case]], watchdog: Watchdog
) -> list[Ratios]:
    """A case may lie outside the loss's domain, or where it is flat, but not every case."""
    measured = []
    refusals = []
    for _ in range(_ATTEMPTS):
        for case in cases():
            try:
                ratios = _ratios(evaluate, case)
            except Fault as fault:
                if watchdog.fired:
                    raise
                refusals.append(fault)
            else:
                measured += [ratios] if len(ratios.items) > 1 else []
        if measured:
            return measured
    if refusals:
        raise refusals[0]
    raise Fault("calls", "the loss is not finite, or the predictions hardly change it")


def _ratios(evaluate: Evaluate, case: Case) -> Ratios:
    n = len(case.weights)
    items = np.linspace(0, n - 1, min(n, _ITEMS)).round().astype(np.intp)

    def differences(weights: Floats) -> tuple[Floats, float]:
        """For each item, and how much of one may be rounding."""
        values = np.empty((len(items), 2))
        for row, item in enumerate(items):
            for column, sign in enumerate((1, -1)):
                moved = case.predictions.copy()
                moved[item] += sign * case.steps[item]
                values[row, column] = evaluate(moved, case.targets, weights)
        changes = values[:, 0] - values[:, 1]
        return changes, _ROUNDING * np.abs(values).max() + 1e-3 * np.abs(changes).max()

    first, again = (evaluate(case.predictions, case.targets, case.weights) for _ in range(2))
    if abs(first - again) > _ROUNDING * abs(first):
        raise Fault("calls", "the same input gives different losses: fix the loss's random numbers")
    plain, plain_noise = differences(np.ones(n))
    weighted, noise = differences(case.weights)
    clear = np.abs(plain) > 30 * plain_noise
    values = weighted[clear] / plain[clear]
    rounding = (noise + np.abs(values) * plain_noise) / np.abs(plain[clear])
    return Ratios(case, items[clear], values, rounding + TOLERANCE * np.abs(values))


def _ignores_pairing(evaluate: Evaluate, measured: list[Ratios]) -> bool:
    """Whether the targets matter, but never their order."""

    def changes(case: Case, targets: Floats) -> bool:
        ones = np.ones(len(targets))
        before = evaluate(case.predictions, case.targets, ones)
        return not np.isclose(evaluate(case.predictions, targets, ones), before, 1e-4, 0)

    cases = [ratios.case for ratios in measured]
    if any(changes(case, np.roll(case.targets, 1, axis=0)) for case in cases):
        return False
    return any(changes(case, case.targets[[0] * len(case.targets)]) for case in cases)


def _cause(measured: list[Ratios]) -> str:
    def power(exponent: float) -> bool:
        return all(ratios.follow(ratios.weights**exponent) for ratios in measured)

    def is_shuffled(ratios: Ratios) -> bool:
        due = np.sort(ratios.weights)[ratios.values.argsort().argsort()]
        return ratios.follow(due)

    if all((np.abs(ratios.values - 1) <= ratios.slack).all() for ratios in measured):
        return "the weights are unused: they do not change the gradient"
    if power(0):
        return (
            "every item gets the same weight: the weights broadcast into a matrix, as (n,) does "
            "with (n, 1), or multiply a loss that is already reduced"
        )
    for exponent, how in {
        2: "squared: they multiply the error before it is squared, or are applied twice",
        0.5: "under a square root",
        -1: "inverted",
    }.items():
        if power(exponent):
            return f"the weights are {how}"
    whole = [ratios for ratios in measured if len(ratios.items) == len(ratios.case.weights)]
    wrong = [ratios for ratios in whole if not ratios.follow(ratios.weights)]
    if wrong and all(map(is_shuffled, wrong)):
        return "the weights are out of order: items get each other's"
    return (
        "the weights are probably inside a nonlinearity, such as a Huber loss or a clip, "
        "or reach other items: multiply each item's finished loss by its own"
    )


def _shown(ratios: Ratios) -> str:
    def listed(values: Floats) -> str:
        return ", ".join(f"{value:.3g}" for value in values)

    return (
        f"Smallest case: in a batch of {len(ratios.case.weights)} with {ratios.case.name}, the "
        f"weights {listed(ratios.weights)} multiply the gradients by {listed(ratios.values)}"
    )
