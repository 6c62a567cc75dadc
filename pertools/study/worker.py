"""What is sent to another process, and what that process does with it."""

import getpass
import hashlib
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import filelock
import psutil
from threadpoolctl import threadpool_limits

import pertools
from pertools.study.execute import execute, warm_up
from pertools.study.run_file import Outcome, pack
from pertools.study.usercode import Sources, make_importable

COMPILE_WAIT_SECONDS = 120
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Parcel:
    """A run with all it needs, so that a worker shares no disk with the driver."""

    version: str
    sources: tuple[Sources, ...]
    # The arguments of `execute`, pickled apart: they load only once the sources are in place.
    arguments: bytes


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold libraries to one thread, both those already loaded and those that a run loads."""
    before = {name: os.environ.get(name) for name in THREAD_VARIABLES}
    torch = sys.modules.get("torch")
    torch_threads = torch.get_num_threads() if torch else None
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    try:
        with threadpool_limits(1):
            if torch:
                torch.set_num_threads(1)
            yield
    finally:
        if torch:
            torch.set_num_threads(torch_threads)
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def work(parcel: Parcel) -> bytes:
    """The packed outcome of one run."""
    try:
        if parcel.version != pertools.__version__:
            raise ImportError(f"it has pertools {pertools.__version__}, not {parcel.version}")
        _prepare_process()
        for sources in parcel.sources:
            make_importable(sources)
        arguments = pickle.loads(parcel.arguments)
    except Exception as error:
        return pack(Outcome.failure(f"a worker could not start: {error!r}", traceback.format_exc()))
    return pack(execute(*arguments))


def work_for(driver: int, folder: str, index: int, parcel: Parcel) -> tuple[int, bytes]:
    """`work` in a process of this machine, which follows the driver's folder and ends with it."""
    if driver != os.getpid():
        _end_with(driver)
        with suppress(OSError):
            os.chdir(folder)
    return index, work(parcel)


@cache
def _prepare_process() -> None:
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    threadpool_limits(1)
    # One worker a machine compiles; the others wait, then load what it cached.
    with suppress(OSError, KeyError, filelock.Timeout):
        place = f"{getpass.getuser()} {pertools.__file__} {os.environ.get('NUMBA_CACHE_DIR')}"
        name = f"pertools-{hashlib.sha256(place.encode()).hexdigest()[:16]}.lock"
        with filelock.FileLock(Path(tempfile.gettempdir(), name), timeout=COMPILE_WAIT_SECONDS):
            warm_up()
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
