"""Blind Cliffwalk (Schaul et al. 2016): one rewarded transition among exponentially many."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.schemes import LearnerLoss, Scheme
from pertools.study.settings import BufferSettings, Labels, count
from pertools.study.trial import Trial
from pertools.study.workloads.base import (
    BYTES_PER_SLOT,
    Workload,
    buffer_sizes,
    check_enough,
    check_no_target_needed,
)
from pertools.support.checks import one_of, real_number, whole_number
from pertools.support.frozen import setting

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
    """Q = one weight a pair, plus a shared bias if linear. The Huber loss bends at `kappa`.

    It works on lists: at these batch sizes NumPy's calls would cost more than the buffer's.
    """

    def __init__(self, states: int, linear: bool, rng: np.random.Generator, kappa: float) -> None:
        weights = rng.normal(0, 0.1, 2 * states)
        self.q: list[float] = (weights + rng.normal(0, 0.1) if linear else weights).tolist()
        self.linear = linear
        self.kappa = kappa

    def errors(self, data: dict[str, NDArray[Any]]) -> NDArray[np.float64]:
        q = np.array(self.q)
        best = q.reshape(-1, 2).max(axis=1)
        return data["reward"] + data["discount"] * best[data["next_state"]] - q[data["pair"]]

    def learn(self, data: dict[str, Any], importance: list[float], rate: float) -> list[float]:
        """One step on the weighted batch. Returns the errors from before it."""
        q = self.q
        columns = [data[name].tolist() for name in ("pair", "reward", "discount", "next_state")]
        errors = [
            reward + discount * max(q[2 * to], q[2 * to + 1]) - q[pair]
            for pair, reward, discount, to in zip(*columns, strict=True)
        ]
        bias_change = 0.0
        for pair, error, weight in zip(columns[0], errors, importance, strict=True):
            slope = error if abs(error) <= self.kappa else math.copysign(self.kappa, error)
            q[pair] += rate * weight * slope
            bias_change += rate * weight * slope
        if self.linear:
            self.q = [value + bias_change for value in q]
        return errors


@dataclass(frozen=True, kw_only=True)
class Cliffwalk(Workload):
    """Q-learning on Blind Cliffwalk. The score is the updates until Q is within `tolerance`.

    The chain has n states and two actions. The right action alternates and moves on, the wrong one
    ends the episode, and only the last right action pays. γ is 1 − 1/n, and Q starts normal with
    standard deviation 0.1. The buffer holds the episodes of all action sequences, in random order,
    before the first update. So every rule for `initial` gives 1, and `evict` matters only with a
    smaller `capacity`. The table `runs` also has `final_mse`.

    Args:
        states: The chain's length n. The buffer holds 2^(n+1) − 2 transitions. Default 8.
        features: `"tabular"` (default), or `"linear"`, which adds a bias that all values share.
        batch_size: Default 1, at which β and `draw` change nothing under `normalize="batch"`.
        step_size: Of the step along the batch's mean gradient. Default 0.25.
        tolerance: The mean squared error of Q at which a run has converged. Default 0.001.
        max_updates: A run that gets this far, or diverges, is unconverged with this as its score.
            By default 200 a transition, and at least 20,000.
    """

    states: int = setting(8, whole_number, 2, 62)
    features: str = setting("tabular", one_of, ("tabular", "linear"))
    batch_size: int = setting(1, count)
    step_size: float = setting(0.25, real_number, high=1e6, above=True)
    tolerance: float = setting(1e-3, real_number, above=True)
    max_updates: int | None = setting(None, count)

    kind = "cliffwalk"
    fresh_every = 5
    labels = Labels(
        score_label="updates to convergence",
        curve_label="mean squared error of Q",
        step_label="updates",
        higher_is_better=False,
        log_scale=True,
        curve_is_score=False,
    )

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
        kappa = LearnerLoss.of(trial.scheme).kappa or math.inf
        learner = QLearner(self.states, self.features == "linear", trial.rng, kappa)
        every = max(items // 2, 50)
        end_flags = {"discount": "continues"}
        buffer = trial.buffer(items, true_errors=learner.errors, every=every, end_flags=end_flags)
        buffer.extend(transitions(self.states, trial.rng))

        cap = self.max_updates or UPDATES_PER_ITEM * max(items, 100)
        truth = true_values(self.states)
        rate = self.step_size / self.batch_size
        next_point = 1
        for updates in range(1, cap + 1):
            batch = buffer.sample(self.batch_size)
            errors = learner.learn(batch.data, batch.weights.tolist(), rate)
            buffer.update(batch.ids, np.array(errors))
            error = math.dist(learner.q, truth) ** 2 / len(truth)
            if not self.tolerance <= error < DIVERGED:
                break
            if updates == next_point and updates < cap:
                trial.log(updates, error)
                next_point = math.ceil(updates * CURVE_RATIO)
        trial.log(updates, error)
        converged = error < self.tolerance
        return {"score": updates if converged else cap, "converged": converged, "final_mse": error}
