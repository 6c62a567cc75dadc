"""Curious Replay (Kauvar et al. 2023): a pattern for a mass that earns the tree."""

from dataclasses import dataclass
from typing import Any

from pertools.schemes.base import Floats, Items, Scheme
from pertools.schemes.initial import DefaultPriority, ShareOfTotal, UntilFull
from pertools.schemes.schedules import Schedule
from pertools.support.checks import real_number

NEW_MASS = 1e5
# Below this, the priority that gives NEW_MASS is too large for a float.
MIN_ALPHA = 0.02
_INITIAL = DefaultPriority(9e4 ** (1 / 0.7))


@dataclass(frozen=True, kw_only=True)
class CuriousReplay(Scheme):
    """Mass novelty · decay^replays + (|loss| + eps)^α, without weights."""

    novelty: float = 1e4
    decay: float = 0.7
    alpha: Any = 0.7
    beta: float | Schedule = 0.0
    eps: float = 0.01
    draw: str = "iid"
    initial: str | float | UntilFull | ShareOfTotal = _INITIAL

    depends_on = ("priority", "replays")

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("novelty", self.novelty)
        real_number("decay", self.decay, high=1)
        if isinstance(self.initial, DefaultPriority):
            if isinstance(self.alpha, Schedule) or self.alpha < MIN_ALPHA:
                raise ValueError(
                    f"a new item has the authors' mass of {NEW_MASS:g} only for a constant alpha "
                    f"of {MIN_ALPHA} or more; with alpha={self.alpha!r}, give initial="
                )
            # A novelty above NEW_MASS leaves nothing to make up: keep the authors' own margin.
            bonus = NEW_MASS - float(self.novelty) if self.novelty <= NEW_MASS else 9e4
            object.__setattr__(self, "initial", DefaultPriority(bonus ** (1 / self.alpha)))

    def mass(self, items: Items) -> Floats:
        return self.novelty * self.decay**items.replays + items.priority**self.alpha
