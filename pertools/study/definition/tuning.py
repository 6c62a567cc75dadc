"""`[tune]`: lists and ranges of values, and the points that an arm tries."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from pertools.study.settings import check_keys
from pertools.support.checks import real_number, true_or_false

POINTS = 16
K = TypeVar("K")


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool

    @classmethod
    def read(cls, name: str, given: Mapping[str, Any]) -> "Range":
        where = f"[tune]'s {name}"
        check_keys(where, given, ("low", "high", "log"))
        if not {"low", "high"} <= given.keys():
            raise ValueError(f"{where} needs both ends, such as {{ low = 0.1, high = 1.0 }}")
        low = real_number(f"low of {where}", given["low"], -math.inf)
        real_number(f"high of {where}", given["high"], low, above=True)
        log = true_or_false(f"log of {where}", given.get("log", False))
        if log and low <= 0:
            raise ValueError(f"{where} has log = true, so its low must be above 0")
        return cls(given["low"], given["high"], log)

    def values(self, count: int, default: Any) -> list[float]:
        """Evenly from end to end. Whole ends give whole values, unless `default` is a float."""
        values = (np.geomspace if self.log else np.linspace)(self.low, self.high, count).tolist()
        if type(self.low) is type(self.high) is int and not isinstance(default, float):
            return [round(value) for value in values]
        # Rounded, so that a run's name is the same on every machine.
        digits = 4 + math.ceil(math.log10(max(map(abs, values)) / (self.high - self.low) * count))
        return [float(f"{value:.{digits}g}") for value in values]


def combinations(factors: Mapping[K, Sequence[Any]]) -> Iterator[dict[K, Any]]:
    for values in itertools.product(*factors.values()):
        yield dict(zip(factors, values, strict=True))


def spread(factors: Mapping[K, Any], count: int, defaults: Mapping[K, Any]) -> list[dict[K, Any]]:
    """`count` points that take each range's values once, and each list's about equally often.

    This is a Latin hypercube in the order of Sobol's sequence, which needs no random numbers.
    """
    from scipy.stats import qmc

    sobol = qmc.Sobol(len(factors), scramble=False).random_base2((count - 1).bit_length())
    ranks = sobol[:count].argsort(axis=0).argsort(axis=0)
    columns = {}
    for (key, given), order in zip(factors.items(), ranks.T, strict=True):
        values = given.values(count, defaults.get(key)) if isinstance(given, Range) else given
        if len(values) > count:
            raise ValueError(f"[tune] lists {len(values)} values: raise points to that, or more")
        columns[key] = [values[rank * len(values) // count] for rank in order]
    return [{key: columns[key][at] for key in factors} for at in np.argsort(ranks[:, 0])]
