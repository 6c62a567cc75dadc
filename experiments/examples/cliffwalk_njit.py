"""Blind Cliffwalk (Schaul et al. 2016), with the whole of learning in one compiled loop.

    python -m experiments.examples.cliffwalk_njit

The same function runs once under `numba.njit` and once as Python, with the same result.
"""

import time

import numba
import numpy as np
from numpy.typing import NDArray

import pertools as pt


def learn(sampler: pt.Sampler, states: int) -> tuple[int, NDArray[np.float64]]:
    """Replay every step of all action sequences until Q is right. Returns the updates and Q."""
    state, action = np.zeros(2 ** (states + 1), np.int64), np.zeros(2 ** (states + 1), np.int64)
    q, truth, gamma = np.zeros((states, 2)), np.zeros((states, 2)), 1 - 1 / states
    for s in range(states):  # Action s % 2 moves on, the other ends the episode.
        truth[s, s % 2] = gamma ** (states - 1 - s)
        for copy in range(2 ** (states - s)):
            slot = sampler.add().slot
            state[slot], action[slot] = s, copy % 2
    updates = 0
    while ((q - truth) ** 2).mean() > 1e-3:
        draw, errors = sampler.sample(8), np.zeros(8)
        for i in range(8):
            s, a, target = state[draw.slots[i]], action[draw.slots[i]], 0.0
            if a == s % 2:
                target = 1.0 if s == states - 1 else gamma * q[s + 1].max()
            errors[i] = target - q[s, a]
            q[s, a] += 0.25 * np.float64(draw.weights[i]) * errors[i]
        sampler.update(draw.ids, errors)
        updates += 1
    return updates, q


compiled_learn = numba.njit(learn)


def main(states: int = 12) -> None:
    compiled_learn(pt.Sampler(4), 1)  # Compile before the clock starts.
    for scheme in (pt.Uniform(), pt.Proportional(beta=0), pt.RankBased(beta=0)):
        for name, function in (("njit", compiled_learn), ("Python", learn)):
            sampler, start = pt.Sampler(2 ** (states + 1), scheme, seed=0), time.perf_counter()
            updates, _ = function(sampler, states)
            seconds = time.perf_counter() - start
            print(f"{type(scheme).__name__:13} {name:7} {updates:7,} updates in {seconds:.3f} s")


if __name__ == "__main__":
    main()
