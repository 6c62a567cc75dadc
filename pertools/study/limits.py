"""Sizes that are refused before any work starts."""

import psutil

MAX_ARMS = 10_000
MAX_RUNS = 1_000_000
MAX_JOBS = 1024
# A slot's record, its share of the trees, and the recorder's working copies.
BYTES_PER_SLOT = 160


def check_fits(what: str, size: int) -> None:
    """Refuse something that takes `size` bytes if this machine has fewer."""
    memory = psutil.virtual_memory().total
    if size > memory:
        raise ValueError(
            f"{what} needs about {size / 2**30:,.0f} GiB and this machine has "
            f"{memory / 2**30:,.0f} GiB: make it smaller"
        )
