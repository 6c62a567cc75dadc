"""Builds the core that takes over when a sampler starts, loads or changes its scheme."""

import dataclasses

import numpy as np

from pertools.kernels.state import HAS_ERROR, STORED
from pertools.sampling import methods
from pertools.sampling.core import Core
from pertools.sampling.history import History
from pertools.schemes.base import Scheme, check_keywords, extremes, replaces, with_alpha
from pertools.schemes.spec import keywords
from pertools.support.arrays import check_range

# Keywords that have no say in how an error becomes a priority.
_OTHER_KEYWORDS = ("alpha", "beta", "draw", "initial", "normalize", "evict")


def checked_scheme(scheme: Scheme) -> Scheme:
    if isinstance(scheme, type) and issubclass(scheme, Scheme):
        raise TypeError(f"scheme must be an instance: write {scheme.__name__}(), with brackets")
    if not isinstance(scheme, Scheme):
        raise TypeError(f"scheme must be a Scheme such as Proportional(), not {scheme!r}")
    check_keywords(scheme)  # A subclass may have replaced __post_init__.
    return scheme


def first_max_seen(scheme: Scheme) -> float:
    return min(1.0, scheme.clip or 1.0)


def build(
    capacity: int,
    min_size: int,
    scheme: Scheme,
    history: History,
    origins: tuple[int, int] = (0, 0),
    needs_recency: bool = False,
) -> Core:
    core = Core(capacity, min_size, scheme, history, origins, needs_recency)
    if core.own_mass:
        methods.check_declaration(core.active)
        methods.settle(core)
    return core


def rebuilt(core: Core, needs_recency: bool = False) -> Core:
    """The same scheme, at the α that its schedule gives now."""
    sizes, recency = (core.state.capacity, core.state.min_size), core.has_recency or needs_recency
    return build(*sizes, core.scheme, core.history(), core.origins, recency)


def under_scheme(core: Core, scheme: Scheme) -> Core:
    """The same items under another scheme. A schedule that is new starts from its beginning."""
    sizes, old, steps = (core.state.capacity, core.state.min_size), core.scheme, core.counters.steps
    origins = (
        core.origins[0] if scheme.alpha == old.alpha else steps,
        core.origins[1] if scheme.beta == old.beta else steps,
    )
    history = core.history()
    if _priority_rule(scheme) != _priority_rule(old):
        history = _with_new_priorities(core, scheme, history)
    return build(*sizes, scheme, history, origins)


def _priority_rule(scheme: Scheme) -> object:
    kind, spread = type(scheme), tuple(scheme.spread())
    if not (replaces(scheme, "priority") or replaces(scheme, "bounded")):
        return scheme.eps, scheme.clip, spread
    return kind, {k: v for k, v in keywords(scheme).items() if k not in _OTHER_KEYWORDS}


def _with_new_priorities(core: Core, scheme: Scheme, history: History) -> History:
    """From each item's last error alone. One that has had no error keeps its own, up to `clip`."""
    records, clip = history.records.copy(), scheme.clip or np.inf
    records["priority"] = np.minimum(records["priority"], clip)
    slots = np.flatnonzero(records["tag"] & (STORED | HAS_ERROR) == STORED | HAS_ERROR)
    if len(slots):
        known = {
            "age": core.counters.added - history.serials[slots],
            "replays": records["replays"][slots].astype(np.float64),
            "priority": np.zeros(len(slots), np.float64),
        }
        active = with_alpha(scheme, extremes(scheme.alpha)[0])
        priorities = methods.priorities_from(active, records["error"][slots], known.__getitem__)
        check_range(priorities, f"the priority from {type(scheme).__name__}", 0.0, np.inf)
        records["priority"][slots] = priorities
    stored = records["priority"][records["tag"] & STORED != 0]
    largest = max(min(core.counters.max_seen, clip), stored.max(initial=first_max_seen(scheme)))
    return dataclasses.replace(history, records=records).with_counters(max_seen=float(largest))
