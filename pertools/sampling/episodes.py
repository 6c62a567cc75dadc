"""The setting that makes a buffer know which step follows which, and the streams of steps."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.state import Stream
from pertools.kernels.trees import MAX_CAPACITY
from pertools.support.checks import true_or_false, whole_number
from pertools.support.frozen import Checked, setting

# The kernels' `Stream`s: for each, its `last` step's id, its recent `gaps`, and `refused`.
Streams = NDArray[Any]


@dataclass(frozen=True)
class Episodes(Checked):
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
            probability 0, and N leaves them out. The default is 1, which is every step. A longer
            one is refused under `evict="lowest"`, where steps that cannot be drawn would crowd out
            the rest. `NStep` and `Hindsight` need an episode's last steps, so with them it also
            needs `across`.
        across: With True, those runs and a `Window` go on over an episode's end, within one
            environment, also where it was cut without a flag. The default is False.
        before: Only a step that also has this many stored steps behind it is drawn. The default
            is 0.
    """

    horizon: int = setting(1, whole_number, 1, MAX_CAPACITY)
    across: bool = setting(False, true_or_false)
    before: int = setting(0, whole_number, 0, MAX_CAPACITY)

    @property
    def holds_steps_back(self) -> bool:
        """Whether a step needs neighbours in order to be drawn."""
        return self.horizon > 1 or self.before > 0


def new_streams(count: int) -> Streams:
    """Streams that have had no step yet."""
    streams = np.zeros(count, np.dtype(Stream))
    streams["last"] = -1
    return streams


def is_another_living(thread: threading.Thread | None) -> bool:
    return thread is not None and thread is not threading.current_thread() and thread.is_alive()
