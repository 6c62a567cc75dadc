"""The setting that makes a buffer know which step follows which."""

from dataclasses import dataclass

from pertools.kernels.trees import MAX_CAPACITY
from pertools.support.checks import true_or_false, whole_number


@dataclass(frozen=True)
class Episodes:
    """Stores each step once and links it to the next, so that views can shape it when it is drawn.

    A step follows the one added before it, unless that one ended an episode. Writers link each
    environment's own steps.

    >>> import pertools as pt
    >>> sampler = pt.Sampler(10, episodes=Episodes(horizon=2))
    >>> placed = sampler.extend(4, ends=[False, True, False, False])
    >>> sampler.columns()["drawable"].tolist()
    [True, False, True, False]

    Args:
        horizon: Only a step that starts a run of this many stored steps is drawn. The others have
            probability 0, and N leaves them out. The default is 1, which is every step, and the one
            to use with `NStep`, `Hindsight` or `evict="lowest"`.
        across: With True, those runs and a `Window` go on over an episode's end, within one
            environment, also where it was cut without a flag. The default is False.
    """

    horizon: int = 1
    across: bool = False

    def __post_init__(self) -> None:
        horizon = whole_number("horizon", self.horizon, 1, MAX_CAPACITY)
        vars(self).update(horizon=horizon, across=true_or_false("across", self.across))
