"""A prediction task in which the largest errors are noise that no learning can remove."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.schemes import LearnerLoss, Scheme
from pertools.study.settings import BufferSettings, Labels, count
from pertools.study.trial import Trial
from pertools.study.workloads.base import (
    Workload,
    buffer_sizes,
    check_enough,
    check_no_target_needed,
    enough_items,
)
from pertools.support.checks import one_of, real_number, whole_number
from pertools.support.frozen import setting

CURVE_POINTS = 100
ITEM_BYTES = 24
DIVERGED = 1e12
# Both have mean 0 and variance 1. Chasing skewed noise also moves the values that are learnt.
NOISE_SHAPES: dict[str, Callable[[np.random.Generator], float]] = {
    "skewed": lambda rng: rng.standard_exponential() - 1,
    "normal": lambda rng: rng.standard_normal(),
}


@dataclass(frozen=True, kw_only=True)
class NoisyChain(Workload):
    """TD(0) along a chain that pays 1 at its end, with zero-mean noise in its first rewards.

    The score is the values' mean squared error over the last half of the run, or 10^12 if it
    diverges. The buffer holds 2,000 steps. In the table `runs`, `noisy_draws` is the share of the
    draws that went to the noisy states.

    Args:
        states: The chain's length. Default 10.
        noisy_states: How many of the first states have noisy rewards. Default 2.
        noise: The noise's standard deviation. Default 1.
        noise_shape: `"skewed"` (default), a centred exponential that biases what priorities teach,
            or `"normal"`.
        discount: γ. Default 0.9.
        updates: The run's length. Each update adds one step. Default 4,000.
        batch_size: Default 16.
        step_size: Of the step along the batch's mean gradient. Default 0.25.
    """

    states: int = setting(10, count)
    noisy_states: int = setting(2, whole_number)
    noise: float = setting(1.0, real_number, high=1e3)
    noise_shape: str = setting("skewed", one_of, NOISE_SHAPES)
    discount: float = setting(0.9, real_number, high=1)
    updates: int = setting(4000, count)
    batch_size: int = setting(16, count)
    step_size: float = setting(0.25, real_number, high=1e6, above=True)

    kind = "noisy_chain"
    fresh_every = 5
    labels = Labels(
        score_label="mean squared error of V, last half",
        curve_label="mean squared error of V",
        step_label="updates",
        higher_is_better=False,
        log_scale=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("noisy_states", self.noisy_states, high=self.states)

    def default_capacity(self) -> int:
        return 2000

    def check(self, scheme: Scheme, buffer: BufferSettings) -> None:
        check_no_target_needed(scheme)
        items = self.updates + max(buffer.min_size, self.batch_size)
        check_enough(scheme, buffer, items=items, batch_size=self.batch_size)

    def sizes(self, buffer: BufferSettings) -> dict[str, int]:
        own = {f"a chain of {self.states:,} states": 64 * self.states}
        return own | buffer_sizes(buffer, item_bytes=ITEM_BYTES, batch_size=self.batch_size)

    def run(self, trial: Trial) -> dict[str, Any]:
        states = self.states
        size = self.batch_size
        draw_noise = NOISE_SHAPES[self.noise_shape]
        truth = self.discount ** np.arange(states - 1, -1, -1.0)
        # The last entry is the terminal state, which stays at 0.
        values = np.zeros(states + 1)

        def errors_of(data: dict[str, NDArray[Any]]) -> NDArray[np.float64]:
            state = data["state"]
            return data["reward"] + self.discount * values[state + 1] - values[state]

        def add_step(step: int) -> None:
            state = step % states
            done = state == states - 1
            noise = self.noise * draw_noise(trial.rng) if state < self.noisy_states else 0.0
            buffer.add({"state": state, "reward": done + noise, "done": done})

        buffer = trial.buffer(true_errors=errors_of, every=max(self.updates // 20, 1))
        head_start = enough_items(trial, size) - 1
        for step in range(head_start):
            add_step(step)

        stride = max(self.updates // CURVE_POINTS, 1)
        kappa = LearnerLoss.of(trial.scheme).kappa
        late_errors = []
        noisy_draws = 0
        for update in range(1, self.updates + 1):
            add_step(head_start + update - 1)
            batch = buffer.sample(size)
            state = batch.data["state"]
            errors = errors_of(batch.data)
            if not errors @ errors < DIVERGED * size:
                return {"score": DIVERGED, "converged": False}
            slopes = errors if kappa is None else errors.clip(-kappa, kappa)
            np.add.at(values, state, (self.step_size / size) * (slopes * batch.weights))
            buffer.update(batch.ids, errors)
            noisy_draws += int(np.count_nonzero(state < self.noisy_states))
            if update % stride == 0:
                error = float(np.mean((values[:-1] - truth) ** 2))
                trial.log(update, error)
                if 2 * update > self.updates:
                    late_errors.append(error)
        return {"score": np.mean(late_errors), "noisy_draws": noisy_draws / (self.updates * size)}
