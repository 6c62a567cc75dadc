"""Combined experience replay (Zhang and Sutton 2017): a pattern for a fixed plan."""

from dataclasses import dataclass
from typing import Any

from pertools.schemes.base import BatchPlan, Scheme
from pertools.schemes.schedules import Schedule


@dataclass(frozen=True, kw_only=True)
class CER(Scheme):
    """n − 1 draws and the newest item. The draws are uniform unless `alpha` is raised."""

    alpha: Any = 0.0
    beta: float | Schedule = 0.0
    draw: str = "iid"

    def plan(self, step: int, size: int) -> BatchPlan:
        return BatchPlan(newest=True)
