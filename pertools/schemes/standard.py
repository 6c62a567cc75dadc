"""The five base schemes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pertools.schemes.base import Floats, Items, Scheme
from pertools.schemes.keywords import Initial, Schedule, UntilFull, with_keyword_help


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class Uniform(Scheme):
    """Every item is equally likely and every weight is 1: the baseline of any comparison.

    Errors and priorities are still kept, so a recorder can show them and `set_scheme` use them.
    """

    alpha: Any = field(default=0.0, init=False, repr=False)
    beta: float | Schedule = field(default=0.0, init=False, repr=False)
    draw: str = "iid"

    def mass(self, items: Items) -> Floats:
        return np.ones(len(items))


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class Proportional(Scheme):
    """P(i) ∝ p^α, with the priority p = min(|δ| + eps, clip) (Schaul et al. 2016).

    >>> import pertools as pt
    >>> buffer = pt.ReplayBuffer(10, Proportional(alpha=1, eps=0, beta=pt.Linear(0.4, 1, 1000)))
    >>> ids = buffer.extend({"reward": [0.0, 1.0]}, errors=[1.0, -3.0])
    >>> buffer.snapshot().probability.tolist()
    [0.25, 0.75]
    """


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class RankBased(Scheme):
    """P(i) ∝ rank^-α (Schaul et al. 2016), with ranks that are exact after every update.

    Rank 1 is the largest priority, and the newer of two equals comes first.

    >>> import pertools as pt
    >>> buffer = pt.ReplayBuffer(10, RankBased(alpha=1))
    >>> ids = buffer.extend({"reward": [0.0, 1.0]}, errors=[1.0, 1e6])
    >>> buffer.snapshot().probability.round(2).tolist()
    [0.33, 0.67]
    """

    alpha: Any = 0.7
    beta: float | Schedule = 0.5

    _can_fade = False  # Its tree holds ranks, not items.

    def mass(self, items: Items) -> Floats:
        return items.rank**-self.alpha


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class DequePriority(Scheme):
    """`Proportional` as hand-written buffers on a deque have it.

    Priorities are raw, draws are independent, and a new item gets the largest stored priority.
    """

    eps: float = 0.0
    draw: str = "iid"
    initial: Initial = "max_stored"


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class DictPriority(Scheme):
    """Mild priorities without weights; a full buffer gives up its lowest priority."""

    alpha: Any = 0.3
    beta: float | Schedule = 0.0
    eps: float = 0.0
    draw: str = "iid"
    initial: Initial = field(default=UntilFull(100.0))
    evict: str = "lowest"
