"""Figures with a point, or a share of a curve, for each item."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from pertools.plots import sources, style
from pertools.plots.curves import draw_lines
from pertools.plots.sources import Source

MAX_POINTS = 3000


def _scatter(ax: Axes, arm: style.Series, x: Any, y: Any) -> None:
    stride = len(x) // MAX_POINTS + 1
    alpha = float(np.clip(12 / np.sqrt(len(x[::stride]) + 1), 0.25, 0.8))
    ax.plot(
        x[::stride], y[::stride], **arm.point,
        markersize=3.5, markeredgewidth=0, alpha=alpha, rasterized=True,
    )  # fmt: skip


def expected_vs_observed(items: Source, ax: Axes | None = None) -> Axes:
    """Each followed item's draws against the sum of its probabilities, in a Poisson band."""
    items = sources.table(items, "items", ["expected", "observed"])
    ax = style.prepare(ax, "expected draws", "observed draws")
    if items.empty:
        return style.nothing(ax)
    arms = style.arms(items)
    from scipy.stats import poisson  # It takes a second, which other figures need not wait for.

    largest = max(items["expected"].max(), items["observed"].max(), 1) * 1.15
    means = np.geomspace(0.01, largest, 300)
    shade: dict[str, Any] = {"color": "#888888", "alpha": 0.16, "linewidth": 0}
    ax.fill_between(means, *poisson.interval(0.95, means), **shade)
    ax.plot(means, means, **style.GUIDE)
    for arm in arms:
        _scatter(ax, arm, arm.rows["expected"].to_numpy(), arm.rows["observed"].to_numpy())
    smallest = min(items["expected"].min(), items["observed"].min())
    if smallest >= 1:
        style.scale(ax, "xy", log=largest > 30 * smallest)
    else:
        style.count_scale(ax, "xy", largest)
    limits = 0.8 * smallest if smallest >= 1 else -0.02 * min(largest, 10), largest
    ax.set(xlim=limits, ylim=limits)
    entries = [arm.entry(**arm.point) for arm in arms]
    style.legend(ax, [*entries, (Patch(**shade), "95% by chance")])
    return ax


def stored_vs_true(errors: Source, ax: Axes | None = None) -> Axes:
    """Each item's stored priority against the one that its true error would give it."""
    errors = sources.table(errors, "errors", ["priority", "fresh_priority"])
    ax = style.prepare(ax, "priority from the true error", "stored priority")
    if errors.empty:
        return style.nothing(ax)
    values = errors[["fresh_priority", "priority"]].to_numpy(float)
    log = style.spans_decades(values)
    # A log axis has no 0, so zeros stand on a marked line below the rest.
    floor = values[values > style.NOISE * np.quantile(values, 0.9)].min() / 3 if log else 0.0
    arms = style.arms(errors)
    for arm in arms:
        _scatter(ax, arm, *np.maximum(arm.rows[["fresh_priority", "priority"]].to_numpy().T, floor))
    low, high = max(values.min(), floor), values.max()
    margin = 0.04 * (high - low) or 0.1 * high or 0.1
    limits = (low / 1.6, high * 1.6) if log else (low - margin, high + margin)
    ax.plot(limits, limits, **style.GUIDE)
    style.scale(ax, "xy", log=log)
    for column, line in zip(values.T, (ax.axvline, ax.axhline), strict=True):
        if log and (column < floor).any():
            line(floor, **style.GUIDE, linestyle=":")
            style.note(ax, "dotted line: ≈ 0")
    ax.set(xlim=limits, ylim=limits)
    style.legend(ax, [arm.entry(**arm.point) for arm in arms])
    return ax


def lorenz_curve(lorenz: Source, ax: Axes | None = None, *, column: str = "replays") -> Axes:
    """The share of a `column`, "replays" or "probability", that the least favoured items hold."""
    lorenz = sources.table(lorenz, "lorenz", ["items", column])
    ax = style.prepare(ax, "share of items, least favoured first", f"share of {column}")
    if draw_lines(ax, lorenz, "items", column, log_x=False, log_y=False):
        ax.plot([0, 1], [0, 1], **style.GUIDE)
        ax.set(xlim=(0, 1), ylim=(0, 1.01))
    return ax


def _staircases(ax: Axes, steps: list[tuple[style.Series, Any, Any]]) -> Axes:
    if not steps:
        return style.nothing(ax)
    largest = max(max(x[-1] for _, x, _ in steps), 1)
    for arm, x, y in steps:
        ax.plot(np.append(0, x), np.append(0, y), drawstyle="steps-post", **arm.line)
    style.count_scale(ax, "x", largest)
    ax.set(xlim=(-0.02 * min(largest, 5), largest * 1.05), ylim=(0, 1.03))
    style.legend(ax, [arm.entry() for arm, _, _ in steps])
    return ax


def time_to_first_replay(items: Source, ax: Axes | None = None) -> Axes:
    """The share of items replayed within so many sample calls of being added.

    An item that is still stored and waiting counts only for as long as it has waited
    (Kaplan–Meier). One that was evicted unseen counts as never replayed.
    """
    items = sources.table(items, "items", ["first_replay", "lifetime", "stored"])
    ax = style.prepare(ax, "sample calls since the item was added", "share replayed at least once")
    steps = []
    for arm in style.arms(items):
        first, lifetime = arm.rows["first_replay"], arm.rows["lifetime"]
        watched = np.sort(first.fillna(lifetime.astype(float).where(arm.rows["stored"], np.inf)))
        times, replayed = np.unique(first.dropna(), return_counts=True)
        waiting = len(watched) - np.searchsorted(watched, times)
        shares = np.append(0, 1 - np.cumprod(1 - replayed / waiting))
        end = times[-1] if shares[-1] == 1 else max(lifetime.max(), times.max(initial=0))
        steps.append((arm, np.append(times, end), np.append(shares[1:], shares[-1])))
    return _staircases(ax, steps)


def replays_by_eviction(items: Source, ax: Axes | None = None) -> Axes:
    """The distribution of replays over a whole life; so far, if nothing was evicted yet."""
    return _over_lives(items, ax, "observed", "replays")


def lifetimes(items: Source, ax: Axes | None = None) -> Axes:
    """The distribution of the sample calls for which evicted or removed items were stored."""
    return _over_lives(items, ax, "lifetime", "sample calls stored")


def _over_lives(items: Source, ax: Axes | None, column: str, name: str) -> Axes:
    items = sources.table(items, "items", [column, "stored"])
    evicted = items[~items["stored"].astype(bool)]
    label = f"{name} by the time of eviction" if len(evicted) else f"{name} so far (none evicted)"
    ax = style.prepare(ax, label, "cumulative share of items")
    steps = []
    for arm in style.arms(evicted if len(evicted) else items):
        values, counts = np.unique(arm.rows[column], return_counts=True)
        steps.append((arm, values, np.cumsum(counts) / counts.sum()))
    return _staircases(ax, steps)
