"""Times contestants in turns, so that whatever else slows the machine slows them all."""

import gc
import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

TURN_SECONDS = 0.04


class Task(NamedTuple):
    """`step` is timed once for each of `inputs(count)`, which are made off the clock."""

    step: Callable[[Any], object]
    inputs: Callable[[int], Sequence[Any]] = range
    wait: Callable[[], object] = lambda: None  # for a library that returns before it is done


# A task, or a function that takes a turn of so many steps elsewhere and returns seconds a step.
Contender = Task | Callable[[int], float]


def seconds_a_step(task: Contender, steps: int) -> float:
    if not isinstance(task, Task):
        return task(steps)
    warm_up = steps // 4 + 1  # The last contestant's data is still in the caches.
    inputs, step = task.inputs(warm_up + steps), task.step
    timed = inputs[warm_up:]
    for value in inputs[:warm_up]:
        step(value)
    task.wait()
    start = time.perf_counter()
    for value in timed:
        step(value)
    task.wait()
    return (time.perf_counter() - start) / steps


def race(tasks: Mapping[str, Contender], rounds: int) -> Iterator[tuple[str, list[float]]]:
    """Each contestant's microseconds a step, one figure a round."""
    for task in tasks.values():
        seconds_a_step(task, 2)  # compiles
    gc.collect()
    gc.freeze()  # Otherwise a collection walks all of torch and JAX in somebody's turn.
    best = {name: seconds_a_step(task, 20) for name, task in tasks.items()}
    times: dict[str, list[float]] = {name: [] for name in tasks}
    order = np.random.default_rng(0)
    for _ in range(rounds):
        for name in order.permutation(list(tasks)):
            # Sized by a slow moment, a turn would stay too short to warm the caches.
            seconds = seconds_a_step(tasks[name], max(3, int(TURN_SECONDS / best[name])))
            best[name] = min(best[name], seconds)
            times[name].append(1e6 * seconds)
    gc.unfreeze()
    yield from times.items()


def apart(measure: Callable[..., Iterable[Any]], *arguments: Any) -> list[Any]:
    """All that `measure` yields, from a process of its own, whose end gives its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_listed, measure, *arguments).result()


def _listed(measure: Callable[..., Iterable[Any]], *arguments: Any) -> list[Any]:
    return list(measure(*arguments))
