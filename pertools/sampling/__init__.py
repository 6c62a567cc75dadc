"""The state that follows a scheme: priorities, ids, eviction, random stream and weights."""

from pertools.sampling import jit  # noqa: F401  (It tells Numba of the two classes.)
from pertools.sampling.arguments import as_errors, checked_scheme, stream_position
from pertools.sampling.episodes import Episodes
from pertools.sampling.sampler import (
    DEFAULT_SCHEME,
    NO_ROWS,
    Draw,
    Observer,
    Placement,
    Sampler,
)
from pertools.sampling.sum_tree import SumTree

__all__ = [
    "DEFAULT_SCHEME",
    "NO_ROWS",
    "Draw",
    "Episodes",
    "Observer",
    "Placement",
    "Sampler",
    "SumTree",
    "as_errors",
    "checked_scheme",
    "stream_position",
]
