"""The state that follows a scheme: priorities, ids, eviction, random stream and weights."""

from pertools.sampling.sampler import Draw, Placement, Sampler
from pertools.sampling.sum_tree import SumTree

__all__ = ["Draw", "Placement", "Sampler", "SumTree"]
