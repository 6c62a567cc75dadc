"""Steps given as dicts, from any source."""

from typing import Any

from numpy.typing import ArrayLike

from pertools.sampling.arguments import Ids
from pertools.sampling.signals import Signals
from pertools.support.arrays import as_dict
from pertools.support.checks import true_or_false
from pertools.writers.base import Writer


class StepWriter(Writer):
    """Turns steps into a buffer's items, keeping environments and episodes apart.

    A step is a dict, nested or not. Where steps are linked or shaped, it needs a marker such as
    `terminated`, `truncated` or `done`. Each actor needs a writer of its own.

    >>> from pertools import NStep, ReplayBuffer
    >>> buffer = ReplayBuffer(100)
    >>> writer = StepWriter(buffer, NStep(2, gamma=0.5))
    >>> for t in range(3):
    ...     ids = writer.add({"obs": t, "reward": 1.0, "next_obs": t + 1, "terminated": t == 2})
    >>> items = buffer.get(buffer.ids())
    >>> items["reward"], items["next_obs"], items["discount"]
    (array([1.5, 1.5, 1. ]), array([2, 3, 3]), array([0.25, 0.  , 0.  ]))

    Args:
        buffer: Where the items go. With a client of `serve` in its place, no call returns ids.
        n_step: An `NStep`, to store n-step returns. By default each step is an item.
        sequences: A `Sequences`, to store sequences of steps, or of n-step returns.
        num_envs: The length of the leading axis that every field then has. By default there is one
            environment and no such axis.
        name: Its name in `buffer.writers`; by default `StepWriter`, `StepWriter-2` and so on. Built
            on a loaded buffer, a writer takes over the steps that were saved under its name.
        pinned: With `True` all of its items are pinned, as for demonstrations; by default `False`.
    """

    def add(
        self,
        step: Any,
        errors: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        signals: Signals = None,
        pinned: bool = False,
    ) -> Ids:
        """Take a copy of one step, and return the ids of the items that it completes.

        Args:
            step: A dict or a NamedTuple.
            errors: One for each environment, which gives its item the first priority.
            mask: True for the environments that have stepped; by default all. The rows of the
                others are passed over.
            signals: For each name, a number an environment. An item gets those of its first step.
            pinned: With `True` the items that start at this step are pinned.
        """
        with self.buffer.lock:
            pending = self._pending
            active = None
            try:
                active = None if mask is None else self._chosen(mask)
                fields = step if type(step) is dict else _fields_of(step)
                values = self._values(errors, signals, self.num_envs or 1)
                if pinned is not False:
                    values["pinned"] = true_or_false("pinned", pinned)
                read = pending.read(self.buffer, fields)
                return pending.write(self.buffer, read, active, values, None)
            except Exception:
                pending.note_refusal(self._chosen(active))
                raise

    def end_episode(self, mask: ArrayLike | None = None) -> Ids:
        """Cut running episodes, as a time limit would, and return the ids of their last items.

        A `mask` is true for the environments whose episodes end; by default all do.
        """
        with self.buffer.lock:
            return self._pending.end_episodes(self.buffer, self._chosen(mask))


def _fields_of(step: Any) -> Any:
    fields = step._asdict() if hasattr(step, "_asdict") else as_dict(step)
    if fields is None:
        raise TypeError(f"a step is a dict or a NamedTuple, not a {type(step).__name__}")
    return fields
