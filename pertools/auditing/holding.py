"""The ways in which a right buffer may hold its newest items back, as for an n-step return."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from pertools.auditing.probe import Make
from pertools.auditing.trial import Setup


class _Ahead:
    """Keeps a subject `held` items ahead, so that each `add` makes its own tag drawable."""

    def __init__(self, make: Make, held: int, extra: int, capacity: int, seed: int):
        self._subject = make(capacity + extra, seed)
        self._held = held
        self._is_ahead = False

    def add(self, tag: int) -> None:
        for ahead in range(self._held * self._is_ahead, self._held + 1):
            self._subject.add(tag + ahead)
        self._is_ahead = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._subject, name)


def readings(setup: Setup) -> Iterator[Setup]:
    """The held items have their slots and priorities already, or neither, or only their slots."""
    yield setup
    oldest, held = setup.undrawable
    for extra in (0, held) if held else ():
        yield replace(
            setup,
            make=partial(_Ahead, setup.make, held, extra),
            capacities=tuple(capacity - extra for capacity in setup.capacities),
            undrawable=(oldest, 0),
        )
