"""Reducible loss (Sujit et al. 2023): a pattern for a priority that reads the error's sign."""

from dataclasses import dataclass

import numpy as np

from pertools.schemes.base import Floats, Items, LearnerLoss, Scheme


@dataclass(frozen=True, kw_only=True)
class ReLo(Scheme):
    """p = max(δ, 0) + eps. As the error δ, pass the online loss minus the target network's."""

    learner_loss = LearnerLoss(reducible=True)

    def priority(self, items: Items) -> Floats:
        return self.bounded(np.maximum(items.error, 0.0))
