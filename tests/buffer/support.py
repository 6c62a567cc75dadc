"""What the tests of buffers, storages and checkpoints share."""

from collections import deque

import numpy as np
import pytest

import pertools as pt

SCHEMES = [
    pt.Uniform(),
    pt.Proportional(beta=pt.Linear(0.4, 1.0, steps=50)),
    pt.RankBased(),
    pt.DequePriority(draw="without_replacement"),
    pt.DictPriority(),
    pt.PSER(),
    pt.ERE(),
    pt.CuriousReplay(),
]
every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda s: type(s).__name__)


def assert_same(first, second):
    """Equal bit for bit, with the same nesting and dtypes."""
    assert type(first) is type(second)
    if isinstance(first, dict):
        assert list(first) == list(second)
        first, second = list(first.values()), list(second.values())
    if isinstance(first, tuple | list):
        assert len(first) == len(second)
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    elif isinstance(first, np.ndarray | np.generic):
        assert (first.dtype, first.shape) == (second.dtype, second.shape)
        if first.dtype.hasobject:
            assert_same(first.tolist(), second.tolist())
        else:
            assert first.tobytes() == second.tobytes()
    else:
        assert first == second


def contents(buffer):
    """All that a user can see of a buffer, without drawing from it."""
    items = buffer.get(buffer.ids()) if len(buffer) else None
    return items, buffer.sampler.columns(), buffer.stale_updates, buffer.sampler.steps


def picture(number, shape=(6, 7)):
    return np.random.default_rng(number).integers(0, 256, shape, np.uint8)


def numbered(number):
    """An item all of whose fields follow from its number."""
    frames = [picture(number + k) for k in range(4)]
    return {
        "number": number,
        "obs": np.stack(frames[:3]),
        "next_obs": np.stack(frames[1:]),
        "state": np.full(5, number, np.float32),
        "note": f"step №{number}",
        "done": number % 7 == 6,
    }


def stacked(items):
    return {key: np.array([item[key] for item in items]) for key in items[0]}


def assert_whole(data):
    """Every item of a batch is `numbered`, and none is a mixture of two."""
    for place, number in enumerate(data["number"].tolist()):
        for key, value in numbered(number).items():
            assert np.array_equal(data[key][place], value), (number, key)


def train(buffer, start, stop):
    """Add, draw and update in a fixed way, and return the batches."""
    batches = []
    for number in range(start, stop):
        buffer.add(numbered(number))
        if len(buffer) > 3:
            batches.append(buffer.sample(3))
            buffer.update(batches[-1].ids, batches[-1].data["number"] % 5 + 0.5 / (number + 1))
    return batches


def episodes(lengths, *, shape=(8, 9), depth=4, axis=0, zero_padding=False, seed=0):
    """The steps of an environment that stacks its last frames."""
    generator = np.random.default_rng(seed)
    for length in lengths:
        first = generator.integers(0, 256, shape, np.uint8)
        frames = deque([first * (not zero_padding)] * (depth - 1) + [first], depth)
        for step in range(length):
            obs = np.stack(frames, axis)
            frames.append(generator.integers(0, 256, shape, np.uint8))
            yield {"obs": obs, "next_obs": np.stack(frames, axis), "done": step == length - 1}
