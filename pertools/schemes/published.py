"""Published schemes. Each is also a pattern for a scheme of your own."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pertools.schemes.base import BatchPlan, Floats, Items, LearnerLoss, Scheme
from pertools.schemes.keywords import DefaultPriority, Initial, Schedule, with_keyword_help
from pertools.schemes.standard import Uniform
from pertools.support.checks import real_number, whole_number
from pertools.support.frozen import setting

# Curious Replay's mass for a new item. Below MIN_ALPHA, no float is a priority large enough.
NEW_MASS = 1e5
MIN_ALPHA = 0.02
_CURIOUS_INITIAL = DefaultPriority(9e4 ** (1 / 0.7))


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class LAP(Scheme):
    """Loss-adjusted prioritization (Fujimoto et al. 2020): mass max(|δ|, kappa)^α, no weights.

    It asks the learner for a Huber loss that bends at `kappa`. For Atari the authors use
    `kappa=0.01, alpha=0.6`.

    Args:
        kappa: The smallest priority. With 0 the learner keeps its own loss. Default: 1.0.
    """

    kappa: float = setting(1.0, real_number)
    alpha: Any = 0.4
    beta: float | Schedule = 0.0
    eps: float = 0.0

    @property
    def learner_loss(self) -> LearnerLoss:
        return LearnerLoss(kappa=self.kappa or None)

    def priority(self, items: Items) -> Floats:
        return self.bounded(np.maximum(np.abs(items.error), self.kappa))


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class PSER(Scheme):
    """Prioritized sequence replay (Brittain et al. 2019): a priority spreads backward in time.

    An update sets p to max(|δ| + eps, eta · p), and lifts the i-th step before the item in its
    episode to at least rho^i · p.

    Args:
        rho: The decay for each step back, from 0 to 1. Default: 0.4.
        window: How many steps back a priority reaches, up to 1,000. Default: 5.
        eta: The share of its old priority that an item keeps at least, from 0 to 1. Default: 0.7.
    """

    rho: float = setting(0.4, real_number, high=1)
    window: int = setting(5, whole_number, high=1000)
    eta: float = setting(0.7, real_number, high=1)

    def priority(self, items: Items) -> Floats:
        return np.maximum(self.bounded(np.abs(items.error)), self.eta * items.priority)

    def spread(self) -> tuple[float, ...]:
        return tuple(self.rho**back for back in range(1, int(self.window) + 1))


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class ERE(Uniform):
    """Emphasizing recent experience (Wang and Ross 2019): uniform draws from a shrinking window.

    Batch k = 1 … `updates` of each round comes from the newest N · eta^(1000k/updates) items.

    Args:
        eta: How fast the window shrinks; above 0, and 1 for not at all. Default: 0.996.
        updates: The `sample` calls in one round. Default: 1000.
        min_window: The fewest items in a window. Default: 5000.
    """

    eta: float = setting(0.996, real_number, high=1, above=True)
    updates: int = setting(1000, whole_number, 1)
    min_window: int = setting(5000, whole_number, 1)

    def plan(self, step: int, size: int) -> BatchPlan:
        k = step % self.updates + 1
        window = max(size * self.eta ** (1000 * k / self.updates), self.min_window)
        return BatchPlan(window=int(window))


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class CER(Scheme):
    """Combined experience replay (Zhang and Sutton 2017): n − 1 draws and the newest item.

    The draws are uniform unless `alpha` is raised.
    """

    alpha: Any = 0.0
    beta: float | Schedule = 0.0
    draw: str = "iid"

    def plan(self, step: int, size: int) -> BatchPlan:
        return BatchPlan(newest=True)


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class ReLo(Scheme):
    """Reducible loss (Sujit et al. 2023): p = max(δ, 0) + eps.

    It asks the learner to pass, as an item's δ, the online network's loss minus the target's.
    """

    learner_loss = LearnerLoss(reducible=True)

    def priority(self, items: Items) -> Floats:
        return self.bounded(np.maximum(items.error, 0.0))


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class CuriousReplay(Scheme):
    """Curious Replay (Kauvar et al. 2023): mass novelty · decay^replays + (|loss| + eps)^α.

    Args:
        novelty: The extra mass of an item that has never been drawn. Default: 1e4.
        decay: What each draw leaves of that, from 0 to 1. Default: 0.7.
        initial: As for `Proportional`. By default it is the priority that gives a new item the
            authors' mass of 1e5, which needs a constant `alpha` of 0.02 or more.
    """

    novelty: float = setting(1e4, real_number)
    decay: float = setting(0.7, real_number, high=1)
    alpha: Any = 0.7
    beta: float | Schedule = 0.0
    eps: float = 0.01
    draw: str = "iid"
    initial: Initial = _CURIOUS_INITIAL

    depends_on = ("priority", "replays")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.initial, DefaultPriority):
            if isinstance(self.alpha, Schedule) or self.alpha < MIN_ALPHA:
                raise ValueError(
                    f"a new item has the authors' mass of {NEW_MASS:g} only for a constant alpha "
                    f"of {MIN_ALPHA} or more; with alpha={self.alpha!r}, give initial="
                )
            # A novelty above NEW_MASS leaves nothing to make up: keep the authors' own margin.
            bonus = NEW_MASS - float(self.novelty) if self.novelty <= NEW_MASS else 9e4
            object.__setattr__(self, "initial", DefaultPriority(bonus ** (1 / self.alpha)))

    def mass(self, items: Items) -> Floats:
        return self.novelty * self.decay**items.replays + items.priority**self.alpha


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class UniformMixing(Scheme):
    """As in DeepMind's dqn_zoo: P = (1 − share) · P_proportional + share / N.

    The weights undo the mixed P.

    Args:
        share: The chance that a draw is uniform, from 0 to 1. Default: 0.001.
    """

    share: float = setting(0.001, real_number, high=1)

    def plan(self, step: int, size: int) -> BatchPlan:
        return BatchPlan(uniform=self.share)
