"""Rules for a new item's priority that take settings of their own."""

from dataclasses import dataclass

from pertools.support.checks import real_number, whole_number

# Leaves room to add up the masses of the largest buffer without overflow.
MAX_PRIORITY = 1e290


class DefaultPriority(float):
    """An `initial` that nobody gave, so a copy with other settings works it out again."""

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


@dataclass(frozen=True)
class UntilFull:
    """New items get `priority` while there is room, and the largest stored one after that."""

    priority: float

    def __post_init__(self) -> None:
        checked = real_number("UntilFull's priority", self.priority, high=MAX_PRIORITY)
        object.__setattr__(self, "priority", checked)


@dataclass(frozen=True)
class ShareOfTotal:
    """New items get a mass of total / `batch_size`, so the next batch is likely to hold them.

    Each add multiplies the total by 1 + 1 / `batch_size`, so the priority stops at `cap`.
    """

    batch_size: int
    cap: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_size", whole_number("batch_size", self.batch_size, 1))
        object.__setattr__(self, "cap", real_number("cap", self.cap, high=MAX_PRIORITY, above=True))
