"""Turns the benchmark's table into the documented tables and figure."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

PEERS = ["cpprb", "Tianshou", "TorchRL", "Flashbax"]
OURS, NUMPY, FLOOR = "pertools", "NumPy uniform", "bare gather"
PUBLISHED = ["LAP", "PSER", "ERE", "CER", "ReLo", "CuriousReplay", "UniformMixing"]
RANKED = ["RankBased", "RankBased, mostly equal", "RankBased, sorted"]
BATCHES = (32, 256, 4096)
STYLES: dict[str, dict[str, Any]] = {
    OURS: {"color": "#0072B2", "marker": "o", "linewidth": 2.6},
    "cpprb": {"color": "#E69F00", "marker": "s"},
    "Tianshou": {"color": "#882255", "marker": "^"},
    "TorchRL": {"color": "#44AA99", "marker": "D"},
    "Flashbax": {"color": "#999933", "marker": "v"},
    NUMPY: {"color": "#555555", "linestyle": "--"},
    FLOOR: {"color": "#999999", "linestyle": ":"},
}
Target = tuple[str, str, float, list[float]]  # measure, "≥" or "≤", bound, what was measured


def medians(table: pd.DataFrame, case: str, measure: str, batch: int | None = None) -> pd.Series:
    rows = table[(table.case == case) & (table.measure == measure)]
    return (rows if batch is None else rows[rows.batch == batch]).set_index("contestant")["median"]


def targets(table: pd.DataFrame) -> Iterator[Target]:
    def lead(measure: str, batch: int, rivals: list[str]) -> float:
        times = medians(table, "peers", measure, batch)
        return times.reindex(rivals).min() / times[OURS]

    def cost(
        case: str, name: str, base: str, batches: Any = BATCHES, measure: str = "cycle"
    ) -> Any:
        return [(t := medians(table, case, measure, n))[name] / t[base] for n in batches]

    cases, sizes = set(table.case), "32 / 256 / 4096"
    if "peers" in cases:
        leads = [lead("cycle", n, PEERS) for n in BATCHES]
        yield "fastest peer ÷ pertools, cycle of 32 / 256", "≥", 10, leads[:2]
        yield "fastest peer ÷ pertools, cycle of 4096", "≥", 3, leads[2:]
        yield "cpprb ÷ pertools, cycle of 4096", "≥", 10, [lead("cycle", 4096, ["cpprb"])]
        over_numpy = [lead("cycle", n, [NUMPY]) for n in BATCHES]
        yield f"NumPy uniform sampling ÷ pertools, cycle of {sizes}", "≥", 1, over_numpy
        yield "fastest peer ÷ pertools, `add`", "≥", 15, [lead("add", 1, PEERS)]
        yield "fastest peer ÷ pertools, agent step", "≥", 10, [lead("agent step", 32, PEERS)]
    if "schemes" in cases:
        for name in ("DequePriority", "DictPriority", *RANKED, *PUBLISHED):
            bound = 1.5 if name.endswith("Priority") else 3
            yield (
                f"{name} ÷ Proportional, {sizes}",
                "≤",
                bound,
                cost("schemes", name, "Proportional"),
            )
        evicting = cost("schemes", "DictPriority", "Proportional", BATCHES[:2], "agent step")
        yield "DictPriority ÷ Proportional, add + cycle of 32 / 256", "≤", 1.5, evicting
        whole, first = (
            cost("schemes", n, "Proportional") for n in ("LaBER", "LaBER's first batch")
        )
        rest = [a - b for a, b in zip(whole, first, strict=True)]
        yield f"LaBER less its first batch ÷ Proportional, {sizes}", "≤", 3, rest
    if "growth" in cases:
        yield f"capacity 2^24 ÷ 2^20, {sizes}", "≤", 2.5, cost("growth", "2^24", "2^20")
    if "frames" in cases:
        yield "frames ÷ bare gather, 32", "≤", 1.3, cost("frames", OURS, FLOOR, [32])
    if "recorder" in cases:
        recorded = cost("recorder", "Recorder", "Proportional", [256])
        yield "with a Recorder ÷ without, 256", "≤", 1.25, recorded
    if "memory" in cases:
        memory = medians(table, "memory", "beside the items")
        plain = memory.drop("RankBased")
        yield f"bytes a slot, {' / '.join(plain.index)}", "≤", 64, plain.tolist()
        yield "bytes a slot, RankBased", "≤", 128, [memory["RankBased"]]
    if "startup" in cases:
        for measure, bound in (("warm cache", 1.5), ("first compile", 10)):
            seconds = medians(table, "startup", measure).tolist()
            yield f"seconds from import to first update, {measure}", "≤", bound, seconds


def targets_table(table: pd.DataFrame) -> str:
    lines = ["| measure | target | measured | met |", "|---|---|---|---|"]
    for measure, relation, bound, values in targets(table):
        met = all(value >= bound if relation == "≥" else value <= bound for value in values)
        verdict = "absent" if pd.isna(values).any() else "yes" if met else "**no**"
        shown = " / ".join(f"{value:.{1 if value >= 10 else 2}f}" for value in values)
        lines.append(f"| {measure} | {relation} {bound:g} | {shown} | {verdict} |")
    return "\n".join(lines)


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
    absent = set(table[table.case == "absent"].contestant)
    lines = [f"| µs | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    for name in STYLES:
        blank = "absent" if name in absent else ""
        row = [cells.get((*column, name), blank) for column in columns.values()]
        lines.append(f"| {name} | {' | '.join(row)} |")
    return "\n".join(lines)


def profile_table(table: pd.DataFrame) -> str:
    rows = table[table.case == "profile"]
    times = rows.pivot_table("median", "contestant", ["capacity", "measure"], sort=False)
    heads = [f"{measure}, 2^{int(size).bit_length() - 1}" for size, measure in times.columns]
    lines = [f"| µs, batch 256 | {' | '.join(heads)} |", "|---" * (len(heads) + 1) + "|"]
    for name, row in times.iterrows():
        lines.append(f"| {name} | {' | '.join('' if pd.isna(t) else f'{t:.1f}' for t in row)} |")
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", default="experiments/results/benchmark.csv")
    parser.add_argument("--figure", type=Path, default=Path("docs/figures/benchmark.png"))
    options = parser.parse_args()
    table = pd.read_csv(options.table)
    print(*table[table.case == "machine"].contestant, times_table(table), sep="\n\n")
    print(f"\n{targets_table(table)}")
    if "profile" in set(table.case):
        print(f"\n{profile_table(table)}")
    if {"peers", "capacity"} & set(table.case):
        options.figure.parent.mkdir(parents=True, exist_ok=True)
        draw(table).savefig(options.figure, dpi=110)


if __name__ == "__main__":
    main()
