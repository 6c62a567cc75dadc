"""What other libraries choose without saying so, as schemes. Any keyword can be overridden.

Tianshou and TorchRL have no default α or β; their presets take the usual 0.6 and 0.4.

>>> cpprb(alpha=0.5).normalize
'buffer'
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pertools.schemes.published import UniformMixing
from pertools.schemes.standard import Proportional

__all__ = ["cpprb", "dqn_zoo", "tianshou", "torchrl"]


def cpprb(**overrides: Any) -> Proportional:
    """cpprb 11, with any `overrides`: stratified, eps 1e-4, weights over the buffer's largest."""
    return replace(Proportional(eps=1e-4, draw="stratified", normalize="buffer"), **overrides)


def tianshou(**overrides: Any) -> Proportional:
    """Tianshou 2, with any `overrides`: iid, float32's eps, weights over the batch's largest."""
    eps = float(np.finfo(np.float32).eps)
    return replace(Proportional(eps=eps, draw="iid", normalize="batch"), **overrides)


def torchrl(**overrides: Any) -> Proportional:
    """TorchRL 0.15, with any `overrides`: iid, eps 1e-8, weights over the buffer's largest."""
    return replace(Proportional(eps=1e-8, draw="iid", normalize="buffer"), **overrides)


def dqn_zoo(**overrides: Any) -> UniformMixing:
    """dqn_zoo's prioritized DQN, with any `overrides`: no eps, but one draw in 1,000 is uniform.

    Its β rises from 0.4 to 1 over the run; pass `beta=Linear(0.4, 1, steps)` for yours.
    """
    return replace(UniformMixing(share=1e-3, eps=0.0, draw="iid", normalize="batch"), **overrides)
