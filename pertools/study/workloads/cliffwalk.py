"""Blind Cliffwalk (Schaul et al. 2016): one rewarded transition among exponentially many."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.schemes import LearnerLoss, Scheme
from pertools.study.settings import BufferSettings, Labels, store
from pertools.study.trial import Trial
from pertools.study.workloads.base import (
    BYTES_PER_SLOT,
    Workload,
    buffer_sizes,
    check_enough,
    check_no_target_needed,
)
from pertools.support.checks import one_of, real_number, whole_number

ITEM_BYTES = 48
UPDATES_PER_ITEM = 200
CURVE_RATIO = 1.1
DIVERGED = 1e12


def transitions(states: int, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
    """The episodes of all 2^n action sequences, in random order. `pair` is 2 · state + action."""
    counts = np.append(2 ** np.arange(states)[::-1], 1)
    right_actions = rng.permutation(np.repeat(np.arange(states + 1), counts))
    lengths = np.minimum(right_actions + 1, states)
    state = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    right = state < np.repeat(right_actions, lengths)
    moves_on = right & (state < states - 1)
    return {
        "pair": 2 * state + (state + ~right) % 2,
        "reward": (right & ~moves_on).astype(np.float64),
        "discount": np.where(moves_on, 1 - 1 / states, 0.0),
        "next_state": np.where(moves_on, state + 1, 0),
    }


def true_values(states: int) -> list[float]:
    """Q* by `pair`."""
    return [
        (1 - 1 / states) ** (states - 1 - state) if action == state % 2 else 0.0
        for state in range(states)
        for action in (0, 1)
    ]


class QLearner:
    """Q = one weight a pair, plus a shared bias if linear.

    It works on lists: at these batch sizes NumPy's calls would cost more than the buffer's.
    """

    def __init__(
        self, states: int, linear: bool, rng: np.random.Generator, kappa: float | None = None
    ) -> None:
        self.kappa = kappa  # where the Huber loss bends; None for a squared loss
        self.weights: list[float] = rng.normal(0, 0.1, 2 * states).tolist()
        self.bias = float(rng.normal(0, 0.1)) if linear else 0.0
        self.linear = linear
        self.truth = true_values(states)
        gaps = [weight - true for weight, true in zip(self.weights, self.truth, strict=True)]
        self._gap_sum = sum(gaps)
        self._gap_squares = sum(gap * gap for gap in gaps)

    def errors(self, data: dict[str, NDArray[Any]]) -> NDArray[np.float64]:
        q = np.array(self.weights) + self.bias
        best = q.reshape(-1, 2).max(axis=1)
        return data["reward"] + data["discount"] * best[data["next_state"]] - q[data["pair"]]

    def learn(self, data: dict[str, Any], importance: list[float], rate: float) -> list[float]:
        """One step on the weighted batch. Returns the errors from before it."""
        q = self.weights
        bias = self.bias
        pairs = data["pair"].tolist()
        errors = [
            reward + discount * (max(q[2 * to], q[2 * to + 1]) + bias) - q[pair] - bias
            for pair, reward, discount, to in zip(
                pairs,
                data["reward"].tolist(),
                data["discount"].tolist(),
                data["next_state"].tolist(),
                strict=True,
            )
        ]
        truth = self.truth
        moved = 0.0
        squares = 0.0
        for pair, error, weight in zip(pairs, errors, importance, strict=True):
            slope = error if self.kappa is None else min(max(error, -self.kappa), self.kappa)
            change = rate * weight * slope
            squares += change * (2 * (q[pair] - truth[pair]) + change)
            q[pair] += change
            moved += change
        self._gap_sum += moved
        self._gap_squares += squares
        if self.linear:
            self.bias += moved
        return errors

    def mean_squared_error(self) -> float:
        bias = self.bias
        return (self._gap_squares + 2 * bias * self._gap_sum) / len(self.truth) + bias * bias


@dataclass(frozen=True, kw_only=True)
class Cliffwalk(Workload):
    """Q-learning on Blind Cliffwalk. The score is the updates until Q is within `tolerance`.

    Args:
        states: The chain's length n. The buffer holds 2^(n+1) − 2 transitions. Default 8.
        features: `"tabular"` (default), or `"linear"`, which adds a bias that all values share.
        batch_size: Default 1, at which β and `draw` change nothing under `normalize="batch"`.
        step_size: Of the step along the batch's mean gradient. Default 0.25.
        tolerance: The mean squared error of Q at which a run has converged. Default 0.001.
        max_updates: A run that gets this far, or diverges, is unconverged with this as its score.
            By default 200 a transition, and at least 20,000.
    """

    states: int = 8
    features: str = "tabular"
    batch_size: int = 1
    step_size: float = 0.25
    tolerance: float = 1e-3
    max_updates: int | None = None

    kind = "cliffwalk"
    labels = Labels(
        score_label="updates to convergence",
        curve_label="mean squared error of Q",
        step_label="updates",
        higher_is_better=False,
        log_scale=True,
        curve_is_score=False,
    )

    def __post_init__(self) -> None:
        store(
            self,
            states=whole_number("states", self.states, 2, 62),
            features=one_of("features", self.features, ("tabular", "linear")),
            batch_size=whole_number("batch_size", self.batch_size, 1, 2**62),
            step_size=real_number("step_size", self.step_size, high=1e6, above=True),
            tolerance=real_number("tolerance", self.tolerance, above=True),
        )
        if self.max_updates is not None:
            store(self, max_updates=whole_number("max_updates", self.max_updates, 1))

    def default_capacity(self) -> int:
        return 2 ** (self.states + 1) - 2

    def check(self, scheme: Scheme, buffer: BufferSettings) -> None:
        check_no_target_needed(scheme)
        check_enough(scheme, buffer, items=self.default_capacity(), batch_size=self.batch_size)

    def sizes(self, buffer: BufferSettings) -> dict[str, int]:
        items = self.default_capacity()
        chain = f"a Cliffwalk of {self.states} states ({items:,} transitions)"
        own = {chain: items * (BYTES_PER_SLOT + 3 * ITEM_BYTES)}
        return own | buffer_sizes(buffer, item_bytes=ITEM_BYTES, batch_size=self.batch_size)

    def run(self, trial: Trial) -> dict[str, Any]:
        items = self.default_capacity()
        kappa = LearnerLoss.of(trial.scheme).kappa
        learner = QLearner(self.states, self.features == "linear", trial.rng, kappa)
        every = max(items // 2, 50)
        end_flags = {"discount": "continues"}
        buffer = trial.buffer(items, true_errors=learner.errors, every=every, end_flags=end_flags)
        buffer.extend(transitions(self.states, trial.rng))

        cap = self.max_updates or UPDATES_PER_ITEM * max(items, 100)
        size = self.batch_size
        rate = self.step_size / self.batch_size
        tolerance = self.tolerance
        updates = 0
        next_point = 1
        error = math.inf
        while updates < cap:
            batch = buffer.sample(size)
            errors = learner.learn(batch.data, batch.weights.tolist(), rate)
            buffer.update(batch.ids, np.array(errors))
            updates += 1
            error = learner.mean_squared_error()
            if not tolerance <= error < DIVERGED:
                break
            if updates == next_point and updates < cap:
                trial.log(updates, error)
                next_point = math.ceil(updates * CURVE_RATIO)
        trial.log(updates, error)
        converged = error < tolerance
        return {"score": updates if converged else cap, "converged": converged, "final_mse": error}
