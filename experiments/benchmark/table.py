"""The benchmark's one table: its rows, how a case's targets read them, and the file."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from experiments.benchmark.timing import Contender, race

STORED = Path(__file__).parents[1] / "results/benchmark.csv"
COLUMNS = "case measure contestant capacity batch median q25 q75 rounds unit values".split()  # noqa: SIM905
OURS = "pertools"
Row = dict[str, Any]
Rows = Iterator[Row]


def row(measure: str, contestant: str, values: Sequence[float], unit: str, **sizes: int) -> Row:
    """One contestant's values, their median and quartiles. `sizes` are `capacity` and `batch`."""
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    spread = {"median": median, "q25": low, "q75": high, "rounds": len(values), "unit": unit}
    each = " ".join(f"{value:.5g}" for value in values)
    return {"measure": measure, "contestant": contestant, **sizes, **spread, "values": each}


def timed(measure: str, tasks: Mapping[str, Contender], rounds: int, **sizes: int) -> Rows:
    """A row for each contestant, in microseconds a step, from one race."""
    for name, times in race(tasks, rounds):
        yield row(measure, name, times, "µs", **sizes)


class Target(NamedTuple):
    """A figure, and the bounds that a run checks it against. The manual shows only the figure."""

    label: str
    values: Sequence[float]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def verdict(self) -> str:
        if any(map(math.isnan, self.values)):
            return "not measured"
        if self.at_least is None and self.at_most is None:
            return ""
        low = -math.inf if self.at_least is None else self.at_least
        high = math.inf if self.at_most is None else self.at_most
        return "yes" if all(low <= value <= high for value in self.values) else "**no**"


class Medians:
    """One case's results. What was not measured is NaN."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self.rows = rows

    def __call__(self, measure: str, contestant: str, **sizes: int) -> float:
        return float(np.median(self.rounds(measure, contestant, **sizes)))

    def rounds(self, measure: str, contestant: str, **sizes: int) -> NDArray[np.float64]:
        """The value of each round, in order."""
        found = self.rows
        for column, value in {"measure": measure, "contestant": contestant, **sizes}.items():
            found = found[found[column] == value]
        if len(found) > 1:
            raise ValueError(f"{contestant} has several rows of {measure!r}: give their sizes")
        return np.array(str(found["values"].max()).split(), np.float64)

    def ratios(self, measure: str, top: str, bottom: str, *batches: int) -> list[float]:
        """`top` ÷ `bottom` at each of these batch sizes, or at the only one."""
        return [
            paired_ratio(self.rounds(measure, top, **size), self.rounds(measure, bottom, **size))
            for size in [{"batch": n} for n in batches] or [{}]
        ]


def paired_ratio(top: NDArray[np.float64], bottom: NDArray[np.float64]) -> float:
    """Round by round: on a machine with a fast and a slow state, two medians can fall in each."""
    return float(np.median(top / bottom if len(top) == len(bottom) else top / np.median(bottom)))


def merge(path: Path, case: str, rows: Iterable[Row]) -> pd.DataFrame:
    """Replace that case's rows in the file, and keep the others'. Returns the new rows."""
    new = pd.DataFrame([{"case": case, **row} for row in rows], columns=COLUMNS)
    kept = [pd.read_csv(path).query("case != @case")] if path.exists() else []
    table = pd.concat([*kept, new]).sort_values("case", kind="stable")
    path.parent.mkdir(parents=True, exist_ok=True)
    sizes = dict.fromkeys(("capacity", "batch", "rounds"), "Int64")
    table.astype(sizes).to_csv(path, index=False, float_format="%.5g")
    return new


def targets_table(targets: Iterable[tuple[str, Target]]) -> str:
    """Markdown, from each target with its case's name."""
    lines = ["| case | measure | target | measured | met |", "|---|---|---|---|---|"]
    for case, target in targets:
        bounds = (("≥", target.at_least), ("≤", target.at_most))
        wanted = ", ".join(f"{sign} {bound:.3g}" for sign, bound in bounds if bound is not None)
        shown = " / ".join("–" if math.isnan(v) else three_digits(v) for v in target.values)
        lines.append(f"| {case} | {target.label} | {wanted} | {shown} | {target.verdict} |")
    return "\n".join(lines)


def three_digits(value: float) -> str:
    return f"{value:,.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f}"
