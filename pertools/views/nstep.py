"""n-step returns, for writers and as a view."""

from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from pertools.buffer.mix_rows import MixedRows
from pertools.buffer.protocols import LinkedSteps, Reader, View
from pertools.episodes import EndFlags, Markers
from pertools.episodes.markers import Columns
from pertools.episodes.observations import next_fields
from pertools.kernels.views import n_step_slots
from pertools.sampling.arguments import Ids
from pertools.storage import Layout, leaves_under
from pertools.support.checks import a_few, fits_in_memory, real_number, whole_number
from pertools.support.frozen import REQUIRED, Checked, setting
from pertools.views.fields import (
    MAX_STEPS,
    Fields,
    as_dict,
    check_single_steps,
    field_name,
    field_names,
    float_for,
    reward_leaf,
    widest_float,
)

_SHORT = 16  # Room for more steps than this is made only once they are known to exist.


@dataclass(frozen=True)
class NStep(Checked, View):
    """Makes each item reach `n` steps ahead, or to its episode's end if that comes first.

    Over those k steps the reward becomes Σ gamma^i · r_i. The end flags, the next observation
    (`next_obs`, `obs_tp1` and the like) and any `next_X` with an `X` beside it come from the last
    step, and all other fields from the first. A new field `discount` is gamma^k, or 0 if the last
    step terminated, so the target is `reward + discount * value(next_obs)`.

    Give it to a writer to store such items, or to `sample` as a view. A view also stops at the
    newest step and before one that is no longer stored.

    >>> import pertools as pt
    >>> buffer = pt.ReplayBuffer(100, episodes=pt.Episodes())
    >>> ids = buffer.extend({"reward": [4.0, 2.0, 1.0], "next_obs": [1, 2, 3], "done": [0, 0, 1]})
    >>> data = buffer.get(ids, view=pt.NStep(2, gamma=0.5))
    >>> data["reward"], data["next_obs"], data["discount"]
    (array([5. , 2.5, 1. ]), array([2, 3, 3]), array([0.25, 0.  , 0.  ]))

    Args:
        n: The most steps that an item reaches over, from 1 to 100,000.
        gamma: The discount for one step, from 0 to 1.
        reward: The field to add up; by default `"reward"`. It may hold several numbers a step.
        from_last: Further fields to take from the last step. Any other field whose name begins with
            "next" is refused until this is given, if only as `()`.
    """

    n: int = setting(REQUIRED, whole_number, 1, MAX_STEPS)
    gamma: float = setting(REQUIRED, real_number, high=1)
    _: KW_ONLY
    reward: str = setting("reward", field_name)
    from_last: tuple[str, ...] | None = setting(None, field_names)

    needs_last_steps: ClassVar[bool] = True
    spans_parts: ClassVar[bool] = True

    def check(self, layout: Layout, end_flags: EndFlags) -> Reader:
        check_single_steps("NStep", end_flags)
        return _reader(self, layout, end_flags)


class Returns:
    """Reads n-step items along links, for the view and for writers alike."""

    def __init__(self, markers: Markers, reward: str, from_last: tuple[str, ...] | None) -> None:
        self._markers = markers
        layout = markers.layout
        self._reward = reward_leaf(reward, layout.fields, "add up", "NStep(..., reward=...)")
        keys = dict.fromkeys(name.partition(".")[0] for name in layout.names)
        later = [*next_fields(keys, by_guess=not from_last), *(from_last or ())]
        if from_last is None and (unclear := unclear_next_fields(layout.names, reward)):
            raise ValueError(
                f"NStep cannot tell whether {a_few(unclear)} describes its own step or the next: "
                f"give from_last={tuple(unclear)} to take it from the last step, or from_last=()"
            )
        if not later:
            raise ValueError(
                "no field of the step is a next observation, so there is nothing to bootstrap "
                f"from; name one of {layout.names} with NStep(..., from_last=...)"
            )
        flags = {marker.leaf for marker in markers.end_markers if marker.inside in (None, ())}
        late = {*leaves_under("NStep", later, layout.names), *flags}
        # A field that merely holds a flag, such as `info`, stays the first step's.
        self._holders = tuple({marker.leaf for marker in markers.end_markers} - late)
        self._late = tuple(sorted(late - {self._reward}))
        self._early = tuple(i for i in layout.indices if i not in late and i != self._reward)
        taken = (*self._early, *self._late, self._reward)
        self._order = [taken.index(i) for i in layout.indices]

    def read(
        self, n_step: NStep, store: Fields, links: Any, slots: Ids, handles: Ids | None = None
    ) -> tuple[list[Any], Any]:
        """The leaves and the discounts of the items that start at these slots. -1 gives zeros.

        A mix gives its parts' `handles` in place of `links`.
        """
        count = len(slots)
        n = n_step.n
        last, steps = np.empty_like(slots), np.empty_like(slots)
        if n > _SHORT:
            n = n_step_slots.run(links, handles, slots, n, None, last, steps)
            fits_in_memory("this batch", 16 * n * count, "draw a smaller one, or lower n")
        path = np.empty((n, count), np.int64)
        n_step_slots.run(links, handles, slots, n, path, last, steps)
        dtype = float_for(store.layout.fields[self._reward], store)
        powers, discounts = _powers(n_step.gamma, n, dtype)
        total = _discounted_sum(store.take(path, (self._reward,))[0], powers, dtype, store)
        taken = [*store.take(slots, self._early), *store.take(last, self._late), total]
        leaves = [taken[i] for i in self._order]
        discount = store.like(discounts.take(steps))
        at_end: Columns = leaves
        if self._holders:
            held = zip(self._holders, store.take(last, self._holders), strict=True)
            at_end = dict(enumerate(leaves)) | dict(held)
        if (terminal := self._markers.terminal(at_end)) is not None:
            discount[terminal] = 0
        return leaves, discount


def unclear_next_fields(names: list[str], reward: str) -> list[str]:
    """The fields whose names begin with "next", though no other field says of what."""
    keys = dict.fromkeys(name.partition(".")[0] for name in names if name != reward)
    known = next_fields(keys)
    return [key for key in keys if key.lower().startswith("next") and key not in known]


@lru_cache(64)
def _powers(gamma: float, n: int, dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """gamma^0 to gamma^(n-1), and the discount for each number of steps. Padding has none."""
    powers = gamma ** np.arange(n + 1)
    return powers[:n], np.append(0, powers[1:]).astype(dtype)


def _discounted_sum(rewards: Any, powers: Any, dtype: np.dtype[Any], store: Fields) -> Any:
    """Over the first axis, which is time."""
    rows = rewards.reshape(len(rewards), -1)
    if store.device is None:
        return powers.dot(rows).astype(dtype).reshape(rewards.shape[1:])
    powers = store.like(powers.astype(widest_float(store)))
    total = (powers @ rows.to(powers.dtype)).reshape(rewards.shape[1:])
    return total.float() if dtype == np.float32 else total


def _reader(view: NStep, layout: Layout, end_flags: EndFlags) -> Reader:
    nest, returns = _parts(layout, end_flags, view.reward, view.from_last)

    def read(steps: LinkedSteps | MixedRows, slots: Ids, are_drawn: bool) -> dict[Any, Any]:
        if isinstance(steps, MixedRows):
            leaves, discount = returns.read(view, steps, None, slots, steps.handles)
        else:
            leaves, discount = returns.read(view, steps.store, steps.core.state.links, slots)
        data = nest(leaves)
        data["discount"] = discount
        return data

    return read


@lru_cache(256)  # Not by view: an agent that anneals gamma brings a new one with every call.
def _parts(layout: Layout, flags: EndFlags, reward: str, from_last: tuple[str, ...] | None) -> Any:
    nest = as_dict("NStep", layout, ["discount"])
    return nest, Returns(Markers.of(flags, layout), reward, from_last)
