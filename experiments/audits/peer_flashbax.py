"""Audits Flashbax's prioritised flat buffer, which has a fixed batch size and holds back a step.

python -m experiments.audits.peer_flashbax

It gives probabilities and no weights, so the adapter makes the weights of β = 1 from them.
"""

from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import flashbax
import jax
import numpy as np

from pertools.auditing import audit
from pertools.schemes import Proportional

BATCH_SIZE = 32
CLAIM = Proportional(eps=0, beta=1)


@cache
def compiled(capacity: int) -> Any:
    buffer = flashbax.make_prioritised_flat_buffer(capacity, 2, BATCH_SIZE)
    names = ("add", "sample", "set_priorities")
    return buffer.replace(**{name: jax.jit(getattr(buffer, name)) for name in names})


class Flashbax:
    def __init__(self, capacity: int, seed: int):
        self.buffer = compiled(capacity)
        self.state = self.buffer.init(np.int32(0))
        self.rng = np.random.default_rng(seed)

    def add(self, tag: int) -> None:
        self.state = self.buffer.add(self.state, np.int32(tag))

    def sample(self, n: int) -> Any:
        batch = self.buffer.sample(self.state, self.rng.integers(2**32, size=2, dtype=np.uint32))
        chances = np.asarray(batch.probabilities)
        return batch.experience.first, batch.indices, chances.min() / chances

    def update(self, handles: Any, errors: Any) -> None:
        self.state = self.buffer.set_priorities(self.state, handles, np.abs(errors))


if __name__ == "__main__":
    report = audit(Flashbax, CLAIM, capacities=[64], batch_sizes=[BATCH_SIZE], undrawable=(0, 1))
    print("flashbax", version("flashbax"), report, sep="\n")
    table = report.table.assign(version=version("flashbax"))
    out = Path(__file__).parents[1] / "results/audit_flashbax.csv"
    table.to_csv(out, index=False, float_format="%.4g")
