"""Uniform mixing, as in DeepMind's dqn_zoo: a pattern for a mixture of two laws."""

from dataclasses import dataclass

from pertools.schemes.base import BatchPlan, Scheme
from pertools.support.checks import real_number


@dataclass(frozen=True, kw_only=True)
class UniformMixing(Scheme):
    """P = (1 − share) · P_proportional + share / N. The weights undo the mixed P."""

    share: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("share", self.share, high=1)

    def plan(self, step: int, size: int) -> BatchPlan:
        return BatchPlan(uniform=self.share)
