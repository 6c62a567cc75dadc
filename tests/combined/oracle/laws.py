"""Priorities, probabilities and weights, as docs/schemes.md and docs/published.md define them."""

from dataclasses import dataclass
from math import inf

RHO = 0.5
ETA = 0.7
SPREAD = 3
DOUBT = 1.0  # the signal until one is given
UNTIL_FULL = 5.0


@dataclass(frozen=True)
class Law:
    kind: str
    alpha: float
    beta: float
    eps: float
    clip: float | None
    draw: str
    normalize: str
    initial: str | float
    evict: str
    fade: tuple[float, str] | None  # the half-life and the clock
    admit: str
    max_replays: int | None
    revisit: float

    @property
    def normalization(self):
        """What it asks of a mix, if anything."""
        if self.draw == "reweighted":
            return "none"
        return None if self.kind == "uniform" else self.normalize

    @property
    def ceiling(self):
        return self.clip or inf

    @property
    def counts_batches(self):
        return self.fade is not None and self.fade[1] == "sample"

    def prioritizes_like(self, other):
        mine, theirs = ((law.eps, law.clip, law.kind == "pser") for law in (self, other))
        return mine == theirs

    def priority(self, error, old=0.0):
        new = min(abs(error) + self.eps, self.ceiling)
        return max(new, ETA * old) if self.kind == "pser" else new

    def first_priority(self, stored, is_full, max_seen):
        match self.initial:
            case "max_seen":
                return max_seen
            case "until_full" if not is_full:
                return UNTIL_FULL
            case "max_stored" | "until_full":
                return max(stored, default=1.0)
            case "mean":
                return sum(stored) / len(stored) if stored else 1.0
        return self.initial

    def probabilities(self, items, batches):
        """By item, for those that can be drawn."""
        masses = {item: self._mass(item, items) * self._fading(item) for item in items}
        if not any(masses.values()):
            masses = dict.fromkeys(items, 1.0)
        total = sum(masses.values())
        staleness = sum(batches - item.visited for item in items)
        share = self.revisit if staleness else 0.0
        return {
            item: (1 - share) * mass / total + share * (batches - item.visited) / (staleness or 1)
            for item, mass in masses.items()
        }

    def unscaled_weight(self, probability, count, beta):
        if beta is None:
            beta = 0.0 if self.kind == "uniform" else self.beta
        if self.draw == "reweighted":
            return (count * probability) ** (1 - beta) if probability else 0.0
        return (count * probability) ** -beta

    def _mass(self, item, items):
        if self.kind == "uniform":
            return 1.0
        if self.kind == "rank":
            rank = sum((it.priority, it.number) >= (item.priority, item.number) for it in items)
            return rank**-self.alpha
        if self.kind == "signal":
            doubt = DOUBT if item.doubt is None else item.doubt
            return item.priority**self.alpha * doubt / (1 + item.replays)
        return item.priority**self.alpha if item.priority else 0.0

    def _fading(self, item):
        if self.fade is None:
            return 1.0
        return 2 ** ((item.born if self.counts_batches else item.number) / self.fade[0])
