"""Reading a trace from a CSV file of 10^7 rows and two columns, beside `pandas.read_csv`.

Each reading has a process of its own. Memory is how far it raises that process's peak.
"""

import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from experiments.benchmark.table import OURS, Medians, Rows, Target, row
from experiments.benchmark.timing import apart
from pertools.study import Trace

ROWS = 10**7
READERS = {OURS: Trace, "pandas": pd.read_csv}


def _write(path: Path) -> Iterator[None]:
    errors = np.random.default_rng(0).standard_t(3, ROWS)
    table = pa.table({"index": np.arange(ROWS), "td_error": errors})
    yield pyarrow.csv.write_csv(table, path)


def _read(name: str, path: Path) -> Iterator[float]:
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    READERS[name](path)
    yield time.perf_counter() - start
    yield (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6


def measure(rounds: int) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.csv")
        apart(_write, path)  # A child inherits its parent's peak, so this one stays small.
        turns = [[apart(_read, name, path) for name in READERS] for _ in range(min(rounds, 2))]
    for name, (seconds, megabytes) in zip(READERS, np.transpose(turns, (1, 2, 0)), strict=True):
        yield row("time", name, seconds, "s")
        yield row("memory", name, megabytes, "MB")


def targets(median: Medians) -> Iterator[Target]:
    for what in ("time", "memory"):
        label = f"a trace of 10^7 rows ÷ `pandas.read_csv`, {what}"
        yield Target(label, median.ratios(what, OURS, "pandas"), at_most=3)
