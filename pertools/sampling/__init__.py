"""The state that follows a scheme: priorities, ids, links, eviction, random stream and weights."""

from pertools.sampling import jit  # noqa: F401  (It tells Numba of the two classes.)
from pertools.sampling.episodes import Episodes
from pertools.sampling.sampler import DEFAULT_SCHEME, Draw, Placement, Sampler
from pertools.sampling.sum_tree import SumTree

__all__ = ["DEFAULT_SCHEME", "Draw", "Episodes", "Placement", "Sampler", "SumTree"]
