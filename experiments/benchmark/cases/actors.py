"""One actor process adds to a full buffer, while the learner runs cycles of 256 without a pause.

The peer is cpprb's `MPPrioritizedReplayBuffer`. A turn lasts half a second, and ends when the last
item is stored. The buffer's own `add` is timed with no learner beside it.
"""

import multiprocessing
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pertools as pt
from experiments.benchmark.actor import MOST_ROUNDS, TURN_SECONDS, Actor, learn_until
from experiments.benchmark.contestants import Ours
from experiments.benchmark.table import OURS, Medians, Rows, Target, row
from experiments.benchmark.work import ALPHA, BETA, STANDARD, lognormal

NEEDS = ("cpprb",)
OWN, RATE = "in its own process", 10_000


def act(library: str, buffer: Any, orders: Any) -> None:
    actor = Actor(library, buffer)
    while order := orders.recv():
        orders.send(actor.turn(*order))


def shared_cpprb(context: Any) -> Any:
    import cpprb

    fields = {k: {"shape": v.shape or 1, "dtype": v.dtype} for k, v in STANDARD.item().items()}
    buffer = cpprb.MPPrioritizedReplayBuffer(STANDARD.capacity, fields, alpha=ALPHA, ctx=context)
    for part in STANDARD.parts():
        buffer.add(**part, priorities=lognormal(1, len(part["done"]))[0])
    return buffer


def measure(rounds: int) -> Rows:
    context, ours = multiprocessing.get_context("spawn"), Ours(STANDARD)
    pipes: dict[str, Any] = {}
    theirs, found = shared_cpprb(context), defaultdict(list)
    cycles = {
        OURS: ours.cycler(256),
        "cpprb": lambda e: theirs.update_priorities(theirs.sample(256, BETA)["indexes"], e),
    }

    def turn(name: str, *order: Any) -> tuple[float, float]:
        pipes[name].send(order)
        cycle = learn_until(pipes[name].poll, cycles[name])
        return pipes[name].recv(), cycle

    with pt.serve(ours.buffer) as server:
        processes = []
        for name, buffer in ((OURS, server.client()), ("cpprb", theirs)):
            pipes[name], other_end = context.Pipe()
            processes.append(context.Process(target=act, args=(name, buffer, other_end)))
            processes[-1].start()
            other_end.close()
            turn(name, 1)  # warms up
        for _ in range(min(rounds, MOST_ROUNDS)):
            for size in (1, 64):
                for name in cycles:
                    rate, cycle = turn(name, size)
                    found["added", name, size, "items/s"].append(rate)
                    found["cycle beside it", name, size, "µs"].append(cycle)
            found["added", OWN, 1, "items/s"].append(Actor(OURS, ours.buffer).turn(1))
            stop = time.perf_counter() + TURN_SECONDS
            alone = learn_until(lambda: time.perf_counter() > stop, cycles[OURS])  # noqa: B023
            rate, cycle = turn(OURS, 1, RATE)
            found["cycle", "alone", 256, "µs"].append(alone)
            found["cycle", "while items arrive", 256, "µs"].append(cycle)
            found["added", "at a set pace", 1, "items/s"].append(rate)
        for pipe, process in zip(pipes.values(), processes, strict=True):
            pipe.send(None)
            process.join()
    for (what, name, batch, unit), values in found.items():
        yield row(what, name, values, unit, capacity=STANDARD.capacity, batch=batch)


def targets(median: Medians) -> Iterator[Target]:
    for label, other, size, least in (
        ("one at a time, ÷ cpprb's", "cpprb", 1, 50),
        ("one at a time, ÷ `add` in the buffer's own process", OWN, 1, 0.1),
        ("in calls of 64, ÷ cpprb's", "cpprb", 64, 3),
    ):
        ratio = median.ratios("added", OURS, other, size)
        yield Target(f"items a second from an actor, {label}", ratio, at_least=least)
    cost = median.ratios("cycle", "while items arrive", "alone")
    yield Target(f"cycle of 256 while {RATE:,} items a second arrive ÷ alone", cost, at_most=1.5)
