"""Runs the benchmark and writes one table. Nothing else should be running."""

import argparse
import os
import platform
from importlib import metadata
from pathlib import Path

import llvmlite.binding
import pandas as pd

from experiments.benchmark.cases import CASES
from experiments.benchmark.peers import PEERS, absent
from experiments.benchmark.timing import apart


def machine() -> str:
    packages = ["numba", "numpy", *(name for name in PEERS if name not in absent())]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    processor = f"{os.cpu_count()} cores, {llvmlite.binding.get_host_cpu_name()}"
    return f"{processor}; Python {platform.python_version()}, {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmark", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=21, help="turns for each contestant")
    parser.add_argument("--out", type=Path, default=Path("results/benchmark.csv"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    print(machine())
    rows = [{"case": "absent", "contestant": name} for name in absent()]
    for name in absent():
        print(f"{name} is absent: it is not installed")
    for case in options.cases:
        for row in apart(CASES[case], options.rounds):
            rows.append({"case": case, **row})
            size = f"{row.get('capacity', ''):>9} {row.get('batch', ''):>5}"
            label = f"{case:9} {row['measure']:17} {size} {row['contestant']:24}"
            print(f"{label} {row['median']:10.2f} {row['unit']}", flush=True)
        table = pd.DataFrame([*rows, {"case": "machine", "contestant": machine()}])
        table.to_csv(options.out, index=False, float_format="%.8g")


if __name__ == "__main__":
    main()
