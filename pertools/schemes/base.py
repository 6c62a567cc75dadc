"""What every scheme has: its keywords, and the four methods that a new one may replace."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pertools.schemes.keywords import (
    KEYWORD_HELP,
    MAX_PRIORITY,
    DefaultPriority,
    Fade,
    Initial,
    Linear,
    Schedule,
    ShareOfTotal,
    UntilFull,
    with_keyword_help,
)
from pertools.support.checks import one_of, real_number, whole_number
from pertools.support.frozen import Checked, setting

Floats = NDArray[np.float64]

COLUMNS = ("error", "priority", "age", "replays", "rank")
# No signal may bear the name of another column of a snapshot.
_TAKEN_NAMES = (
    *COLUMNS,
    "id",
    "slot",
    "probability",
    "since_update",
    "drawable",
    "pinned",
    "sample_age",
)
DRAWS = ("stratified", "iid", "without_replacement", "reweighted")
INITIALS = ("max_seen", "max_stored", "mean")
NORMALIZATIONS = ("batch", "buffer", "none", "mean")
EVICTIONS = ("oldest", "lowest", "random")
ADMISSIONS = ("always", "if_higher", "reservoir")
TURNOVER_KEYWORDS = ("admit", "max_replays", "revisit")
_EVICTION_FOR = {"if_higher": "lowest", "reservoir": "random"}
MAX_EXPONENT = 100.0
ALPHA_JUMPS = 20


class Items(Protocol):
    """Read-only columns with one row an item. All are float64, so that any power works.

    Each signal that the scheme declares is a further column, under its name.
    """

    @property
    def error(self) -> Floats:
        """The last signed error; an item that has had none shows its priority."""

    @property
    def priority(self) -> Floats:
        """The priority before the exponent."""

    @property
    def age(self) -> Floats:
        """How many items were added after this one."""

    @property
    def replays(self) -> Floats:
        """How many times it was drawn."""

    @property
    def rank(self) -> Floats:
        """1 for the largest priority; among equals the newer comes first."""

    def __getattr__(self, signal: str) -> Floats: ...

    def __len__(self) -> int: ...


class BatchPlan(NamedTuple):
    """How one batch departs from plain draws by mass.

    Args:
        uniform: Each draw is uniform with this probability, and by mass otherwise. Default: 0.
        window: Draw uniformly from this many newest items; masses play no part. Default: None.
        newest: One row of the batch, at random, holds the newest item. Default: False.
    """

    uniform: float = 0.0
    window: int | None = None
    newest: bool = False


@dataclass(frozen=True, kw_only=True)
class LearnerLoss(Checked):
    """What a scheme asks of the learner's loss. A scheme states it as its `learner_loss`.

    >>> from pertools import LAP
    >>> LearnerLoss.of(LAP(kappa=0.01))
    LearnerLoss(kappa=0.01, reducible=False)

    Args:
        kappa: Use a Huber loss that bends at this error. None, the default, leaves the learner
            its own loss.
        reducible: As an item's error, pass its loss under the online network minus its loss
            under the target network. By default the error is the TD error.
    """

    kappa: float | None = setting(None, real_number, above=True)
    reducible: bool = False

    @classmethod
    def of(cls, scheme: "Scheme") -> "LearnerLoss":
        """What `scheme` asks: its `learner_loss`, or nothing if it has none."""
        return getattr(scheme, "learner_loss", None) or cls()


# The attributes of a scheme that pertools reads: each one's type, and its name in a message.
_RESERVED: dict[str, tuple[type, str]] = {
    "fade": (Fade, "Fade(half_life)"),
    "signals": (Mapping, "a dict of names and default values"),
    "learner_loss": (LearnerLoss, "a LearnerLoss"),
}


@with_keyword_help
@dataclass(frozen=True, kw_only=True)
class Scheme(Checked):
    """Base of all schemes. A new one is a frozen dataclass that replaces one method or more.

    It may declare `signals`, a dict of the further numbers that the agent gives for an item, each
    with its value until then; and `depends_on`, the columns that an item's own mass comes from.

    Reading an undeclared column is refused at once. A mass that depends on other items, such as on
    their mean, is caught on made-up items when the buffer is built, and by spot checks later.
    Without `depends_on`, a warning comes from 20,000 items on. A signal that is declared, but not
    given by the first `update`, also brings one. `set_scheme` keeps the signals that both schemes
    declare.

    >>> @dataclass(frozen=True)
    ... class Tiring(Scheme):
    ...     depends_on = ("priority", "replays")
    ...
    ...     def mass(self, items):
    ...         return items.priority**self.alpha / (1 + items.replays)
    """

    # A number or a Schedule. The methods below always see the number now in force.
    alpha: Any = 0.6
    beta: float | Schedule = 0.4
    eps: float = 1e-6
    clip: float | None = None
    draw: str = "stratified"
    initial: Initial = "max_seen"
    normalize: str = "batch"
    evict: str = "oldest"
    fade: Fade | None = None
    admit: str = "always"
    max_replays: int | None = None
    revisit: float = 0.0

    depends_on: ClassVar[tuple[str, ...] | None] = None
    _can_fade: ClassVar[bool] = True

    def priority(self, items: Items) -> Floats:
        """Turn new errors (`items.error`) into priorities. `items.priority` is the old one."""
        return self.bounded(np.abs(items.error))

    def mass(self, items: Items) -> Floats:
        """Each item's share of the draws, up to a constant.

        Args:
            items: The columns of some stored items. Return one number from 0 up for each.
        """
        return np.where(items.priority > 0, items.priority**self.alpha, 0.0)

    def spread(self) -> tuple[float, ...]:
        """After an update, the k-th step before the item has at least `spread()[k-1]` × its p."""
        return ()

    def plan(self, step: int, size: int) -> BatchPlan:
        """How to draw the batch that follows `step` earlier ones, from `size` items."""
        return BatchPlan()

    def bounded(self, sizes: Floats) -> Floats:
        """min(sizes + eps, clip): lets a `priority` of your own honour both keywords."""
        if self.eps:
            sizes = sizes + self.eps
        return sizes if self.clip is None else np.minimum(sizes, self.clip)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_keywords(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate_settings(type(self), state))
        _check_reserved(self)


def replaces(scheme: Scheme, method: str) -> bool:
    """Whether the scheme has its own version of one of `Scheme`'s methods."""
    return getattr(type(scheme), method) is not getattr(Scheme, method)


def migrate_settings(kind: type[Scheme], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Earlier versions stored a scheme's own `fade`, say, which its class now calls `own_fade`."""
    settings = dict(stored)
    for name in {*_RESERVED, *TURNOVER_KEYWORDS} & stored.keys():
        value = stored[name]
        is_ours = name == "fade" and (isinstance(value, Fade | Mapping) or value == "none")
        if f"own_{name}" in kind.__dataclass_fields__.keys() - stored.keys() and not is_ours:
            settings[f"own_{name}"] = settings.pop(name)
    return settings


def _check_reserved(scheme: Scheme) -> None:
    for name, (kind, wanted) in _RESERVED.items():
        if not isinstance(value := getattr(scheme, name, None), kind | None):
            raise TypeError(
                f"{type(scheme).__name__}'s {name} must be {wanted} or None, not {value!r:.60}; "
                f"if it means something else, rename it to own_{name}"
            )


def normalization(scheme: Scheme) -> str:
    """The `normalize` in force. Scaling each batch would undo a reweighting."""
    return "none" if scheme.draw == "reweighted" else scheme.normalize


def declared_signals(scheme: Scheme) -> dict[str, float]:
    """Each signal's name and default value."""
    given = getattr(scheme, "signals", None) or {}
    signals = {name: int(v) if isinstance(v, bool) else v for name, v in given.items()}
    owner = type(scheme).__name__
    for name in signals:
        if name in _TAKEN_NAMES or (name == "since_draw" and scheme.revisit):
            raise ValueError(f"{owner} declares the signal {name!r}, which is a column: rename it")
        if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_"):
            raise ValueError(
                f"{owner}'s signal {name!r} must be a name such as 'std', for items.std"
            )
    return {
        name: real_number(f"{owner}'s signal {name!r}", value, -np.inf)
        for name, value in signals.items()
    }


def with_alpha(scheme: Scheme, alpha: float) -> Scheme:
    """The scheme as its methods see it: with a number in place of a schedule for α."""
    active = copy.copy(scheme)
    object.__setattr__(active, "alpha", alpha)
    return active


@lru_cache(256)
def _check_members(kind: type) -> None:
    """A dataclass would hide a member without a type behind the inherited keyword's default."""
    for cls in (base for base in kind.__mro__ if issubclass(base, Scheme)):
        for name in KEYWORD_HELP.keys() & vars(cls).keys() - inspect.get_annotations(cls).keys():
            raise TypeError(
                f"{cls.__name__}.{name} would be ignored, since {name} is a keyword of every "
                f"scheme: to change its default, add a type, as in `{name}: ... = ...`; if it "
                f"means something else, rename it to own_{name}"
            )


def check_keywords(scheme: Scheme) -> None:
    """Refuse nonsense, and store numbers as plain floats so that equal schemes print alike."""
    kind: type = type(scheme)
    _check_members(kind)
    checked: dict[str, object] = {
        "alpha": _exponent("alpha", scheme.alpha),
        "beta": _exponent("beta", scheme.beta),
        "eps": real_number("eps", scheme.eps, high=MAX_PRIORITY),
        "draw": one_of("draw", scheme.draw, DRAWS),
        "normalize": one_of("normalize", scheme.normalize, NORMALIZATIONS),
        "evict": one_of("evict", scheme.evict, EVICTIONS),
        "admit": one_of("admit", scheme.admit, ADMISSIONS),
        "revisit": real_number("revisit", scheme.revisit, high=1),
    }
    if scheme.max_replays is not None:
        checked["max_replays"] = whole_number("max_replays", scheme.max_replays, 1, 2**32 - 1)
    if isinstance(scheme.alpha, Linear) and scheme.alpha.jumps is None:
        checked["alpha"] = replace(scheme.alpha, jumps=ALPHA_JUMPS)
    if scheme.clip is not None:
        checked["clip"] = real_number("clip", scheme.clip, above=True)
    if isinstance(scheme.initial, str):
        one_of("initial", scheme.initial, INITIALS)
    elif isinstance(scheme.initial, ShareOfTotal):
        if replaces(scheme, "mass") or min(extremes(scheme.alpha)) == 0:
            raise ValueError(
                "initial=ShareOfTotal(...) needs a mass that is a power of the priority with "
                f"alpha above 0; give {type(scheme).__name__} another initial"
            )
    elif not isinstance(scheme.initial, UntilFull | DefaultPriority):
        checked["initial"] = real_number("initial", scheme.initial, high=MAX_PRIORITY)
    for name, value in checked.items():
        object.__setattr__(scheme, name, value)
    _check_reserved(scheme)
    _check_fade(scheme)
    _check_admit(scheme)
    _check_revisit(scheme)


def _check_admit(scheme: Scheme) -> None:
    if (needed := _EVICTION_FOR.get(scheme.admit, scheme.evict)) != scheme.evict:
        raise ValueError(f'admit="{scheme.admit}" needs evict="{needed}", not "{scheme.evict}"')
    if scheme.admit == "reservoir" and scheme.max_replays is not None:
        raise ValueError(
            'admit="reservoir" does not combine with max_replays: new items would fill the slots '
            "of spent ones, and the buffer be no even sample of all. Drop one of them"
        )


def _check_revisit(scheme: Scheme) -> None:
    if not scheme.revisit:
        return
    if scheme.draw == "without_replacement":
        raise ValueError(
            'revisit does not combine with draw="without_replacement", whose weights assume '
            'fixed masses: use draw="stratified", which seldom repeats an item'
        )
    if normalization(scheme) == "buffer":
        raise ValueError(
            'revisit does not combine with normalize="buffer": the least likely item changes with '
            'every draw, and finding it takes O(N). Use normalize="batch" or "none"'
        )


def _check_fade(scheme: Scheme) -> None:
    name = type(scheme).__name__
    if scheme.fade is None:
        return
    if not scheme._can_fade:
        raise ValueError(f"{name} draws by rank, so it takes no fade; use Proportional(fade=...)")
    active = with_alpha(scheme, extremes(scheme.alpha)[0])
    plans = [active.plan(step, 1000) for step in (0, 10**9)]
    if all(isinstance(p, BatchPlan) and (p.window is not None or p.uniform == 1) for p in plans):
        raise ValueError(f"{name}'s draws use no mass, so it takes no fade; use Uniform(fade=...)")


def extremes(setting: float | Schedule) -> tuple[float, ...]:
    """The values of a number or schedule that are known in advance."""
    if isinstance(setting, Linear):
        return setting.start, setting.end
    return (setting(0),) if isinstance(setting, Schedule) else (setting,)


def _exponent(name: str, setting: float | Schedule) -> float | Schedule:
    values = [real_number(name, value, high=MAX_EXPONENT) for value in extremes(setting)]
    return setting if isinstance(setting, Schedule) else values[0]
