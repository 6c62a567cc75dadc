"""New processes that import pertools from a folder of choice. This module must not import it."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

HERE = Path(__file__).parents[2]


def process_in(checkout: Path = HERE) -> ProcessPoolExecutor:
    """It runs this checkout's benchmark code on that checkout's package."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_from, (checkout,))


def _import_from(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    found = import_module("pertools").__path__[0]
    del sys.path[0]
    if not Path(found).samefile(checkout / "pertools"):
        raise ImportError(f"pertools was imported from {found}, not from {checkout}")
