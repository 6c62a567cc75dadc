"""How a study's time and memory grow with its number of runs, report included.

python -m experiments.benchmark.study_scale
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from pertools import study


def measure(runs: int) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB."""
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        short = study.Study(study.Cliffwalk(states=2, batch_size=4, step_size=1), seeds=runs // 5)
        study.run(short, folder)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    return time.perf_counter() - began, peak


if __name__ == "__main__":
    for count in (1000, 10_000):
        with ProcessPoolExecutor(1) as fresh:
            seconds, megabytes = fresh.submit(measure, count).result()
        print(f"{count:,} runs: {seconds:.0f} s, {megabytes:.0f} MB at the peak", flush=True)
