"""Checks of the arguments that the audits share."""

from collections.abc import Iterable

from pertools.support.checks import whole_number

Sizes = int | Iterable[int] | None


def check_make(make: object) -> None:
    if not callable(make):
        raise TypeError(
            f"make must be a function or class that takes (capacity, seed), not {make!r}"
        )


def sizes(name: str, given: Sizes, low: int, high: int) -> tuple[int, ...]:
    """One size or several, in rising order. Empty for None, which leaves them to the audit."""
    if given is None:
        return ()
    values = given if isinstance(given, Iterable) else [given]
    checked = {whole_number(f"each of {name}", value, low, high) for value in values}
    if not checked:
        raise ValueError(f"{name} is empty: give at least one, or None to leave them to the audit")
    return tuple(sorted(checked))
