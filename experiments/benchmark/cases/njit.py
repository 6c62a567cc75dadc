"""The kernels in a user's compiled loop, beside a plain binary tree and the same calls from Python.

A timed step is one call that makes 1,000 turns; the rows give the time of one turn.
"""

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

import pertools as pt
from experiments.benchmark.table import OURS, Medians, Rows, Target, row
from experiments.benchmark.timing import Task, race
from experiments.benchmark.work import STANDARD, lognormal

TURNS, CAPACITY, SMALL = 1000, STANDARD.capacity, 2**14


@numba.njit
def our_tree(tree: Any, quantiles: Any, values: Any) -> None:
    for i in range(len(values)):
        tree.set(tree.find(quantiles[i] * tree.total), values[i])


@numba.njit
def binary_tree(nodes: Any, quantiles: Any, values: Any) -> None:
    """The usual one: no checks, and sums kept by adding differences."""
    leaves = len(nodes) // 2
    for i in range(len(values)):
        node, target = 1, quantiles[i] * nodes[1]
        while node < leaves:
            node *= 2
            if target >= nodes[node]:
                target -= nodes[node]
                node += 1
        change = values[i] - nodes[node]
        while node:
            nodes[node] += change
            node //= 2


def cycles(sampler: Any, errors: Any) -> None:
    for i in range(len(errors)):
        sampler.update(sampler.sample(8).ids, errors[i])


def measure(rounds: int) -> Rows:
    rng, values = np.random.default_rng(0), lognormal(1, CAPACITY)[0]
    tree, levels = pt.SumTree(CAPACITY), [values]
    tree.set(np.arange(CAPACITY), values)
    while len(levels[0]) > 1:
        levels.insert(0, levels[0].reshape(-1, 2).sum(axis=1))
    nodes = np.concatenate([[0.0], *levels])

    def searches(steps: int) -> list[Any]:
        return list(zip(rng.random((steps, TURNS)), lognormal(steps, TURNS), strict=True))

    def errors(steps: int) -> list[Any]:
        return list(lognormal(steps, 8 * TURNS).reshape(steps, TURNS, 8))

    sampler, compiled_cycles = pt.Sampler(SMALL, seed=0), numba.njit(cycles)
    sampler.extend(SMALL, values[:SMALL])
    contests = {
        ("find and set", CAPACITY, 1): {
            OURS: Task(lambda inputs: our_tree(tree, *inputs), searches),
            "binary tree": Task(lambda inputs: binary_tree(nodes, *inputs), searches),
        },
        ("cycle", SMALL, 8): {
            "njit": Task(lambda inputs: compiled_cycles(sampler, inputs), errors),
            "Python": Task(lambda inputs: cycles(sampler, inputs), errors),
        },
    }
    for (work, capacity, batch), tasks in contests.items():
        for name, times in race(tasks, rounds):
            yield row(work, name, [t / TURNS for t in times], "µs", capacity=capacity, batch=batch)


def targets(median: Medians) -> Iterator[Target]:
    lead = median.ratios("find and set", "binary tree", OURS, 1)
    yield Target(
        "a plain binary tree ÷ `SumTree`, one `find` and `set` under njit", lead, at_least=1
    )
    lead = median.ratios("cycle", "Python", "njit", 8)
    yield Target("from Python ÷ under njit, cycle of 8 at capacity 2^14", lead, at_least=3)
