"""A buffer as a list, oldest first."""

from math import inf

from tests.combined.oracle.episodes import run_before, run_from
from tests.combined.oracle.items import Refused
from tests.combined.oracle.laws import RHO, SPREAD
from tests.combined.oracle.turnover import leaver, may_take


class Model:
    """`episodes` is None, or the horizon, `across` and `before`."""

    def __init__(self, capacity, law, episodes, has_key):
        self.has_key = has_key
        self.has_links = episodes is not None or law.kind == "pser"  # now or ever before
        self.declined = 0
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

    @property
    def takes_one_by_one(self):
        return self.has_key or self.law.admit != "always"

    def is_spent(self, item):
        return not item.pinned and item.draws >= (self.law.max_replays or inf)

    def drop_spent(self):
        spent = list(filter(self.is_spent, self.items))
        self.remove(spent)
        return spent

    def holder_of(self, key):
        matches = (item for item in self.items if item.fields["key"] == key)
        return next((item for item in matches if not self.is_spent(item)), None)

    def check_room(self, items):
        count = len(items)
        if self.has_key:
            holders = [self.holder_of(key) for key in {item.fields["key"] for item in items}]
            if all(holders):
                return
            count = sum(not (holder and holder.pinned) for holder in holders)
        if self.room < (count if items[0].pinned else 1):
            raise Refused("pins leave no room")

    def store(self, items, kept, may_be_split):
        """One call's items. Returns those that had to leave.

        Those of one `extend` never evict each other, but a writer may make several of them.
        """
        if items:
            self.drop_spent()
        first_safe = self.added + max(len(items) - self.room, 0)
        left = []
        for item in items:
            self._prioritize(item)
            if len(self.items) == self.capacity:
                unpinned = [it for it in self.items if not it.pinned]
                splits = range(self.added, first_safe, -1) if may_be_split else []
                pools = [[it for it in unpinned if it.number < at] for at in [*splits, first_safe]]
                left.append(leaver(self.law, pools, kept))
                self.remove(left[-1:])
            self._append(item)
        return left

    def offer(self, item, probe):
        """One add by key or under an `admit` rule. The `probe` makes the choices that are open."""
        self.drop_spent()
        if self.has_key and (holder := self.holder_of(item.fields["key"])):
            item.holder, holder.fields = holder, item.fields
            errors, doubts = ([v] if v is not None else None for v in (item.error, item.doubt))
            self.update([holder], errors, doubts)
            probe.overwrite(holder, item)
            return "an overwrite by key"
        self._prioritize(item)
        is_taken, outcome = probe.add(item), "add"
        if len(self.items) == self.capacity:
            unpinned = [it for it in self.items if not it.pinned]
            assert is_taken in may_take(self.law, item, unpinned), f"item {item.tag}: {is_taken=}"
            if not is_taken:
                self.declined += 1
                return f"declined by {self.law.admit}"
            self.remove([leaver(self.law, [unpinned], probe.kept(unpinned))])
            outcome = f"admit {self.law.admit}"
        self._append(item)
        return outcome

    def _prioritize(self, item):
        if item.error is None:
            stored = [other.priority for other in self.items]
            is_full = len(self.items) == self.capacity
            item.priority = self.law.first_priority(stored, is_full, self.max_seen)
        else:
            item.priority = self.law.priority(item.error)

    def _append(self, item):
        if self.law.kind != "signal":
            item.doubt = None
        item.number = self.added
        item.born = item.visited = self.batches
        item.is_stored, item.holder = True, item
        self.items.append(item)
        self.added += 1
        self.max_seen = max(self.max_seen, item.priority)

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
        if law.admit != "always" and self.has_links:
            raise Refused("admit with linked steps")
        old = self.law
        self.law = law
        for item in self.items:
            if law.kind != "signal":
                item.doubt = None
            if not old.counts_batches:
                item.born = self.batches
            if not old.revisit:
                item.visited = self.batches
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
        if any(map(self.is_spent, ahead + behind)):
            return False
        return len(ahead) == self.horizon and len(behind) == self.before

    def probabilities(self):
        return self.law.probabilities(list(filter(self.is_drawable, self.items)), self.batches)

    def check_draw(self, n):
        possible = sum(map(bool, self.probabilities().values()))
        if not possible:
            raise Refused("nothing to draw")
        if self.law.draw == "without_replacement" and possible < n:
            raise Refused("too few to draw without replacement")
