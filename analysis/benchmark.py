"""Prints the benchmark's table as docs/performance.md shows it, or writes it into that page."""

import argparse
import re
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.benchmark.cases import targets_of
from experiments.benchmark.peers import FLOOR, NUMPY, PEERS
from experiments.benchmark.table import OURS, STORED, Medians, three_digits
from experiments.benchmark.work import BATCHES

PAGE = Path(__file__).parents[1] / "docs/performance.md"
README = PAGE.parents[1] / "README.md"
# The cases whose figures each table of the page shows.
SECTIONS = {
    "schemes": ("schemes", "own_ideas", "turnover"),
    "features": ("mix", "views", "nstep", "stacks", "colour", "objects", "text", "recorder"),
    "scale": (
        *("capacity", "growth", "memory", "startup", "actors", "actors_on_ray", "agents"),
        *("njit", "sampler", "trace_file"),
    ),
}
STYLES: dict[str, dict[str, Any]] = {
    OURS: {"color": "#0072B2", "marker": "o", "linewidth": 2.6},
    "cpprb": {"color": "#E69F00", "marker": "s"},
    "Tianshou": {"color": "#882255", "marker": "^"},
    "TorchRL": {"color": "#44AA99", "marker": "D"},
    "Flashbax": {"color": "#999933", "marker": "v"},
    NUMPY: {"color": "#555555", "linestyle": "--"},
    FLOOR: {"color": "#999999", "linestyle": ":"},
}


def times_table(table: pd.DataFrame) -> str:
    columns = {f"cycle {n}": ("peers", "cycle", n) for n in BATCHES} | {
        "add": ("peers", "add", 1),
        "agent step": ("peers", "agent step", 32),
        "frames 32": ("frames", "cycle", 32),
    }
    cells: dict[tuple[Any, ...], str] = {
        (row.case, row.measure, row.batch, row.contestant): _with_spread(row)
        for row in table.dropna(subset="batch").itertuples()
    }
    lines = [f"| µs | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    for name in STYLES:
        row = [cells.get((*column, name), "") for column in columns.values()]
        lines.append(f"| {name} | {' | '.join(row)} |")
    return "\n".join(lines)


def figures_table(table: pd.DataFrame, names: tuple[str, ...]) -> str:
    lines = ["| measure | figure |", "|---|---|"]
    for name in names:
        for _, target in targets_of(table[table.case == name]):
            if target.verdict != "not measured":
                lines.append(f"| {target.label} | {' / '.join(map(three_digits, target.values))} |")
    return "\n".join(lines)


def profile_table(table: pd.DataFrame) -> str:
    rows = table[table.case == "profile"]
    cycles = rows[rows.measure == "cycle"]
    times = cycles.pivot_table("median", ["contestant", "capacity"], "batch", sort=False)
    heads = [f"cycle {n:.0f}" for n in times.columns]
    lines = [f"| µs | capacity | {' | '.join(heads)} |", "|---" * (len(heads) + 2) + "|"]
    for (name, size), row in times.iterrows():
        cells = " | ".join(f"{time:.{1 if time < 100 else 0}f}" for time in row)
        lines.append(f"| {name} | 2^{int(size).bit_length() - 1} | {cells} |")
    return "\n".join(lines)


def _with_spread(row: Any) -> str:
    digits = 2 if row.median < 1 else 1 if row.median < 100 else 0
    return f"{row.median:.{digits}f} ({row.q25:.{digits}f}–{row.q75:.{digits}f})"


def draw(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 4.1), layout="constrained")
    panels = (
        ("peers", "batch", "batch size, at capacity 2²⁰"),
        ("capacity", "capacity", "capacity, at batch 256"),
    )
    for ax, (case, column, label) in zip(figure.subplots(1, 2), panels, strict=True):
        cycles = table[(table.case == case) & (table.measure == "cycle")]
        for name, style in STYLES.items():
            rows = cycles[cycles.contestant == name]
            if len(rows):
                ax.plot(rows[column], rows["median"], label=name, markersize=4, **style)
                band = {"color": style["color"], "alpha": 0.18, "linewidth": 0}
                ax.fill_between(rows[column], rows.q25, rows.q75, **band)
        ax.set_xscale("log", base=2)
        ax.set(yscale="log", xlabel=label, ylabel="µs for sample + update")
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(axis="y", alpha=0.25)
    handles, labels = max(
        (ax.get_legend_handles_labels() for ax in figure.axes), key=lambda e: len(e[0])
    )
    figure.legend(handles, labels, loc="outside upper center", ncols=len(STYLES), frameon=False)
    return figure


def machine_line(table: pd.DataFrame) -> str:
    """The machine of each case."""
    machines = table[table.measure == "machine"].groupby("contestant").case.agg(", ".join)
    lines = [f"{text}{f' ({names})' * (len(machines) > 1)}." for text, names in machines.items()]
    return " ".join(lines)


def parts(table: pd.DataFrame) -> dict[str, str]:
    """The text that the page holds between `<!-- NAME -->` and `<!-- end -->`."""
    return {
        "machine": machine_line(table),
        "times": times_table(table),
        **{name: figures_table(table, names) for name, names in SECTIONS.items()},
        "profile": profile_table(table),
    }


def with_leads(readme: str, table: pd.DataFrame) -> str:
    """The README, with each peer's time over ours in the second cell of its row."""
    median = Medians(table[table.case == "peers"])
    for peer in PEERS:
        leads = " / ".join(f"{lead:.1f}×" for lead in median.ratios("cycle", peer, OURS, *BATCHES))
        readme = re.sub(rf"(?m)^\| {peer} \|[^|]*", f"| {peer} | {leads} ", readme)
    return readme


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", default=STORED, help="default: the stored one")
    parser.add_argument("--write", action="store_true", help="into the page and the README")
    options = parser.parse_args()
    table = pd.read_csv(options.table)
    texts = parts(table)
    print(*texts.values(), sep="\n\n")
    if options.write:
        page = PAGE.read_text(encoding="utf-8")
        for name, text in texts.items():
            before, mark, rest = page.partition(f"<!-- {name} -->")
            page = f"{before}{mark}\n\n{text}\n\n{rest[rest.index('<!-- end -->') :]}"
        PAGE.write_text(page, encoding="utf-8")
        README.write_text(with_leads(README.read_text(encoding="utf-8"), table), encoding="utf-8")
        draw(table).savefig(PAGE.parent / "figures/benchmark.png", dpi=110)


if __name__ == "__main__":
    main()
