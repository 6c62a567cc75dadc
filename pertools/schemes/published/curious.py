"""Curious Replay (Kauvar et al. 2023): a pattern for a mass that earns the tree."""

from dataclasses import dataclass
from typing import Any

from pertools.schemes.base import Floats, Items, Scheme
from pertools.schemes.initial import ShareOfTotal, UntilFull
from pertools.schemes.schedules import Schedule
from pertools.support.checks import real_number


@dataclass(frozen=True, kw_only=True)
class CuriousReplay(Scheme):
    """Mass novelty · decay^replays + (|loss| + eps)^α, without weights."""

    novelty: float = 1e4
    decay: float = 0.7
    alpha: Any = 0.7
    beta: float | Schedule = 0.0
    eps: float = 0.01
    draw: str = "iid"
    # The priority at which, with these defaults, a new item has the authors' mass of 1e5.
    initial: str | float | UntilFull | ShareOfTotal = (1e5 - 1e4) ** (1 / 0.7)

    depends_on = ("priority", "replays")

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("novelty", self.novelty)
        real_number("decay", self.decay, high=1)

    def mass(self, items: Items) -> Floats:
        return self.novelty * self.decay**items.replays + items.priority**self.alpha
