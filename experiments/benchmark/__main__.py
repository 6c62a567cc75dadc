"""Runs the benchmark, and merges each case's rows into one table. Nothing else should run."""

import argparse
import os
import platform
import subprocess
import sys
import time
import traceback
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import llvmlite.binding

from experiments.benchmark import cases, table
from experiments.benchmark.timing import apart

LIBRARIES = "numba numpy cpprb tianshou torchrl flashbax discrete-dists stable-baselines3 ray"


def machine() -> str:
    present = [name for name in LIBRARIES.split() if find_spec(name.replace("-", "_"))]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in present)
    processor = f"{os.cpu_count()} cores, {llvmlite.binding.get_host_cpu_name()}"
    return f"{processor}; Python {platform.python_version()}, {versions}"


def checkout(text: str) -> Path:
    if not Path(text, "pertools/__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is no checkout: it has no folder pertools")
    return Path(text).resolve()


def commit_of(folder: Path) -> str:
    command = ["git", "-C", str(folder), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def run(name: str, options: argparse.Namespace) -> None:
    case, began = cases.load(name), time.perf_counter()
    if absent := [library for library in getattr(case, "NEEDS", ()) if not find_spec(library)]:
        print(f"\n{name} is passed over: it needs {' and '.join(absent)}")
        return
    notes, arguments = {"machine": machine()}, [options.rounds]
    if name == "against":
        notes["commit"] = commit_of(options.against)
        arguments.append(options.against)
    rows = apart(case.measure, *arguments)
    print(f"\n{name}, in {time.perf_counter() - began:.0f} s")
    for row in rows:
        size = f"{row.get('capacity', ''):>9} {row.get('batch', ''):>6}"
        label = f"{row['measure']:24} {size} {row['contestant']:28}"
        print(f"{label} {row['median']:12.2f} {row['unit']}")
    rows += [{"measure": note, "contestant": text} for note, text in notes.items()]
    print(table.targets_table(cases.targets_of(table.merge(options.out, name, rows))), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmark", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases.NAMES, help="default: all")
    parser.add_argument("--against", type=checkout, metavar="PATH", help="another checkout")
    parser.add_argument("--rounds", type=int, default=11, help="turns for each contestant")
    parser.add_argument(
        "--out", type=Path, default=Path("results/benchmark.csv"), help="default: %(default)s"
    )
    parser.add_argument(
        "--store",
        dest="out",
        action="store_const",
        const=table.STORED,
        help="merge into the table behind the manual instead",
    )
    options = parser.parse_args()
    names = options.cases or [name for name in cases.NAMES if options.against or name != "against"]
    if "against" in names and not options.against:
        parser.error("the case `against` needs --against PATH")
    print(machine())
    failed = []
    for name in names:
        try:
            run(name, options)
        except Exception:  # The other cases are still worth their minutes.
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"failed: {' '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
