"""The names of the signals that calls give, held against those that the scheme declares."""

import difflib
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from numpy.typing import ArrayLike

Signals = Mapping[str, ArrayLike] | None


class SignalNames:
    """An undeclared name is ignored, so that one agent serves every scheme, unless it is a typo.

    Args:
        declared: The scheme's signals.
        unseen: Those that no call has given yet.
        distinct: Pairs of an undeclared and a declared name that one call has given together.
    """

    def __init__(
        self, declared: Collection[str], unseen: Iterable[str], distinct: Iterable[tuple[str, str]]
    ) -> None:
        self.declared = frozenset(declared)
        self.unseen = list(unseen)
        self.distinct = set(distinct)

    def check(self, signals: Any) -> None:
        """Refuse a name that is a near miss of a declared one which this call lacks."""
        if type(signals) is not dict and not isinstance(signals, Mapping):
            raise TypeError(f"signals must be a dict such as {{'std': stds}}, not {signals!r:.60}")
        if self.declared.issuperset(signals):
            return
        for name in signals.keys() - self.declared:
            for wanted in self.declared.difference(signals):
                if (name, wanted) not in self.distinct and _is_near_miss(str(name), wanted):
                    raise ValueError(
                        f"the scheme declares no signal {name!r}: did you mean {wanted!r}? If it "
                        "is another signal, give both in one call, or rename it"
                    )

    def note(self, signals: Signals) -> None:
        """Remember what a call that was taken has given."""
        if signals and self.unseen:
            self.unseen = [name for name in self.unseen if name not in signals]
        if signals and not self.declared.issuperset(signals):
            given = self.declared.intersection(signals)
            others = signals.keys() - self.declared
            self.distinct |= {(str(name), wanted) for name in others for wanted in given}

    def warn_of_unseen(self, scheme: object) -> None:
        missing, self.unseen = self.unseen, []
        warnings.warn(
            f"{type(scheme).__name__} declares the signals {missing}, but no call has given them, "
            "so every item has the declared value; pass them as in "
            f"update(ids, errors, signals={{{missing[0]!r}: values}})",
            stacklevel=5,
        )


def _is_near_miss(name: str, wanted: str) -> bool:
    name, wanted = name.casefold(), wanted.casefold()
    alike = difflib.SequenceMatcher(None, name, wanted).ratio() >= 2 / 3
    return alike or sorted(name) == sorted(wanted)
