"""What the suite's tasks share: the training loop, and the scale of the score."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pertools.schemes import LearnerLoss, Scheme
from pertools.schemes.base import declared_signals
from pertools.study.settings import BufferSettings, Labels, count
from pertools.study.trial import Trial
from pertools.study.workloads.base import Workload, buffer_sizes, check_enough
from pertools.study.workloads.suite.learner import Data, Floats, Learner
from pertools.support.checks import real_number, whole_number
from pertools.support.frozen import setting

ITEM_BYTES = 40
EVALUATIONS = 40
# A score of 1 is this share of the untrained learner's error.
SOLVED = 1e-3
DIVERGED = 1e12
# Updates between copies of the learner, for `ReLo` and the signal `lagged_error`.
LAG = 20


@dataclass(frozen=True)
class Problem:
    """One seed's data. The learner is tested on `probes`, whose values should be `truth`."""

    learner: Learner
    items: Data
    probes: Floats
    truth: Floats

    def error(self) -> float:
        misses = self.learner.values(self.probes) - self.truth
        return float(misses @ misses) / len(misses)


def progress(error: float, untrained: float) -> float:
    """From 0 at the `untrained` error to 1 at `SOLVED` times that, on a log scale."""
    if not error < untrained:
        return 0.0
    return math.log(max(error / untrained, SOLVED)) / math.log(SOLVED)


@dataclass(frozen=True, kw_only=True)
class SuiteTask(Workload):
    """A small task that asks one question of a scheme. Its score is from 0 to 1.

    Args:
        updates: The run's length. Default 400.
        batch_size: Default 16.
        step_size: Of the step along the batch's mean gradient. Default 0.5.
    """

    updates: int = setting(400, whole_number, EVALUATIONS, 10**6)
    batch_size: int = setting(16, count)
    step_size: float = setting(0.5, real_number, high=1e6, above=True)

    # The items that are there at the start, and those that come before each update.
    stored: ClassVar[int] = 1000
    arrivals: ClassVar[int] = 0
    fresh_every = 5
    labels = Labels(score_label="progress", curve_label="progress", step_label="updates")

    def problem(self, rng: np.random.Generator) -> Problem:
        raise NotImplementedError

    def score(self, curve: Floats) -> float:
        """Of the progress at evenly spaced evaluations."""
        return float(curve.mean())

    @property
    def total(self) -> int:
        return self.stored + self.arrivals * self.updates

    def default_capacity(self) -> int:
        return self.stored

    def check(self, scheme: Scheme, buffer: BufferSettings) -> None:
        check_enough(scheme, buffer, items=self.stored, batch_size=self.batch_size)

    def sizes(self, buffer: BufferSettings) -> dict[str, int]:
        return buffer_sizes(buffer, item_bytes=ITEM_BYTES, batch_size=self.batch_size)

    def run(self, trial: Trial) -> dict[str, Any]:
        problem = self.problem(trial.rng)
        learner = problem.learner
        lagged = learner.copy()
        loss = LearnerLoss.of(trial.scheme)
        kappa = loss.kappa or math.inf
        declared = declared_signals(trial.scheme)

        def reported(data: Data, errors: Floats) -> Floats:
            return (errors**2 - lagged.errors(data) ** 2) / 2 if loss.reducible else errors

        def signals(data: Data) -> Data | None:
            if not declared:
                return None
            known = {
                "reward": data["reward"],
                "noise": data["noise"],
                "value": learner.values(learner.inputs[data["pair"]]),
                "lagged_error": lagged.errors(data),
            }
            return {name: values for name, values in known.items() if name in declared}

        def add(start: int, stop: int) -> None:
            items = {name: column[start:stop] for name, column in problem.items.items()}
            buffer.extend(items, signals=signals(items))

        buffer = trial.buffer(
            true_errors=lambda data: reported(data, learner.errors(data)),
            every=self.updates // 8,
            end_flags={"discount": "continues"},
        )
        add(0, self.stored)
        untrained = problem.error()
        tested_at = {self.updates * (k + 1) // EVALUATIONS for k in range(EVALUATIONS)}
        curve = []
        for update in range(1, self.updates + 1):
            if self.arrivals:
                stop = self.stored + self.arrivals * update
                add(stop - self.arrivals, stop)
            batch = buffer.sample(self.batch_size)
            errors = learner.errors(batch.data)
            if not errors @ errors < DIVERGED:
                trial.log(update, 0)
                return {"score": 0, "converged": False}
            buffer.update(batch.ids, reported(batch.data, errors), signals=signals(batch.data))
            learner.step(batch.data, errors, batch.weights, self.step_size, kappa)
            if update % LAG == 0:
                lagged = learner.copy()
            if update in tested_at:
                curve.append(progress(problem.error(), untrained))
                trial.log(update, curve[-1])
        return {"score": self.score(np.array(curve)), "final_mse": problem.error()}
