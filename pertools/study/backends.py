"""Three ways to get through a list of runs. Each yields (position, packed outcome) as runs end."""

import os
import warnings
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import cloudpickle
from joblib import Parallel, delayed, parallel_config
from joblib.externals.loky import BrokenProcessPool

import pertools
from pertools.study.execute import execute, warm_up
from pertools.study.grid import Point
from pertools.study.run_file import Outcome, pack
from pertools.study.settings import RecorderSettings, Resources
from pertools.study.usercode import Sources
from pertools.study.worker import Parcel, one_thread, work, work_for

Task = tuple[Point, int, RecorderSettings]
Finished = Generator[tuple[int, bytes], None, None]
RAY_RETRIES = 3
DIED = "the process that ran it died: a crash, a kill, or too little memory"


def in_this_process(tasks: Sequence[Task]) -> Finished:
    warm_up()
    with one_thread():
        for index, task in enumerate(tasks):
            yield index, pack(execute(*task))


def _parcel(task: Task, sources: tuple[Sources, ...]) -> Parcel:
    try:
        return Parcel(pertools.__version__, sources, cloudpickle.dumps(task))
    except Exception as error:
        raise TypeError(f"arm {task[0].label!r} cannot be sent to a worker: {error}") from error


def on_cores(tasks: Sequence[Task], sources: tuple[Sources, ...], jobs: int) -> Finished:
    """A worker's death breaks the pool, so the runs under way are repeated alone to find whose."""
    waiting = deque(range(len(tasks)))
    started: set[int] = set()

    def calls(indices: deque[int]) -> Iterator[Any]:
        while indices:
            started.add(index := indices.popleft())
            yield delayed(work_for)(os.getpid(), os.getcwd(), index, _parcel(tasks[index], sources))

    def pool(indices: deque[int]) -> Finished:
        with parallel_config(backend="loky", inner_max_num_threads=1):
            parallel = Parallel(jobs, batch_size=1, return_as="generator_unordered")
        for index, packed in parallel(calls(indices)):
            started.discard(index)
            yield index, packed

    while waiting:
        try:
            yield from pool(waiting)
        except BrokenProcessPool:
            for suspect in sorted(started):
                try:
                    yield from pool(deque([suspect]))
                except BrokenProcessPool:
                    started.discard(suspect)
                    yield suspect, pack(Outcome.failure(DIED))


def check_ray() -> None:
    if find_spec("ray") is None:
        raise ImportError("running on Ray needs it: pip install 'pertools[ray]'")


def on_ray(
    tasks: Sequence[Task],
    sources: tuple[Sources, ...],
    address: str,
    jobs: int | None,
    resources: Resources,
) -> Finished:
    """A run whose worker or node died is repeated. A connection made by the caller is kept."""
    import ray

    connected_here = not ray.is_initialized()
    if connected_here:
        ray.init(address=address, logging_level="warning")
    waiting = deque(range(len(tasks)))
    running: dict[Any, int] = {}
    deaths = Counter[int]()
    try:
        needs = {"CPU": resources.cpus, "GPU": resources.gpus, "memory": resources.memory or 0}
        _warn_if_no_node_has(needs, ray.nodes())
        # Ray's own retries are endless for a task that its memory monitor kills.
        remote = ray.remote(
            num_cpus=resources.cpus, num_gpus=resources.gpus, memory=resources.memory, max_retries=0
        )(work)
        while waiting or running:
            # Enough to keep every core busy and to make an autoscaler grow, and no more.
            room = jobs or 2 * int(ray.cluster_resources().get("CPU", 0) / resources.cpus) + 8
            while waiting and len(running) < room:
                index = waiting.popleft()
                running[remote.remote(_parcel(tasks[index], sources))] = index
            for done in ray.wait(list(running), num_returns=1, timeout=5)[0]:
                index = running.pop(done)
                try:
                    packed = ray.get(done)
                except ray.exceptions.RayError as error:
                    deaths[index] += 1
                    if deaths[index] <= RAY_RETRIES:
                        waiting.appendleft(index)
                        continue
                    cause = f"{DIED} ({type(error).__name__}, {deaths[index]} times)"
                    packed = pack(Outcome.failure(cause, str(error)))
                yield index, packed
    finally:
        if connected_here:
            ray.shutdown()
        else:
            for unfinished in running:
                ray.cancel(unfinished, force=True)


def _warn_if_no_node_has(needs: dict[str, float], nodes: list[dict[str, Any]]) -> None:
    offers = [node["Resources"] for node in nodes if node["Alive"]]
    if not any(all(offer.get(name, 0) >= needs[name] for name in needs) for offer in offers):
        wanted = ", ".join(f"{name} {amount:g}" for name, amount in needs.items() if amount)
        warnings.warn(
            f"no node of the cluster has what a run reserves ({wanted}), so the study waits for "
            "one to join. If none will, stop it and lower [resources]",
            stacklevel=2,
        )
