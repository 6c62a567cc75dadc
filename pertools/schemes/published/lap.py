"""Loss-adjusted prioritization (Fujimoto et al. 2020): a pattern for a new priority."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pertools.schemes.base import Floats, Items, LearnerLoss, Scheme
from pertools.schemes.schedules import Schedule
from pertools.support.checks import real_number


@dataclass(frozen=True, kw_only=True)
class LAP(Scheme):
    """Mass max(|δ|, kappa)^α and no weights. Pair it with a Huber loss of the same kappa."""

    kappa: float = 1.0
    alpha: Any = 0.4
    beta: float | Schedule = 0.0
    eps: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("kappa", self.kappa)

    @property
    def learner_loss(self) -> LearnerLoss:
        return LearnerLoss(kappa=self.kappa or None)

    def priority(self, items: Items) -> Floats:
        return self.bounded(np.maximum(np.abs(items.error), self.kappa))
