"""The state that follows a scheme: priorities, ids, eviction, random stream and weights."""

from pertools.sampling.changes import as_errors
from pertools.sampling.engine import NO_ROWS
from pertools.sampling.sampler import DEFAULT_SCHEME, Draw, Placement, Sampler
from pertools.sampling.succession import checked_scheme
from pertools.sampling.sum_tree import SumTree
from pertools.sampling.tap import Observer

__all__ = [
    "DEFAULT_SCHEME",
    "NO_ROWS",
    "Draw",
    "Observer",
    "Placement",
    "Sampler",
    "SumTree",
    "as_errors",
    "checked_scheme",
]
