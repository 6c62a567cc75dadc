"""The suite's learner: Q-learning with a linear model, or with one hidden layer of ReLUs.

An item's `pair` is its row of `inputs`, and the rows of a state's actions are adjacent. Regression
is the case of one action and a discount of 0.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Data = dict[str, NDArray[Any]]


@njit(cache=True)
def _activation(unit: Floats, x: Floats) -> float:
    total = 0.0
    for j in range(len(x)):
        total += unit[j] * x[j]
    return total


@njit(cache=True)
def _value(weights: Floats, x: Floats) -> float:
    """A linear model is one row. A network has a row a unit, which ends in its output weight."""
    if weights.shape[1] == len(x):
        return _activation(weights[0], x)
    total = 0.0
    for k in range(len(weights)):
        total += weights[k, -1] * max(_activation(weights[k], x), 0.0)
    return total / math.sqrt(len(weights))


@njit(cache=True)
def _values(weights: Floats, inputs: Floats) -> Floats:
    values = np.empty(len(inputs))
    for i in range(len(inputs)):
        values[i] = _value(weights, inputs[i])
    return values


@njit(cache=True)
def _errors(
    weights: Floats, inputs: Floats, actions: int,
    pair: Integers, reward: Floats, discount: Floats, next_state: Integers,
) -> Floats:  # fmt: skip
    errors = np.empty(len(pair))
    for i in range(len(pair)):
        errors[i] = reward[i] - _value(weights, inputs[pair[i]])
        if discount[i]:
            best = -math.inf
            for action in range(actions):
                best = max(best, _value(weights, inputs[actions * next_state[i] + action]))
            errors[i] += discount[i] * best
    return errors


@njit(cache=True)
def _step(
    weights: Floats, inputs: Floats, pair: Integers, errors: Floats, importance: Floats,
    step_size: float, kappa: float,
) -> None:  # fmt: skip
    before = weights.copy()
    for i in range(len(pair)):
        x = inputs[pair[i]]
        pull = step_size / len(pair) * importance[i] * min(max(errors[i], -kappa), kappa)
        if weights.shape[1] == len(x):
            for j in range(len(x)):
                weights[0, j] += pull * x[j]
            continue
        pull /= math.sqrt(len(weights))
        for k in range(len(weights)):
            activation = _activation(before[k], x)
            if activation > 0:
                weights[k, -1] += pull * activation
                for j in range(len(x)):
                    weights[k, j] += pull * before[k, -1] * x[j]


@dataclass
class Learner:
    """Semi-gradient steps on `weights`, with no target network."""

    weights: Floats
    inputs: Floats
    actions: int = 1

    def values(self, inputs: Floats) -> Floats:
        return _values(self.weights, inputs)

    def errors(self, data: Data) -> Floats:
        return _errors(
            self.weights, self.inputs, self.actions,
            data["pair"], data["reward"], data["discount"], data["next_state"],
        )  # fmt: skip

    def step(
        self, data: Data, errors: Floats, importance: NDArray[Any], step_size: float, kappa: float
    ) -> None:
        """Along the batch's mean of weight × gradient. The Huber loss bends at `kappa`."""
        _step(self.weights, self.inputs, data["pair"], errors, importance, step_size, kappa)

    def copy(self) -> "Learner":
        return Learner(self.weights.copy(), self.inputs, self.actions)
