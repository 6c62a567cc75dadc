"""Items on a GPU: an `extend` of 4,096 tensors, and a cycle of 8,192, at 2^18 items.

A cycle draws a batch on the device and sends back errors that lie there. Items have 256 bytes or
2 kB. The bare `Sampler` chooses slots for tensors that its user indexes, the host buffer moves each
batch with `to_torch`, and uniform replay is `randint` over a ring, with no update. The clock stops
once the device is idle. Without CUDA nothing is measured.
"""

from collections.abc import Iterator
from typing import Any

import pertools as pt
from experiments.benchmark.table import OURS, Medians, Rows, Target, timed
from experiments.benchmark.timing import Task

NEEDS = ("torch",)
CAPACITY, ADDED, DRAWN = 2**18, 4096, 8192
OBS_FLOATS = {"256 B": 30, "2 kB": 254}
BARE, HOST, UNIFORM = "bare Sampler", "host buffer", "uniform replay"


def contestants(floats: int, device: str) -> dict[str, tuple[Any, Any]]:
    """Each one's `extend` and cycle."""
    import torch

    shapes = {"obs": (floats,), "next_obs": (floats,), "action": (3,), "reward": ()}
    steps = {name: torch.randn(ADDED, *shape, device=device) for name, shape in shapes.items()}
    errors = torch.randn(DRAWN, device=device)

    def ring() -> dict[str, Any]:
        return {
            name: torch.zeros(CAPACITY, *shape, device=device) for name, shape in shapes.items()
        }

    ours, host = pt.ReplayBuffer(CAPACITY, storage=pt.Device(device)), pt.ReplayBuffer(CAPACITY)
    sampler, indexed, uniform, cursor = pt.Sampler(CAPACITY), ring(), ring(), 0

    def bare_extend(_: int) -> None:
        slots = torch.from_numpy(sampler.extend(ADDED).slot).to(device)
        for name, column in indexed.items():
            column.index_copy_(0, slots, steps[name])

    def bare_cycle(_: int) -> object:
        draw = sampler.sample(DRAWN)
        slots, weights = (torch.from_numpy(part).to(device) for part in (draw.slots, draw.weights))
        data = {name: column.index_select(0, slots) for name, column in indexed.items()}
        sampler.update(draw.ids, errors)
        return data, weights

    def host_cycle(_: int) -> object:
        batch = host.sample(DRAWN)
        moved = batch.to_torch(device)
        host.update(batch.ids, errors)
        return moved

    def uniform_extend(_: int) -> None:
        nonlocal cursor
        for name, column in uniform.items():
            column[cursor : cursor + ADDED] = steps[name]
        cursor = (cursor + ADDED) % CAPACITY

    def uniform_cycle(_: int) -> object:
        slots = torch.randint(CAPACITY, (DRAWN,), device=device)
        return {name: column.index_select(0, slots) for name, column in uniform.items()}

    return {
        OURS: (lambda _: ours.extend(steps), lambda _: ours.update(ours.sample(DRAWN).ids, errors)),
        BARE: (bare_extend, bare_cycle),
        HOST: (lambda _: host.extend(steps), host_cycle),
        UNIFORM: (uniform_extend, uniform_cycle),
    }


def measure_on(device: str, rounds: int) -> Rows:
    import torch

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for size, floats in OBS_FLOATS.items():
        field = contestants(floats, device)
        for extend, _ in field.values():
            for step in range(CAPACITY // ADDED):
                extend(step)
        for place, (call, n) in enumerate((("extend", ADDED), ("cycle", DRAWN))):
            tasks = {name: Task(steps[place], wait=wait) for name, steps in field.items()}
            yield from timed(f"{call}, {size}", tasks, rounds, capacity=CAPACITY, batch=n)


def measure(rounds: int) -> Rows:
    import torch

    if torch.cuda.is_available():
        yield from measure_on("cuda", rounds)


def targets(median: Medians) -> Iterator[Target]:
    def ratios(top: str, bottom: str, size: str) -> list[float]:
        return [median.ratios(f"{call}, {size}", top, bottom)[0] for call in ("extend", "cycle")]

    calls = "extend of 4,096 / cycle of 8,192"
    for size in OBS_FLOATS:
        yield Target(f"Device ÷ {BARE}, {size}, {calls}", ratios(OURS, BARE, size), at_most=1.25)
        yield Target(f"Device ÷ {UNIFORM}, {size}, {calls}", ratios(OURS, UNIFORM, size))
    yield Target(f"{HOST} ÷ Device, 2 kB, {calls}", ratios(HOST, OURS, "2 kB"), at_least=2)
