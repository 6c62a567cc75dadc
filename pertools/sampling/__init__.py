"""The state that follows a scheme: priorities, ids, eviction, random stream and weights."""

from pertools.sampling.episodes import Episodes
from pertools.sampling.sampler import (
    DEFAULT_SCHEME,
    NO_ROWS,
    Draw,
    Observer,
    Placement,
    Sampler,
    as_errors,
    checked_scheme,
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
]
