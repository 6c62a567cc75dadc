"""A user's own code, as the stored files name it. It keeps this path and these names."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import pertools as pt


def error_of(t):
    return (np.asarray(t) * 7 % 11 - 4) / 3


def true_errors(data):
    return error_of(data["t"])


class Step(NamedTuple):
    obs: object
    reward: float


@dataclass(frozen=True)
class Approach(pt.Schedule):
    half_life: float

    def __call__(self, step):
        return 1 - 0.6 * 0.5 ** (step / self.half_life)


@dataclass(frozen=True)
class Tiring(pt.Scheme):
    fatigue: float = 0.5
    depends_on = ("priority", "replays")

    def mass(self, items):
        return items.priority**self.alpha / (1 + items.replays) ** self.fatigue


@dataclass(frozen=True)
class Clashing(pt.Scheme):
    """Its fields were `fade` and `signals`, and are renamed as the changelog says."""

    own_fade: float = 0.9
    own_signals: int = 2

    def mass(self, items):
        return (items.priority + self.own_signals) ** self.alpha * self.own_fade**items.age


@dataclass(frozen=True)
class Smoothed(pt.Scheme):
    def priority(self, items):
        return self.bounded(0.5 * abs(items.error) + 0.5 * items.priority)


def train(trial, task="near", fade=1.0, episodes=2):
    """A workload whose settings, too, bear names that pertools uses."""
    buffer, estimate = trial.buffer(16), 0.0
    for step in range(10 * episodes):
        buffer.add({"reward": trial.rng.exponential() + {"near": 0, "far": 3}[task]})
        batch = buffer.sample(4)
        errors = batch.data["reward"] - estimate
        estimate += 0.2 * fade * (batch.weights * errors).mean()
        buffer.update(batch.ids, errors)
        trial.log(step, estimate)
    return estimate
