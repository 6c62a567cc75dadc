"""N-step buffers in the four usual designs, and the slips that each design invites."""

import random
from collections import deque
from functools import partial

import numpy as np
import pytest

import pertools as pt


class Queue:
    """Sums the last n steps when one is added, and flushes them at an episode's end."""

    def __init__(self, n, gamma, capacity, seed):
        self.n = n
        self.gamma = gamma
        self.recent = deque()
        self.memory = deque(maxlen=capacity)
        self.random = random.Random(seed)

    def add(self, state, reward, terminated, truncated):
        self.recent.append((state, reward, state + 1, terminated))
        if len(self.recent) == self.n:
            self.emit()
        if terminated or truncated:
            self.finish(terminated)

    def finish(self, terminated):
        while self.recent:
            self.emit()

    def emit(self):
        total = sum(self.gamma**i * step[1] for i, step in enumerate(self.recent))
        *_, next_state, done = self.recent[-1]
        discount = self.discount() * (1 - done)
        self.memory.append((self.recent.popleft()[0], total, next_state, discount))

    def discount(self):
        return self.gamma ** len(self.recent)

    def sample(self, k):
        return tuple(zip(*self.random.sample(self.memory, k), strict=True))


class QueueNeverCleared(Queue):
    def finish(self, terminated):
        pass


class QueueCleared(Queue):
    def finish(self, terminated):
        self.recent.clear()


class QueueFlushedOnlyWhenTerminated(Queue):
    def finish(self, terminated):
        if terminated:
            super().finish(terminated)


class QueueWithOneFlag(Queue):
    def add(self, state, reward, terminated, truncated):
        super().add(state, reward, terminated or truncated, False)


class QueueWithAFixedDiscount(Queue):
    def discount(self):
        return self.gamma**self.n


class QueueWithTheOneStepDiscount(Queue):
    def discount(self):
        return self.gamma


class QueueFlushedOneShort(Queue):
    def finish(self, terminated):
        while len(self.recent) > 1:
            self.emit()
        self.recent.clear()


class FoldedBackward(Queue):
    """Never clears its queue: folding from the back, each end starts the sum afresh."""

    def add(self, state, reward, terminated, truncated):
        self.recent.append((state, reward, terminated, terminated or truncated))
        if len(self.recent) == self.n:
            total = discount = last = None
            for s, r, dead, over in reversed(self.recent):
                if over or last is None:
                    total, discount, last = 0.0, 1.0 - dead, s + 1
                total, discount = r + self.gamma * total, self.gamma * discount
            self.memory.append((self.recent.popleft()[0], total, last, discount))


class WholeEpisodes(Queue):
    """Stores an episode when it is over."""

    def add(self, state, reward, terminated, truncated):
        self.recent.append((state, reward))
        while (terminated or truncated) and self.recent:
            steps = list(self.recent)[: self.n]
            total = np.polyval([r for _, r in self.ordered(steps)], self.gamma)
            dead = terminated and self.reaches_the_end()
            discount = 0.0 if dead else self.gamma ** len(steps)
            self.memory.append((self.recent.popleft()[0], total, steps[-1][0] + 1, discount))

    def ordered(self, steps):
        return steps[::-1]

    def reaches_the_end(self):
        return len(self.recent) <= self.n


class WholeEpisodesSummedBackward(WholeEpisodes):
    def ordered(self, steps):
        return steps


class WholeEpisodesOffByOne(WholeEpisodes):
    def reaches_the_end(self):
        return len(self.recent) < self.n


class Arrays:
    """A float32 ring of single steps. A draw reads n rows, and pads with zeros after an end."""

    def __init__(self, n, gamma, capacity, seed):
        self.n = n
        self.gamma = np.float32(gamma)
        self.rows = np.zeros((capacity, 4), np.float32)
        self.count = 0
        self.rng = np.random.default_rng(seed)

    def add(self, *step):
        self.rows[self.count % len(self.rows)] = step
        self.count += 1

    def starts(self, k):
        return self.rng.integers(max(self.count - len(self.rows), 0), self.count - self.n + 1, k)

    def slots(self, starts):
        return (starts[:, None] + np.arange(self.n)) % len(self.rows)

    def alive(self, ends):
        return ends.cumsum(1) - ends == 0

    def powers(self):
        return self.gamma ** np.arange(self.n, dtype=np.float32)

    def next_states(self, states, lengths, starts):
        return states[np.arange(len(states)), lengths - 1] + 1

    def sample(self, k):
        starts = self.starts(k)
        states, rewards, terminated, truncated = self.rows[self.slots(starts)].transpose(2, 0, 1)
        alive = self.alive(np.maximum(terminated, truncated))
        lengths = np.maximum(alive.sum(1), 1)
        returns = (rewards * alive) @ self.powers()
        discounts = self.gamma**lengths * (1 - (terminated * alive).max(1))
        return states[:, 0], returns[:, None], self.next_states(states, lengths, starts), discounts


class ArraysDrawnAnywhere(Arrays):
    def starts(self, k):
        return self.rng.integers(min(self.count, len(self.rows)), size=k)


class ArraysGuardedOnlyUntilFull(Arrays):
    def starts(self, k):
        return self.rng.integers(min(self.count - self.n + 1, len(self.rows)), size=k)


class ArraysClippedAtTheLastRow(Arrays):
    def slots(self, starts):
        return np.minimum(starts[:, None] % len(self.rows) + np.arange(self.n), len(self.rows) - 1)


class ArraysLosingTheLastReward(Arrays):
    def alive(self, ends):
        return ends.cumsum(1) == 0


class ArraysMaskingOneStepOnly(Arrays):
    def alive(self, ends):
        return np.pad(ends[:, :-1], ((0, 0), (1, 0))) == 0


class ArraysCountingPowersFromOne(Arrays):
    def powers(self):
        return self.gamma * super().powers()


class ArraysWithTheStateNRowsOn(Arrays):
    def next_states(self, states, lengths, starts):
        return self.rows[(starts + self.n) % len(self.rows), 0]


class ArraysWithTheFirstNextState(Arrays):
    def next_states(self, states, lengths, starts):
        return states[:, 0] + 1


RIGHT = [Queue, FoldedBackward, WholeEpisodes, Arrays]
WRONG = {
    QueueNeverCleared: "terminations",
    QueueCleared: "last steps",
    QueueFlushedOnlyWhenTerminated: "truncations",
    QueueWithOneFlag: "truncations",
    QueueWithAFixedDiscount: "discounts",
    QueueWithTheOneStepDiscount: "discounts",
    QueueFlushedOneShort: "last steps",
    WholeEpisodesSummedBackward: "returns",
    WholeEpisodesOffByOne: "terminations",
    ArraysDrawnAnywhere: "seam",
    ArraysGuardedOnlyUntilFull: "seam",
    ArraysClippedAtTheLastRow: "seam",
    ArraysLosingTheLastReward: "terminations",
    ArraysMaskingOneStepOnly: "terminations",
    ArraysCountingPowersFromOne: "returns",
    ArraysWithTheStateNRowsOn: "next states",
    ArraysWithTheFirstNextState: "next states",
}


def statuses(kind, n=3, gamma=0.99, **options):
    report = pt.audit_returns(partial(kind, n, gamma), n, gamma, **options)
    return {verdict.check: verdict.status for verdict in report.verdicts}


@pytest.mark.parametrize("kind", RIGHT)
@pytest.mark.parametrize(("n", "gamma"), [(3, 0.99), (5, 0.997)])
def test_a_right_buffer_passes(kind, n, gamma):
    assert set(statuses(kind, n, gamma).values()) == {"passed"}


@pytest.mark.parametrize("kind", WRONG)
def test_a_slip_fails_its_check(kind):
    assert statuses(kind, capacities=24)[WRONG[kind]] == "failed"


def test_dropped_last_steps_are_no_wrong_value():
    found = statuses(QueueCleared)
    assert [check for check in found if found[check] != "passed"] == ["last steps"]


def test_a_capacity_too_large_to_fill_leaves_only_the_seam_untested():
    fixed = {"capacities": [10**6], "batch_sizes": [32]}
    found = statuses(Arrays, **fixed)
    assert found.pop("seam") == "skipped"
    assert set(found.values()) == {"passed"}
    assert statuses(QueueWithOneFlag, **fixed)["truncations"] == "failed"
