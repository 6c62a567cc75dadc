"""Three ways to get through a list of runs. Each yields (position, packed outcome) as runs end."""

import os
import pickle
import sys
import threading
import time
import traceback
import warnings
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any
from unittest.mock import patch

import cloudpickle
import psutil
from joblib import Parallel, delayed, parallel_config
from joblib.externals.loky import BrokenProcessPool
from threadpoolctl import threadpool_limits

import pertools
from pertools.study.definition.grid import Point
from pertools.study.folder import Outcome, pack
from pertools.study.running.execute import execute, warm_up
from pertools.study.running.usercode import Sources, make_importable
from pertools.study.settings import RecorderSettings, Resources

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
Run = tuple[Point, int, RecorderSettings]
Finished = Generator[tuple[int, bytes], None, None]
# All that a worker needs, so that it shares no disk with the driver: pertools' version, the user's
# code, and the run, which is pickled apart since it loads only once that code is in place.
Parcel = tuple[str, tuple[Sources, ...], bytes]
RAY_RETRIES = 3
DIED = "the process that ran it died: a crash, a kill, or too little memory"


def in_this_process(runs: Sequence[Run]) -> Finished:
    warm_up()
    with _one_thread():
        for index, run in enumerate(runs):
            yield index, pack(execute(*run))


@contextmanager
def _one_thread() -> Iterator[None]:
    """Hold libraries to one thread, both those already loaded and those that a run loads."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, ONE_THREAD))
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        stack.enter_context(threadpool_limits(1))
        yield


def on_cores(runs: Sequence[Run], sources: tuple[Sources, ...], jobs: int) -> Finished:
    """A worker's death breaks the pool, so the runs under way are repeated alone to find whose."""
    waiting = deque(range(len(runs)))
    started: set[int] = set()

    def calls(indices: deque[int]) -> Iterator[Any]:
        while indices:
            started.add(index := indices.popleft())
            yield delayed(work_for)(os.getpid(), os.getcwd(), index, parcel(runs[index], sources))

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


def on_ray(
    runs: Sequence[Run],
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
    waiting = deque(range(len(runs)))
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
                running[remote.remote(parcel(runs[index], sources))] = index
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


def parcel(run: Run, sources: tuple[Sources, ...]) -> Parcel:
    try:
        return pertools.__version__, sources, cloudpickle.dumps(run)
    except Exception as error:
        raise TypeError(f"arm {run[0].label!r} cannot be sent to a worker: {error}") from error


def work(sent: Parcel) -> bytes:
    """The packed outcome of one run."""
    version, code, run = sent
    try:
        if version != pertools.__version__:
            raise ImportError(f"it has pertools {pertools.__version__}, not {version}")
        _prepare_process()
        for sources in code:
            make_importable(sources)
        arguments = pickle.loads(run)
    except Exception as error:
        return pack(Outcome.failure(f"a worker could not start: {error!r}", traceback.format_exc()))
    return pack(execute(*arguments))


def work_for(driver: int, folder: str, index: int, sent: Parcel) -> tuple[int, bytes]:
    """`work` in a process of this machine, which follows the driver's folder and ends with it."""
    if driver != os.getpid():
        _end_with(driver)
        with suppress(OSError):
            os.chdir(folder)
    return index, work(sent)


@cache
def _prepare_process() -> None:
    os.environ.update(ONE_THREAD)
    threadpool_limits(1)
    warm_up()


@cache
def _end_with(driver: int) -> None:
    """A driver that is killed cannot stop its workers, so they watch for it."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(driver)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
