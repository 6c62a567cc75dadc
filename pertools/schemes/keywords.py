"""The keywords that every scheme has: the rules and schedules that they take, and their help."""

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

from pertools.support.checks import one_of, real_number, whole_number
from pertools.support.frozen import REQUIRED, Checked, setting
from pertools.support.help import add_help

Kind = TypeVar("Kind", bound=type)

# Leaves room to add up the masses of the largest buffer without overflow.
MAX_PRIORITY = 1e290


class DefaultPriority(float):
    """An `initial` that nobody gave, so a copy with other settings works it out again."""

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


@dataclass(frozen=True)
class UntilFull(Checked):
    """New items get `priority` while there is room, and the largest stored one after that.

    Args:
        priority: A priority from 0 up, taken as it is: `eps` and `clip` apply to errors only.
    """

    priority: float = setting(REQUIRED, real_number, high=MAX_PRIORITY)


@dataclass(frozen=True)
class ShareOfTotal(Checked):
    """New items get a mass of total / `batch_size`, so the next batch is likely to hold them.

    Each add multiplies the total by 1 + 1 / `batch_size`, so the priority stops at `cap`. The
    scheme's mass must be a power of the priority, with α above 0.

    Args:
        batch_size: The size of the batches that you draw.
        cap: The largest priority that a new item gets.
    """

    batch_size: int = setting(REQUIRED, whole_number, 1)
    cap: float = setting(REQUIRED, real_number, high=MAX_PRIORITY, above=True)


@dataclass(frozen=True)
class Schedule:
    """Base of schedules: a frozen dataclass that is called with the count of earlier samples.

    A change of α rebuilds the tree in O(N), so a schedule for α should hold each value for long.

    >>> @dataclass(frozen=True)
    ... class Approach(Schedule):
    ...     half_life: float
    ...
    ...     def __call__(self, step):
    ...         return 1 - 0.6 * 0.5 ** (step / self.half_life)
    >>> Approach(1000)(1000)
    0.7
    """

    def __call__(self, step: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(step)")


@dataclass(frozen=True)
class Linear(Schedule, Checked):
    """`start` on the first `sample`, `end` after `steps` of them, and `end` from then on.

    >>> beta = Linear(0.5, 1.0, steps=100)
    >>> beta(0), beta(50), beta(500)
    (0.5, 0.75, 1.0)

    Args:
        start: The first value.
        end: The last value.
        steps: How many `sample` calls lie between them.
        jumps: Move in this many equal jumps. By default β moves once a call, and α in 20 jumps.
    """

    start: float = setting(REQUIRED, real_number)
    end: float = setting(REQUIRED, real_number)
    steps: int = setting(REQUIRED, whole_number, 1)
    jumps: int | None = setting(None, whole_number, 1)

    def __call__(self, step: int) -> float:
        if step >= self.steps:
            return self.end
        if self.jumps is None:
            return self.start + (self.end - self.start) * (step / self.steps)
        return self.start + (self.end - self.start) * (step * self.jumps // self.steps / self.jumps)


Initial = str | float | UntilFull | ShareOfTotal


@dataclass(frozen=True)
class Fade(Checked):
    """Multiplies each mass by 2^(-age / half_life), at no cost in the size of the buffer.

    Priorities stay as they are; probabilities and weights follow the faded masses. It is exact
    after any number of half-lives for every mass of at least 1e-200 of the largest; smaller ones
    may be 0. Once in some 900 half-lives a draw rescales the tree, in O(N).

    >>> import pertools as pt
    >>> buffer = pt.ReplayBuffer(10, pt.Uniform(fade=Fade(half_life=1)))
    >>> ids = buffer.extend({"reward": [0.0, 1.0, 2.0]})
    >>> (7 * buffer.snapshot().probability).round(9).tolist()
    [1.0, 2.0, 4.0]

    Args:
        half_life: The age at which a mass has halved, from 0.001 up.
        clock: What age counts: with 'add', the default, the items added since this one, and with
            'sample' the `sample` calls since it was added.
    """

    half_life: float = setting(REQUIRED, real_number, 1e-3)
    clock: str = setting("add", one_of, ("add", "sample"))


KEYWORD_HELP = {
    "alpha": "How strongly priorities count: a number from 0 (not at all) to 100, or a `Schedule`.",
    "beta": "How far the weights (N·P)^-β undo the priorities: from 0 (all are 1) through 1 "
    "(fully) to 100, or a `Schedule`.",
    "eps": "Added to the size of each error, so that an error of 0 can be drawn again.",
    "clip": "The largest priority that an error can give, or None for no limit.",
    "draw": "'stratified' draws once from each of n equal slices of the mass, 'iid' draws "
    "independently, 'without_replacement' gives distinct items, with weights from each one's "
    "chance of being in the batch, and 'reweighted' draws uniformly, with weights (N·P)^(1−β).",
    "initial": "The priority of an item added without an error: 'max_seen' (the largest so far), "
    "'max_stored', 'mean' (of those stored), a number, `UntilFull(...)` or `ShareOfTotal(...)`.",
    "normalize": "Weights are divided by the largest in the 'batch', by the largest possible in "
    "the 'buffer', by the batch's 'mean', or by 'none'. Not under draw='reweighted'.",
    "evict": "What a full buffer gives up: its 'oldest' item, its 'lowest' priority, or a "
    "'random' item.",
    "fade": "A `Fade`, which makes masses halve with age, or None.",
    "admit": "What a full buffer takes: any item ('always'); with evict='lowest', one above the "
    "priority that would leave ('if_higher'); or with evict='random', an even sample of all that "
    "were offered ('reservoir').",
    "max_replays": "An unpinned item leaves once it has been drawn this often. None is no limit.",
    "revisit": "The share of the draws, from 0 to 1, that go by the `sample` calls since an item "
    "was last drawn or added.",
}


def with_keyword_help(scheme: Kind) -> Kind:
    """Add the shared keywords, with this class's defaults, to the `Args:` that end its help."""
    fields = [field for field in dataclasses.fields(scheme) if field.name in KEYWORD_HELP]
    add_help(scheme, {f.name: f"{KEYWORD_HELP[f.name]} Default: {f.default!r}." for f in fields})
    return scheme
