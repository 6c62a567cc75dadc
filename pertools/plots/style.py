"""What all figures share: a colour for each scheme, axes, scales and legends."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import Formatter, MaxNLocator, NullLocator

from pertools.plots.text import distinct, plain, tick
from pertools.support.checks import suggestion

# From the colour-blind-safe palettes of Okabe and Ito, and of Paul Tol.
_COLORS = {
    "Uniform": "#555555",
    "Proportional": "#0072B2",
    "RankBased": "#D55E00",
    "DequePriority": "#009E73",
    "DictPriority": "#CC79A7",
    "LAP": "#E69F00",
    "PSER": "#56B4E9",
    "ERE": "#332288",
    "CER": "#999933",
    "ReLo": "#882255",
    "CuriousReplay": "#44AA99",
    "UniformMixing": "#661100",
    "LaBER": "#117733",
}
_SPARE_COLORS = ("#AA4499", "#DDAA33", "#000000", "#997700", "#EE6677")
DASHES: tuple[Any, ...] = ("-", (0, (4, 1.6)), (0, (1, 1.3)), (0, (5, 1.4, 1, 1.4)))
MARKERS = "os^DvPX<>*h"
GUIDE: dict[str, Any] = {"color": "#999999", "linewidth": 0.9, "zorder": 1}
INK = "#222222"
MAX_LEGEND = 14
NOISE = 1e-12  # of the largest value: smaller ones would take up most of a log axis
LegendEntry = tuple[Any, str]


def scheme_color(scheme: str) -> str:
    """The colour of a `scheme`, by its class's name. One of your own gets a fixed one too."""
    return _COLORS.get(scheme) or _SPARE_COLORS[zlib.crc32(scheme.encode()) % len(_SPARE_COLORS)]


@dataclass(frozen=True)
class Series:
    """One arm's rows, and how it is drawn. `variant` tells arms of one colour apart."""

    label: str
    color: str
    variant: int
    rows: pd.DataFrame
    width: float

    @property
    def marker(self) -> str:
        return MARKERS[self.variant % len(MARKERS)]

    @property
    def line(self) -> dict[str, Any]:
        style = {"color": self.color, "linestyle": DASHES[self.variant % len(DASHES)]}
        if self.variant >= len(DASHES):
            style |= {"marker": self.marker, "markevery": 0.12, "markersize": 4.5}
        return {**style, "linewidth": self.width}

    @property
    def point(self) -> dict[str, Any]:
        return {"color": self.color, "marker": self.marker, "linestyle": "none"}

    def plot(self, ax: Axes, x: Any, y: Any, *interval: Any) -> None:
        """Its line, or a marker where one point would not show, and a band from low to high."""
        lone: dict[str, Any] = {"marker": self.marker, "markevery": None} if len(x) == 1 else {}
        ax.plot(x, y, **self.line | lone)
        if np.isfinite(interval).any():
            ax.fill_between(x, *interval, color=self.color, alpha=0.16, linewidth=0)

    def entry(self, **style: Any) -> LegendEntry:
        """For a legend: its line, unless another style is given."""
        style = (style or self.line) | {"markevery": None}
        return Line2D([], [], **style), self.label


def require(table: Any, columns: Iterable[str], source: str) -> None:
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"this figure takes a DataFrame, {source}, not {type(table).__name__}")
    for name in columns:
        if name not in table:
            hint = suggestion(name, map(str, table.columns))
            raise ValueError(f"this figure takes {source}, with the column {name!r}: {hint}")


def colors_of(table: pd.DataFrame) -> list[str]:
    """Each row's colour: that of its scheme, or else of its table's."""
    if "scheme" in table:
        return [scheme_color(str(scheme)) for scheme in table["scheme"]]
    return [scheme_color(table.attrs.get("scheme") or "Proportional")] * len(table)


def arms(table: pd.DataFrame, by: str = "arm") -> list[Series]:
    """Split by `by`, or else by scheme. A `variant` column, if any, fixes the line styles."""
    key = next((name for name in (by, "scheme") if name in table), None)
    groups = table.groupby(key, sort=False, observed=True, dropna=False) if key else [("", table)]
    found = []
    used = Counter[str]()
    # Later lines are thinner, so that one which another covers exactly still shows.
    widths = np.linspace(2.3, 1.1, len(groups)) if len(groups) > 1 else [1.6]
    for (label, rows), width in zip(groups, widths, strict=False):
        if len(rows):
            color = colors_of(rows.iloc[:1])[0]
            variant = int(rows["variant"].iloc[0]) if "variant" in rows else used[color]
            used[color] += 1
            found.append(Series(str(label), color, variant, rows, width))
    return found


def keys_of(rows: pd.DataFrame, *others: str) -> list[str]:
    """The columns that tell runs apart, and these others."""
    return [name for name in ("arm", "scheme", "variant", "seed", *others) if name in rows]


def runs_of(rows: pd.DataFrame) -> list[pd.DataFrame]:
    return [run for _, run in rows.groupby("seed", sort=False)] if "seed" in rows else [rows]


def prepare(ax: Axes | None, x: str, y: str, size: tuple[float, float] = (7.0, 3.8)) -> Axes:
    """The given axes or new ones, labelled and styled without touching rcParams."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=size, layout="constrained").add_subplot()
    inches = np.divide(ax.bbox.size, ax.figure.dpi)
    ax.set_xlabel(plain(x, int(np.clip(17 * inches[0], 28, 60))))
    ax.set_ylabel(plain(y, max(int(14 * inches[1]), 26)))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(True, color="#888888", alpha=0.18, linewidth=0.6)
    ax.set_axisbelow(True)
    scale(ax, "xy")
    return ax


def spans_decades(values: Any, factor: float = 30) -> bool:
    """Whether the values need a log axis."""
    values = np.asarray(values, float)
    positive = values[np.isfinite(values) & (values > 0)]
    return len(positive) > 0 and positive.max() / factor > positive.min()


class _BetweenDecades(Formatter):
    """Labels a short log axis at 2 and 5, and a very short one at every tick, as at its decades."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        assert self.axis is not None
        low, high = sorted(self.axis.get_view_interval())
        is_round = round(x / 10 ** np.floor(np.log10(x)), 6) in (2, 5)
        return tick(x) if high < 3 * low or (is_round and high < 40 * low) else ""


def scale(ax: Axes, which: str, *, log: bool = False) -> None:
    """Give the axes in `which` ("x", "y" or "xy") their scale, and short tick labels."""
    for name in which:
        if log:
            ax.set(**{f"{name}scale": "log"})
        axis = getattr(ax, f"{name}axis")
        axis.set_major_formatter(tick)
        if log:
            axis.set_minor_formatter(_BetweenDecades())
        else:
            axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=3))


def count_scale(ax: Axes, which: str, largest: float) -> None:
    """Axes for counts from 0: logarithmic above 1 where they are large."""
    for name in which if largest > 30 else "":
        getattr(ax, f"set_{name}scale")("symlog", linthresh=1, linscale=0.5)
        getattr(ax, f"{name}axis").set(major_formatter=tick, minor_locator=NullLocator())


def name_rows(ax: Axes, rows: Any, labels: list[str]) -> None:
    """Labels at these heights, in place of the y axis."""
    ax.set_yticks(rows, labels, fontsize="small")
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def legend(ax: Axes, entries: Sequence[LegendEntry], most: int = MAX_LEGEND) -> None:
    """Beside the axes where the figure's layout makes room, and inside them otherwise."""
    entries = [entry for entry in entries if entry[1]]
    if len(entries) > most:
        rest = Line2D([], [], linestyle="none"), f"and {len(entries) - most + 1} more"
        entries = [*entries[: most - 1], rest]
    if not entries:
        return
    beside = getattr(ax.figure, "get_layout_engine", lambda: None)() is not None
    location: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)} if beside else {}
    lines = 3 if len(entries) <= 6 else 2 if len(entries) <= 10 else 1
    labels = distinct([label for _, label in entries], 36 if lines > 1 else 46, lines)
    handles = [handle for handle, _ in entries]
    ax.legend(handles, labels, frameon=False, fontsize="small", handlelength=2.6, **location)


def note(ax: Axes, text: str) -> None:
    """A small remark above the top right corner."""
    ax.set_title(plain(text, 70), loc="right", fontsize="small", color="#666666")


def nothing(ax: Axes, reason: str = "No data") -> Axes:
    ax.text(0.5, 0.5, reason, ha="center", va="center", color="#666666", transform=ax.transAxes)
    ax.set(xticks=[], yticks=[])
    return ax
