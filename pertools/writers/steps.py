"""Steps given as dicts, from any source."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from pertools.buffer import ReplayBuffer
from pertools.writers.episodes import EpisodeWriter
from pertools.writers.nstep import NStep
from pertools.writers.sequences import Sequences
from pertools.writers.window import Indices


class StepWriter(EpisodeWriter):
    """Turns steps into a buffer's items, keeping environments and episodes apart.

    A step is a dict (nested too) with a `terminated` or `done` field and, optionally,
    `truncated`. With `num_envs`, every field has a leading axis of that length.

    >>> buffer = ReplayBuffer(100)
    >>> writer = StepWriter(buffer, NStep(2, gamma=0.5))
    >>> for t in range(3):
    ...     ids = writer.add({"obs": t, "reward": 1.0, "next_obs": t + 1, "terminated": t == 2})
    >>> items = buffer.get(buffer.ids())
    >>> items["reward"], items["next_obs"], items["discount"]
    (array([1.5, 1.5, 1. ]), array([2, 3, 3]), array([0.25, 0.  , 0.  ]))
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        n_step: NStep | None = None,
        sequences: Sequences | None = None,
        *,
        num_envs: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(buffer, n_step, sequences, num_envs, name)

    def add(
        self, step: Any, errors: ArrayLike | None = None, *, mask: ArrayLike | None = None
    ) -> Indices:
        """Take a copy of one step, and return the ids of the items that it completes.

        `errors`, one for each environment, give the items their first priorities. Only the
        environments in `mask` have stepped; the rows of the others are passed over.
        """
        if type(step) is not dict:
            step = step._asdict() if hasattr(step, "_asdict") else step
            if not isinstance(step, Mapping):
                raise TypeError(f"a step is a dict or a NamedTuple, not a {type(step).__name__}")
        with self.buffer.lock:
            if self._progress.cutter is None:
                self._labels = {}  # A first step that was refused settles nothing.
            cutter, leaves = self._read(step)
            ended = cutter.flags.ended(leaves)
            if mask is None:
                return self._write(cutter, leaves, errors, ended)
            active = self._chosen(mask)
            return self._write(cutter, leaves, errors, ended & active, active)

    def end_episode(self, mask: ArrayLike | None = None) -> Indices:
        """Cut the episodes of all environments, or of those in `mask`, as a time limit would."""
        with self.buffer.lock:
            return self._advance(self._progress, self._chosen(mask))
