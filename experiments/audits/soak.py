"""10^8 priority updates over 24 orders of magnitude; then is the total still a fresh sum?"""

import argparse
import math

import numpy as np

import pertools as pt


def soak(updates: int, capacity: int, batch: int = 4000) -> dict[str, float]:
    rng = np.random.default_rng(0)
    sampler = pt.Sampler(capacity, pt.Proportional(alpha=1, eps=0), seed=0)
    tree = pt.SumTree(capacity)
    ids = sampler.extend(capacity).id
    values = np.ones(capacity)
    by_differences = float(capacity)

    def write(slots: np.ndarray, errors: np.ndarray) -> None:
        nonlocal by_differences
        touched = np.unique(slots)
        before = values[touched]
        values[slots] = errors
        by_differences += float((values[touched] - before).sum())
        sampler.update(ids[slots], errors)
        tree.set(slots, errors)

    for _ in range(updates // batch):
        write(rng.integers(capacity, size=batch), 10 ** rng.uniform(-12, 12, batch))
    # Rounding left over from large values shows once they are gone.
    for slots in np.array_split(rng.permutation(capacity), max(capacity // batch, 1)):
        write(slots, 10 ** rng.uniform(-12, -11, len(slots)))
    exact = math.fsum(values)
    fresh = pt.SumTree(capacity)
    fresh.set(np.arange(capacity), values)
    probabilities = sampler.columns()["probability"]
    return {
        "total - a fresh tree's total": tree.total - fresh.total,
        "relative error of the total": abs(tree.total / exact - 1),
        "largest relative error of a probability": np.abs(probabilities * exact / values - 1).max(),
        "relative error of a total kept by differences": abs(by_differences / exact - 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=10**8)
    parser.add_argument("--capacity", type=int, default=2**20)
    for name, value in soak(**vars(parser.parse_args())).items():
        print(f"{name}: {value:.3g}")
