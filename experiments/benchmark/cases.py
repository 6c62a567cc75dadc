"""The measurements. Each yields rows; those of one case, measure and size were timed in turns."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import pertools as pt
from experiments.benchmark import footprint
from experiments.benchmark.contestants import BareGather, Contestant, NumPyUniform, OurLaBER, Ours
from experiments.benchmark.peers import PEERS, absent
from experiments.benchmark.timing import Task, apart, race
from experiments.benchmark.work import Rising, Work, mostly_equal

Rows = Iterator[dict[str, Any]]
STANDARD = Work(2**20)
BATCHES = (32, 256, 4096)
OURS, NUMPY, FLOOR = "pertools", "NumPy uniform", "bare gather"
PUBLISHED = ("LAP", "PSER", "ERE", "CER", "ReLo", "CuriousReplay", "UniformMixing")


def _row(measure: str, contestant: str, values: list[float], unit: str, **more: Any) -> Any:
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    spread = {"median": median, "q25": low, "q75": high, "rounds": len(values), "unit": unit}
    return {"measure": measure, "contestant": contestant, **more, **spread}


def _timed(measure: str, work: Work, n: int, tasks: Mapping[str, Task], rounds: int) -> Rows:
    for name, times in race(tasks, rounds):
        yield _row(measure, name, times, "µs", capacity=work.capacity, batch=n)


def _others() -> dict[str, Callable[[Work], Contestant]]:
    present = {name: make for name, make in PEERS.items() if name not in absent()}
    return {**present, NUMPY: NumPyUniform, FLOOR: BareGather}


def _field(work: Work) -> dict[str, Contestant]:
    return {OURS: Ours(work), **{name: make(work) for name, make in _others().items()}}


def peers(rounds: int) -> Rows:
    field = _field(STANDARD)
    for n in (1, 4, 16, 32, 64, 256, 1024, 4096):
        yield from _timed("cycle", STANDARD, n, {k: c.cycle(n) for k, c in field.items()}, rounds)
    del field[NUMPY], field[FLOOR]
    yield from _timed("add", STANDARD, 1, {k: c.add() for k, c in field.items()}, rounds)
    steps = {name: contestant.agent_step(32) for name, contestant in field.items()}
    yield from _timed("agent step", STANDARD, 32, steps, rounds)


def schemes(rounds: int) -> Rows:
    field = {
        **{
            name: Ours(STANDARD, getattr(pt, name)())
            for name in ("Proportional", "Uniform", "DequePriority", "DictPriority", "RankBased")
        },
        "RankBased, mostly equal": Ours(STANDARD, pt.RankBased(), mostly_equal),
        "RankBased, sorted": Ours(STANDARD, pt.RankBased(), Rising()),
        **{name: Ours(STANDARD, getattr(pt, name)()) for name in PUBLISHED},
        "LaBER": OurLaBER(STANDARD, pt.Uniform()),
    }
    for n in BATCHES:
        tasks = {name: contestant.cycle(n) for name, contestant in field.items()}
        tasks["LaBER's first batch"] = field["Uniform"].sample(4 * n)
        yield from _timed("cycle", STANDARD, n, tasks, rounds)
    for n in BATCHES[:2]:  # The add evicts, which is where DictPriority differs.
        steps = {name: contestant.agent_step(n) for name, contestant in field.items()}
        yield from _timed("agent step", STANDARD, n, steps, rounds)


def profile(rounds: int) -> Rows:
    """Where a cycle's time goes. At 2^14 all is in the caches, so the rest waits for memory."""
    tasks: dict[str, Task] = {}
    for size in (2**14, STANDARD.capacity):
        tasks[f"{size} sample {FLOOR}"] = BareGather(Work(size)).cycle(256)
        for name in ("Proportional", "DictPriority", "RankBased"):
            ours = Ours(Work(size), getattr(pt, name)())
            tasks[f"{size} sample {name}"] = ours.sample(256)
            tasks[f"{size} cycle {name}"] = ours.cycle(256)
    for label, times in race(tasks, rounds):
        slots, measure, name = label.split(" ", 2)
        yield _row(measure, name, times, "µs", capacity=int(slots), batch=256)


def recorder(rounds: int) -> Rows:
    field = {"Proportional": Ours(STANDARD), "Recorder": Ours(STANDARD, recorder=pt.Recorder())}
    # Many rounds and their mean, since a median would miss the rare looks at the whole buffer.
    for name, times in race({name: c.cycle(256) for name, c in field.items()}, 4 * rounds):
        means = np.reshape(times, (4, -1)).mean(axis=1).tolist()
        yield _row("cycle", name, means, "µs", capacity=STANDARD.capacity, batch=256)


def _all_at(work: Work, rounds: int) -> Rows:
    tasks = {name: contestant.cycle(256) for name, contestant in _field(work).items()}
    return _timed("cycle", work, 256, tasks, rounds)


def _duel(rival: str, work: Work, rounds: int) -> Iterator[tuple[str, list[float]]]:
    return race({OURS: Ours(work).cycle(256), rival: _others()[rival](work).cycle(256)}, rounds)


def capacity(rounds: int) -> Rows:
    for power in range(10, 23, 2):
        yield from apart(_all_at, Work(2**power), rounds)
    # All of them at once would take 25 GB, so each meets pertools alone.
    largest = Work(2**24)
    times: dict[str, list[float]] = {}
    for rival in _others():
        for name, more in apart(_duel, rival, largest, rounds):
            times.setdefault(name, []).extend(more)
    for name, values in times.items():
        yield _row("cycle", name, values, "µs", capacity=largest.capacity, batch=256)


def growth(rounds: int) -> Rows:
    field = {"2^20": Ours(STANDARD), "2^24": Ours(Work(2**24))}
    for n in BATCHES:
        for row in _timed("cycle", STANDARD, n, {k: c.cycle(n) for k, c in field.items()}, rounds):
            yield {**row, "capacity": field[row["contestant"]].buffer.capacity}


def frames(rounds: int) -> Rows:
    work = Work(2**15, frames=True)
    yield from _timed("cycle", work, 32, {k: c.cycle(32) for k, c in _field(work).items()}, rounds)


def memory(rounds: int) -> Rows:
    for name in ("Proportional", "DequePriority", "DictPriority", "RankBased"):
        size = footprint.resident_bytes(name, 2**20, 2**20) / 2**20
        yield _row("beside the items", name, [size], "bytes a slot", capacity=2**20)
    size = footprint.resident_bytes("Proportional", 2**26, 1024) / 1e6
    yield _row("nearly empty", "Proportional", [size], "MB", capacity=2**26)


def startup(rounds: int) -> Rows:
    footprint.seconds_to_first_batch(warm=True)  # Fills the cache.
    for measure, warm, repeats in (("warm cache", True, 7), ("first compile", False, 3)):
        times = [footprint.seconds_to_first_batch(warm=warm) for _ in range(repeats)]
        yield _row(measure, OURS, times, "s")


CASES = {
    case.__name__: case
    for case in (peers, schemes, profile, recorder, capacity, growth, frames, memory, startup)
}
