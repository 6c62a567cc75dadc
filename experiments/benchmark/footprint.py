"""Memory and start-up time, each measured in a process of its own."""

import os
import subprocess
import sys
import tempfile

_FIRST_BATCH = """
import time
start = time.perf_counter()
import pertools as pt
buffer = pt.ReplayBuffer(2**20)
buffer.add({"obs": [0.0] * 17, "reward": 0.0})
buffer.update(buffer.sample(32).ids, [1.0] * 32)
print(time.perf_counter() - start)
"""


def _in_new_process(*arguments: str, **environment: str) -> float:
    command = [sys.executable, *arguments]
    return float(subprocess.check_output(command, env={**os.environ, **environment}))


def seconds_to_first_batch(*, warm: bool) -> float:
    if warm:
        return _in_new_process("-c", _FIRST_BATCH)
    with tempfile.TemporaryDirectory() as empty:
        return _in_new_process("-c", _FIRST_BATCH, NUMBA_CACHE_DIR=empty)


def resident_bytes(scheme: str, capacity: int, items: int) -> float:
    """What a buffer holds beside its items' own bytes, after it has been in use."""
    return _in_new_process("-m", __name__, scheme, str(capacity), str(items))


def _measure(name: str, capacity: int, items: int) -> int:
    import psutil

    import pertools as pt
    from experiments.benchmark.work import Work, lognormal

    part = Work(capacity).items(256)

    def used(slots: int, count: int) -> pt.ReplayBuffer:
        buffer = pt.ReplayBuffer(slots, getattr(pt, name)())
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


if __name__ == "__main__":
    print(_measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
