import numpy as np
import pytest

import pertools as pt


class Loop:
    """A training loop on made-up errors. An item's true error is a function of its tag."""

    def __init__(self, scheme=None, capacity=200, filled=150, **options):
        self.recorder = pt.Recorder(**options)
        scheme = scheme or pt.Proportional()
        self.buffer = pt.ReplayBuffer(capacity, scheme, seed=0, recorder=self.recorder)
        self.buffer.extend({"tag": np.arange(filled)})
        self.added, self.tags = filled, {}

    @staticmethod
    def truth(data):
        return np.tan(data["tag"] * 0.7)

    def run(self, steps, batch_size=8):
        batches = []
        for _ in range(steps):
            self.tags[self.buffer.add({"tag": self.added})] = self.added
            self.added += 1
            batches.append(batch := self.buffer.sample(batch_size))
            self.buffer.update(batch.ids, self.truth(batch.data) + np.sin(self.added))
        return batches


@pytest.fixture
def loop():
    return Loop
