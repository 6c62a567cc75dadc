"""Stored priorities against the true errors: staleness, and what the weights leave uncorrected."""

import warnings
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.record import tables
from pertools.record.snapshots import normalized
from pertools.record.tables import Columns, Floats, Rows
from pertools.sampling import Sampler
from pertools.schemes import Scheme
from pertools.schemes.base import declared_signals, normalization
from pertools.support.arrays import reals

BETAS = np.arange(11) / 10
CHUNK = 1024  # items given to `true_errors` at once
ERROR_ROWS = 1024
_RECENT = 16  # half-lives, within which a fading scheme has nearly all of its mass


def even_sample(items: Columns, at_most: int) -> Columns:
    count = len(items["id"])
    if count <= at_most:
        return items
    # One item from each of `at_most` equal stretches. A fixed stride could keep time with the
    # data (vector environments, episodes of one length), so the golden ratio moves the offset.
    bounds = np.arange(at_most + 1) * count // at_most
    offsets = np.arange(at_most) * 0.6180339887498949 % 1
    indices = bounds[:-1] + (offsets * np.diff(bounds)).astype(np.int64)
    return {name: column[indices] for name, column in items.items()}


def choose(scheme: Scheme, items: Columns, at_most: int) -> Columns:
    """The items to ask about. `_share` says how many each stands for, against the mean.

    An even sample would miss the few recent items that hold a fading scheme's mass, so half is
    then taken from those. `_even` marks the part that is an even sample of all.
    """
    count = len(items["id"])
    recent = _half_lives(scheme, items) < _RECENT
    if count <= at_most or recent.mean() >= 0.5:
        chosen = dict(even_sample(items, at_most))
        return chosen | {"_share": np.ones(len(chosen["id"])), "_even": chosen["drawable"]}
    parts = []
    for part in (~recent, recent):
        chosen = dict(even_sample({k: column[part] for k, column in items.items()}, at_most // 2))
        parts.append(
            chosen | {"_share": np.full(len(chosen["id"]), part.sum() / len(chosen["id"]))}
        )
    chosen = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    shares = chosen["_share"]
    even = np.diff(np.floor(np.cumsum(shares / shares[0])), prepend=0) > 0
    return chosen | {"_share": shares / shares.mean(), "_even": even}


def _half_lives(scheme: Scheme, items: Columns) -> Floats:
    """How many half-lives each item is older than the youngest."""
    if (fade := scheme.fade) is None:
        return np.zeros(len(items["id"]))
    ages = items["age" if fade.clock == "add" else "sample_age"]
    return (ages - ages.min()) / fade.half_life


def measure_errors(true_errors: Callable[[Any], Any], ids: NDArray[np.int64]) -> Floats | None:
    """The current errors of these items, or None (and a warning) if some are not finite."""
    errors = np.empty(len(ids))
    for start in range(0, len(ids), CHUNK):
        chunk = ids[start : start + CHUNK].copy()
        result = reals(true_errors(chunk), "the result of true_errors", len(chunk), "item")
        errors[start : start + CHUNK] = result
    if np.isfinite(errors).all():
        return errors
    # A diverged network is a result. It must not cost the user the other tables.
    message = "true_errors returned NaN or infinity, so the microscope leaves this snapshot out"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return None


def _mean_ranks(values: Floats) -> Floats:
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[group]


def rank_correlation(first: Floats, second: Floats) -> float:
    """Spearman's ρ, NaN where one side is constant. (Importing scipy.stats costs a second.)"""
    middle = (len(first) + 1) / 2
    a, b = _mean_ranks(first) - middle, _mean_ranks(second) - middle
    spread = np.sqrt((a * a).sum() * (b * b).sum())
    return float((a * b).sum() / spread) if spread else np.nan


class _Items(SimpleNamespace):
    """What a scheme's methods read. `_size` scales the ranks of a sample to the whole buffer."""

    @cached_property
    def rank(self) -> Floats:
        ranks = np.empty(len(self))
        ranks[np.lexsort((self.age, -self.priority))] = np.arange(len(self))
        return (ranks + 0.5) * self._size / len(self) + 0.5

    def __len__(self) -> int:
        return len(self.error)


def refreshed(
    scheme: Scheme, items: Columns, errors: Floats, step: int, size: int, batch_size: int
) -> tuple[Floats, Floats]:
    """The priorities, and shares of the draws, that an update with `errors` would give."""

    def with_priorities(priority: Floats) -> Any:
        names = "age", "replays", *declared_signals(scheme)
        columns = {name: items[name].astype(np.float64) for name in names}
        return _Items(error=errors.copy(), priority=priority.copy(), _size=size, **columns)

    share = items["_share"]
    priority = np.array(scheme.priority(with_priorities(items["priority"])), np.float64)
    plan = scheme.plan(step, size)
    if plan.window is not None:
        return priority, normalized(items["probability"] * share)
    with np.errstate(over="ignore", divide="ignore"):
        mass = np.asarray(scheme.mass(with_priorities(priority)), np.float64)
        mass = np.minimum(mass, np.finfo(np.float64).max)
        if scheme.fade and mass.any():  # In logarithms, so that no age is too great.
            logs = np.log2(mass) - _half_lives(scheme, items)
            mass = 2 ** (logs - logs.max())
    by_mass = normalized(normalized(mass) * share)
    fresh = (1 - plan.uniform) * by_mass + plan.uniform * share / len(priority)
    if scheme.revisit and items["since_draw"].any():
        by_staleness = normalized(items["since_draw"] * share)
        fresh = (1 - scheme.revisit) * fresh + scheme.revisit * by_staleness
    youngest = items["age"].argmin()
    # The newest item is in every batch. A sample may have missed that item.
    if plan.newest and items["probability"][youngest] * batch_size > 1 - 1e-9:
        fresh *= (batch_size - 1) * len(fresh) / size
        fresh[youngest] += share[youngest]
    return priority, normalized(fresh)


def weighted_estimate(
    probability: Floats,
    values: Floats,
    betas: Floats,
    batch_size: int,
    normalize: str,
    share: Any = 1.0,
    is_reweighted: bool = False,
) -> dict[str, Floats]:
    """Exact moments of mean(w · value) over independent draws, against uniform draws, by β.

    `bias` and `variance_ratio` are for weights scaled to a mean of 1, so they do not depend on
    the normalisation. The `scale` columns are the mean weights that normalisation leaves. Each
    value stands for `share` items, against the mean, and has the `probability` of all of them.
    Reweighted draws have the same mean, and another variance.
    """
    count = len(values)
    largest = values.max()
    values = values / largest if largest else values
    order = np.argsort(-probability / share)[: np.count_nonzero(probability)]
    chance, value, each = probability[order], values[order], (probability / share)[order]
    betas = betas[:, None]
    with np.errstate(all="ignore"):
        # Weights over the largest possible one: they rise along a row, and cannot overflow.
        weights = np.exp(betas * (np.log(each[-1]) - np.log(each)))
        masses = chance * weights
        mean_weight = masses.sum(axis=1)
        mean = (masses * value).sum(axis=1) / mean_weight
        scaled = weights * value / mean_weight[:, None]
        variance = (chance * np.square(scaled - mean[:, None])).sum(axis=1)
        if is_reweighted:
            variance = (chance * count * each * np.square(scaled)).sum(axis=1) - np.square(mean)
        divisors = {
            "buffer": np.ones((1, 1)),
            "none": (count * each[-1]) ** -betas,
            "batch": _inverse_batch_maximum(chance, weights, batch_size),
        }
        scales = {f"scale_{how}": (masses * by).sum(axis=1) for how, by in divisors.items()}
        divisors["mean"] = 1 / mean_weight[:, None]  # as in a large batch
        target = (share * values).mean() or np.nan
        spread = np.ptp(values) and (share * np.square(values - target)).mean()
        return {
            "beta": betas[:, 0],
            "bias": mean / target - 1,
            "variance_ratio": variance / (spread or np.nan),
            "scale": (masses * divisors[normalize]).sum(axis=1),
            "total_bias": (masses * divisors[normalize] * value).sum(axis=1) / target - 1,
            **scales,
        }


def _inverse_batch_maximum(chance: Floats, weights: Floats, batch_size: int) -> Floats:
    """E[1 / largest weight] of a batch that holds the item, with `weights` rising along a row."""
    others_no_heavier = np.minimum(np.cumsum(chance), 1) ** (batch_size - 1)
    heaviest_other = np.diff(others_no_heavier, prepend=0) / weights
    heavier = np.zeros_like(weights)
    heavier[:, :-1] = np.cumsum(heaviest_other[:, :0:-1], axis=1)[:, ::-1]
    return others_no_heavier / weights + heavier


def examine(sampler: Sampler, items: Columns, errors: Floats, batch_size: int) -> dict[str, Rows]:
    """One snapshot's rows of the `staleness`, `bias` and `errors` tables."""
    scheme = sampler.active_scheme
    step = sampler.steps
    size = sampler.drawable
    beta = sampler.beta
    share = items["_share"]
    even = items["_even"]
    is_reweighted = scheme.draw == "reweighted"
    if is_reweighted:
        items = {**items, "probability": items["scheme_probability"]}
    probability = normalized(items["probability"] * share)
    fresh_priority, fresh = refreshed(scheme, items, errors, step, size, batch_size)
    sizes = np.abs(errors)
    since = items["since_update"][even]
    betas = np.append(BETAS, beta)
    by_beta = weighted_estimate(
        probability, sizes, betas, batch_size, normalization(scheme), share, is_reweighted
    )
    staleness = {
        **{name: column[-1] for name, column in by_beta.items()},
        "step": step,
        "looked": len(errors),
        "rank_correlation": rank_correlation(items["priority"][even], sizes[even]),
        "total_variation": np.abs(probability - fresh).sum() / 2,
        "since_update_mean": since.mean(),
        "since_update_median": np.median(since),
        "since_update_max": since.max(),
        "never_updated": np.isnan(items["error"][even]).mean(),
    }
    pairs = {
        **items,
        "stored_error": items["error"],
        "true_error": errors,
        "fresh_priority": fresh_priority,
        "fresh_probability": fresh * (len(errors) / size / share),
    }
    pairs = {name: column[even] for name, column in pairs.items()}
    return {
        "staleness": tables.make("staleness", **staleness),
        "bias": tables.make("bias", step=step, **{k: column[:-1] for k, column in by_beta.items()}),
        "errors": tables.make("errors", **even_sample(pairs, ERROR_ROWS)),
    }
