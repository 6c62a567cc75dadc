"""A buffer in plain Python and NumPy, written from the definitions. It uses no kernel."""

from dataclasses import dataclass, field

import numpy as np

import pertools as pt


@dataclass
class Item:
    tag: int
    slot: int
    priority: float
    error: float | None
    drawable: bool = True
    replays: int = 0
    pinned: bool = False
    born: int = 0  # in batches
    signals: dict = field(default_factory=dict)


class NaiveBuffer:
    def __init__(self, capacity, scheme):
        self.capacity, self.scheme = capacity, scheme
        self.items = {}  # by tag, oldest first
        self.free, self.added, self.stale, self.batches = [], 0, 0, 0
        self.max_seen = min(1.0, scheme.clip or 1.0)

    def priority(self, error):
        return min(abs(error) + self.scheme.eps, self.scheme.clip or np.inf)

    def initial(self):
        rule, stored = self.scheme.initial, [item.priority for item in self.items.values()]
        if isinstance(rule, pt.UntilFull):
            rule = rule.priority if len(stored) < self.capacity else "max_stored"
        if rule == "max_seen":
            return self.max_seen
        if rule == "max_stored":
            return max(stored, default=1.0)
        return (np.mean(stored) if stored else 1.0) if rule == "mean" else rule

    @property
    def room(self):
        return self.capacity - sum(item.pinned for item in self.items.values())

    def extend(self, errors, drawable=True, pinned=False):
        first_kept = self.added + max(len(errors) - self.room, 0)
        for error in errors:
            priority = self.initial() if error is None else self.priority(error)
            if self.free:
                slot = self.free.pop()
            elif len(self.items) < self.capacity:
                slot = len(self.items)
            else:
                older = [item for item in self.items.values() if item.tag < first_kept]
                older = [item for item in older if not item.pinned]
                lowest = self.scheme.evict == "lowest"
                victim = min(older, key=lambda i: (i.priority, i.slot) if lowest else i.tag)
                slot = self.items.pop(victim.tag).slot
            item = self.items[self.added] = Item(self.added, slot, priority, error, drawable)
            item.pinned, item.born = pinned and item.tag >= first_kept, self.batches
            self.added += 1
            self.max_seen = max(self.max_seen, priority)

    def update(self, tags, errors):
        for tag, error in zip(tags, errors, strict=True):
            if tag not in self.items:
                self.stale += 1
                continue
            self.items[tag].error, self.items[tag].priority = error, self.priority(error)
            self.max_seen = max(self.max_seen, self.priority(error))

    def give(self, tags, name, values):
        for tag, value in zip(tags, values, strict=True):
            if tag in self.items and name in getattr(self.scheme, "signals", ()):
                self.items[tag].signals[name] = value

    def remove(self, tags):
        self.free += [self.items.pop(tag).slot for tag in tags if tag in self.items]
        if not self.items:
            self.free = []

    def set_scheme(self, scheme):
        old, self.scheme = self.scheme, scheme
        for item in self.items.values():
            if not hasattr(scheme, "signals"):
                item.signals = {}
            if old.fade is None or old.fade.clock != "sample":
                item.born = self.batches
        if (old.eps, old.clip) != (scheme.eps, scheme.clip):
            clip = scheme.clip or np.inf
            for item in self.items.values():
                has_error = item.error is not None
                item.priority = self.priority(item.error) if has_error else min(item.priority, clip)
            stored = [item.priority for item in self.items.values()]
            self.max_seen = max([min(self.max_seen, clip), min(1.0, clip), *stored])

    def probabilities(self):
        """By tag, for drawable items."""
        items = [item for item in self.items.values() if item.drawable]
        priority = np.array([item.priority for item in items])
        if isinstance(self.scheme, pt.RankBased):
            ranked = sorted(items, key=lambda item: (-item.priority, -item.tag))
            rank = {item.tag: place for place, item in enumerate(ranked, 1)}
            mass = np.array([rank[item.tag] ** -self.scheme.alpha for item in items])
        elif hasattr(self.scheme, "naive_mass"):
            mass = np.array([self.scheme.naive_mass(item, self.added) for item in items])
        else:
            mass = np.where(priority > 0, priority**self.scheme.alpha, 0.0)
        if isinstance(self.scheme, pt.Uniform):
            mass = np.ones(len(items))
        if (fade := self.scheme.fade) is not None and items:
            births = np.array([item.tag if fade.clock == "add" else item.born for item in items])
            mass = mass * 2.0 ** ((births - births.max()) / fade.half_life)
        if not mass.any():
            mass = np.ones(len(items))
        return dict(zip([item.tag for item in items], mass / max(mass.sum(), 1e-300), strict=True))


def weights(drawn, law, beta, normalize):
    """`drawn` are the batch's probabilities, and `law` those of all drawable items."""
    raw = (len(law) * drawn) ** -beta
    largest = {"batch": raw.max(), "buffer": (len(law) * law[law > 0].min()) ** -beta, "none": 1}
    return raw / largest[normalize]


def inclusion(reported, drawn, law, n=None):
    """`drawn` and `law` as q / n, for a batch without replacement that `reported` those.

    q = 1 - exp(-P · time) for one time, which the least likely drawn item gives.
    """
    n, possible = n or len(reported), law[law > 0]
    if np.ptp(possible) <= 1e-13 * possible.max():
        even = len(reported) / len(possible) / n
        return np.full(len(drawn), even), np.where(law > 0, even, 0)
    least = drawn.argmin()
    with np.errstate(divide="ignore"):
        time = min(-np.log1p(-min(reported[least] * n, 1)) / drawn[least], 1e300)
    return -np.expm1(-drawn * time) / n, -np.expm1(-law * time) / n
