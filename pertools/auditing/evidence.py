"""The checks, and what speaks against them."""

from dataclasses import dataclass
from typing import NamedTuple

from pertools.auditing.law import Floats

# In the order of the report: a fault of an earlier one often shows in the later ones too.
CHECKS = {
    "calls": "every call returned, with sensible values",
    "contents": "nothing evicted or never added came back",
    "reachable": "every item that should be drawn is, and no other",
    "draws": "draws fit the law",
    "batches": "batches are of the claimed kind and independent of each other",
    "weights": "weights equal the closed form",
    "unbiased": "a weighted mean equals the plain mean of the buffer",
    "updates": "an update reaches the item that was drawn",
    "duplicates": "of several errors for one item, the last wins",
    "new items": "new items get the claimed priority",
    "eviction": "eviction takes the claimed item",
    "schedules": "α and β move as claimed",
    "drift": "nothing drifts after many updates",
    "arrays": "the caller's arrays and earlier batches are untouched",
    "isolation": "two buffers do not disturb each other",
    "late updates": "an update for an evicted item reaches no other",
    "seed": "the seed decides the draws, and NumPy's global state is left alone",
    "bad input": "bad input is refused and changes nothing",
    "real capacity": "no item is starved at the real capacity",
}


class Counts(NamedTuple):
    """How often each item was drawn in one state of a buffer, and how often it should have been."""

    situation: str
    expected: Floats
    observed: Floats


@dataclass(frozen=True, eq=False)
class Evidence:
    """One test's outcome. `p` is None for a plain contradiction, which needs no statistics."""

    check: str
    text: str
    p: float | None = None
    counts: Counts | None = None
    exponent: str | None = None
    """The same finding as a fitted α, where one fits."""

    def refutes(self, threshold: float) -> bool:
        return self.p is None or self.p < threshold


class Fault(Exception):
    """The subject did something after which the oracle cannot follow it."""

    def __init__(self, check: str, text: str):
        super().__init__(text)
        self.check, self.text = check, text
