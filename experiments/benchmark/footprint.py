"""Memory and start-up time, each measured in a new process."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import pertools as pt
from experiments.benchmark.work import Work, lognormal

_FIRST_BATCH = """
import time
start = time.perf_counter()
import pertools as pt
buffer = pt.ReplayBuffer(2**20)
buffer.add({"obs": [0.0] * 17, "reward": 0.0})
buffer.update(buffer.sample(32).ids, [1.0] * 32)
print(time.perf_counter() - start)
"""


def seconds_to_first_batch(checkout: Path, *, warm: bool) -> float:
    """Of the pertools in that folder, with its own cache of kernels or with an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, **({} if warm else {"NUMBA_CACHE_DIR": empty})}
        command = [sys.executable, "-c", _FIRST_BATCH]  # This looks in `cwd` first.
        return float(subprocess.check_output(command, cwd=checkout, env=environment))


def resident_bytes(scheme: str, capacity: int, items: int) -> int:
    """What a buffer holds beside its items' own bytes, after use. Call it in a new process."""
    part = Work(capacity).items(256)

    def used(slots: int, count: int) -> pt.ReplayBuffer:
        buffer = pt.ReplayBuffer(slots, getattr(pt, scheme)())
        for _ in range(count // 256):
            buffer.extend(part, lognormal(1, 256)[0])
        for _ in range(count // 128):  # Every priority is replaced about twice.
            buffer.update(buffer.sample(256).ids, lognormal(1, 256)[0])
        return buffer

    used(256, 256)  # Loads the kernels.
    before = psutil.Process().memory_info().rss
    buffer = used(capacity, items)
    item_bytes = sum(values[0].nbytes for values in part.values())
    return psutil.Process().memory_info().rss - before - len(buffer) * item_bytes
