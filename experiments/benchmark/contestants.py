"""pertools, plain NumPy, and the floor under both."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import pertools as pt
from experiments.benchmark.timing import Task
from experiments.benchmark.work import Errors, Work, lognormal


class Contestant:
    """A full buffer. Errors and items reach it in its own array type, converted off the clock."""

    errors: Errors = staticmethod(lognormal)
    item: Any

    def cycler(self, n: int) -> Callable[[Any], object]:
        """A function that samples n items with their weights and updates them with its errors."""
        raise NotImplementedError

    def adder(self) -> Callable[[Any], object]:
        """A function that adds the one item that it is given."""
        raise NotImplementedError

    def native(self, errors: Any) -> Sequence[Any]:
        return list(errors)

    def wait(self) -> None:
        return

    def cycle(self, n: int) -> Task:
        return Task(self.cycler(n), lambda steps: self.native(self.errors(steps, n)), self.wait)

    def add(self) -> Task:
        return Task(self.adder(), lambda steps: [self.item] * steps, self.wait)

    def agent_step(self, n: int) -> Task:
        add, cycle, item = self.adder(), self.cycle(n), self.item

        def step(errors: Any) -> None:
            add(item)
            cycle.step(errors)

        return cycle._replace(step=step)


class Ours(Contestant):
    def __init__(self, work: Work, scheme: Any = None, errors: Errors = lognormal, **more: Any):
        self.buffer = pt.ReplayBuffer(work.capacity, scheme or pt.Proportional(), seed=0, **more)
        self.errors, self.item = errors, work.item()
        for part in work.parts():
            self.buffer.extend(part, errors(1, len(part["done"]))[0])

    def cycler(self, n: int) -> Callable[[Any], object]:
        buffer = self.buffer
        return lambda errors: buffer.update(buffer.sample(n).ids, errors)

    def adder(self) -> Callable[[Any], object]:
        return self.buffer.add

    def sample(self, n: int) -> Task:
        return Task(lambda _: self.buffer.sample(n))


class OurLaBER(Ours):
    """Its errors come from a slice of the batch, so that no network is timed."""

    def cycler(self, n: int) -> Callable[[Any], object]:
        laber = pt.LaBER(self.buffer, lambda data: data["reward"], seed=0)
        return lambda errors: laber.sample(n)


class NumPyUniform(Contestant):
    """Sampling alone: random indices, and fancy indexing of one array a field."""

    def __init__(self, work: Work) -> None:
        parts = list(work.parts())
        self.fields = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        self.capacity, self.rng = work.capacity, np.random.default_rng(0)

    def cycle(self, n: int) -> Task:
        def sample(_: int) -> object:
            indices = self.rng.integers(self.capacity, size=n)
            return {name: values[indices] for name, values in self.fields.items()}

        return Task(sample)


class BareGather(Contestant):
    """One `take` of packed rows, at random indices that are drawn off the clock."""

    def __init__(self, work: Work) -> None:
        row_bytes = sum(value.nbytes for value in work.item().values())
        self.rows = np.ones((work.capacity, row_bytes), np.uint8)
        self.rng = np.random.default_rng(0)

    def cycle(self, n: int) -> Task:
        return Task(
            lambda indices: self.rows.take(indices, axis=0),
            lambda steps: list(self.rng.integers(len(self.rows), size=(steps, n))),
        )
