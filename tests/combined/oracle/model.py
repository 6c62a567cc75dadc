"""A buffer as a list, oldest first."""

from tests.combined.oracle.episodes import run_before, run_from
from tests.combined.oracle.items import Refused
from tests.combined.oracle.laws import RHO, SPREAD
from tests.combined.oracle.turnover import leaver


class Model:
    """`episodes` is None, or the horizon, `across` and `before`."""

    def __init__(self, capacity, law, episodes):
        self.capacity = capacity
        self.law = law
        self.has_episodes = episodes is not None
        self.horizon, self.across, self.before = episodes or (1, False, 0)
        self.items = []
        self.added = 0
        self.batches = 0
        self.stale_updates = 0
        self.max_seen = min(1.0, law.ceiling)

    @property
    def links_steps(self):
        return self.has_episodes or self.law.kind == "pser"

    @property
    def room(self):
        return self.capacity - sum(item.pinned for item in self.items)

    def check_room(self, count, pinned):
        if self.room < (count if pinned else 1):
            raise Refused("pins leave no room")

    def store(self, items, kept, may_be_split):
        """One call's items. Returns those that had to leave.

        Those of one `extend` never evict each other, but a writer may make several of them.
        """
        first_safe = self.added + max(len(items) - self.room, 0)
        left = []
        for item in items:
            is_full = len(self.items) == self.capacity
            if item.error is None:
                stored = [other.priority for other in self.items]
                item.priority = self.law.first_priority(stored, is_full, self.max_seen)
            else:
                item.priority = self.law.priority(item.error)
            if is_full:
                unpinned = [it for it in self.items if not it.pinned]
                splits = range(self.added, first_safe, -1) if may_be_split else []
                pools = [[it for it in unpinned if it.number < at] for at in [*splits, first_safe]]
                left.append(leaver(self.law, pools, kept))
                self.remove(left[-1:])
            if self.law.kind != "signal":
                item.doubt = None
            item.number = self.added
            item.born = self.batches
            item.is_stored = True
            self.items.append(item)
            self.added += 1
            self.max_seen = max(self.max_seen, item.priority)
        return left

    def remove(self, items):
        for item in items:
            item.is_stored = False
        self.items = [item for item in self.items if item.is_stored]

    def update(self, items, errors, doubts):
        has_signal = doubts and self.law.kind == "signal"
        if errors or has_signal:
            self.stale_updates += sum(not item.is_stored for item in items)
        if has_signal:
            for item, doubt in zip(items, doubts, strict=True):
                item.doubt = doubt
        if not errors:
            return
        pairs = [pair for pair in zip(items, errors, strict=True) if pair[0].is_stored]
        new = [(item, error, self.law.priority(error, item.priority)) for item, error in pairs]
        for item, error, priority in new:
            item.error = error
            item.priority = priority
            self.max_seen = max(self.max_seen, priority)
        if self.law.kind == "pser":
            for item, priority in {item: item.priority for item, _ in pairs}.items():
                for back, earlier in enumerate(reversed(run_before(item, SPREAD)), 1):
                    earlier.priority = max(earlier.priority, RHO**back * priority)

    def set_law(self, law):
        if law.evict == "lowest" and (self.horizon > 1 or self.before):
            raise Refused("a horizon under evict='lowest'")
        old = self.law
        self.law = law
        for item in self.items:
            if law.kind != "signal":
                item.doubt = None
            if not old.counts_batches:
                item.born = self.batches
        if law.prioritizes_like(old):
            return
        for item in self.items:
            if item.error is None:
                item.priority = min(item.priority, law.ceiling)
            else:
                item.priority = law.priority(item.error)
        stored = [item.priority for item in self.items]
        self.max_seen = max([min(max(self.max_seen, 1.0), law.ceiling), *stored])

    def is_drawable(self, item):
        ahead = run_from(item, self.horizon, self.across)
        behind = run_before(item, self.before, self.across)
        return len(ahead) == self.horizon and len(behind) == self.before

    def probabilities(self):
        return self.law.probabilities(list(filter(self.is_drawable, self.items)))

    def check_draw(self, n):
        possible = sum(map(bool, self.probabilities().values()))
        if not possible:
            raise Refused("nothing to draw")
        if self.law.draw == "without_replacement" and possible < n:
            raise Refused("too few to draw without replacement")
