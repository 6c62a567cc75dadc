"""One actor's or environment's steps, on their way to being linked items."""

from tests.combined.oracle.episodes import n_step, stacked
from tests.combined.oracle.items import Item

GAMMA = 0.5
MIXING = 0.9  # of a sequence's largest error with its mean


class Stream:
    """`reach` is the n of a writer's n-step, and `sequences` its length and overlap."""

    def __init__(self, marks, reach=None, sequences=None):
        self.marks = marks
        self.reach = reach
        self.sequences = sequences
        self.steps = []  # of the open episode
        self.start = 0  # of its next item
        self.last = None
        self.was_refused = False

    def cut_before(self, step):
        """The last items of the open episode, if this step shows that it has ended."""
        was_refused = self.was_refused
        self.was_refused = False
        if self.steps and self.marks.parts(self.steps[-1].fields, step.fields, was_refused):
            return self.end()
        return []

    def take(self, step):
        """The items that this step completes."""
        self.steps.append(step)
        return self.end() if self.marks.ends(step.fields) else self._due(has_ended=False)

    def end(self):
        items = self._due(has_ended=True)
        self.discard()
        return items

    def discard(self):
        self.steps = []
        self.start = 0
        if self.last:
            self.last.ends = True

    def _due(self, has_ended):
        length, overlap = self.sequences or (1, 0)
        span = length + (self.reach or 1) - 1
        items = []
        while self.start + span <= len(self.steps) or (has_ended and self._is_short(overlap)):
            item = self._item(self.start, length)
            item.earlier = self.last
            if self.last:
                self.last.later = item
            self.last = item
            items.append(item)
            self.start += length - overlap
        return items

    def _is_short(self, overlap):
        """Whether some step of the episode is in no item yet."""
        covered = self.start + overlap if self.start else 0
        return covered < len(self.steps)

    def _item(self, start, length):
        steps = self.steps[start : start + length]
        rows = [self._row(at) for at in range(start, start + len(steps))]
        first = steps[0]
        if not self.sequences:
            return Item(rows[0], first.error, first.pinned, first.doubt)
        error = None
        if all(step.error is not None for step in steps):
            sizes = [abs(step.error) for step in steps]
            error = MIXING * max(sizes) + (1 - MIXING) * sum(sizes) / len(sizes)
        fields = stacked(rows + [None] * (length - len(rows)))
        return Item(fields, error, first.pinned, first.doubt)

    def _row(self, at):
        if not self.reach:
            return dict(self.steps[at].fields)
        return n_step([step.fields for step in self.steps[at : at + self.reach]], GAMMA, self.marks)
