"""A user's own code, as the files of version 0.2 name it. It keeps this path and these names."""

from dataclasses import dataclass

import pertools as pt


@dataclass(frozen=True)
class Uncertain(pt.Scheme):
    signals = {"std": 1.0}  # noqa: RUF012
    depends_on = ("priority", "std")

    def mass(self, items):
        return items.priority**self.alpha * items.std


def reached(achieved, desired):
    return (achieved == desired) - 1.0


def is_even(data):
    return data["t"] % 2 == 0
