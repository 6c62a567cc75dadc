"""What an author takes into a paper: one LaTeX table, and a paragraph on the method."""

import math
import string
import textwrap
from collections.abc import Iterator
from typing import Any

import pandas as pd

from pertools.plots.text import number
from pertools.study.directions import which_is_better
from pertools.study.export import escaped
from pertools.study.report.draft import Draft
from pertools.study.report.standings import Standings
from pertools.study.report.wording import joined
from pertools.study.settings import counted
from pertools.support.bootstrap import CONFIDENCE, RESAMPLES

# Further arms go in another block below, so that the table fits a page's width.
ARMS_A_BLOCK = 5
LABEL_WIDTH = 16
SIGNS = {"better": "+", "worse": "-"}


def add_method(draft: Draft) -> None:
    paragraph = method(draft)
    tables = draft.folder / "tables"
    wrapped = textwrap.fill(escaped(paragraph), 100, break_long_words=False, break_on_hyphens=False)
    (tables / "method.tex").write_text(wrapped + "\n", encoding="utf-8")
    (tables / "paper.tex").write_text(paper_table(draft), encoding="utf-8")
    draft.page.section("Method")
    draft.page.text(paragraph)
    draft.page.text("For a paper, tables/method.tex has this text and tables/paper.tex a table.")


def method(standings: Standings) -> str:
    return " ".join([*_design(standings), *_estimates(standings), *_tests(standings)])


def _span(counts: pd.Series, noun: str) -> str:
    fewest = f"{counts.min():,} to " * (int(counts.min()) < int(counts.max()))
    return fewest + counted(int(counts.max()), noun)


def _design(standings: Standings) -> Iterator[str]:
    runs = standings.runs
    seeds = runs.groupby(["arm", *standings.strata], dropna=False).size()
    tasks = f" on {counted(len(standings.tasks), 'task')}" * bool(standings.task)
    arms = counted(runs["arm"].nunique(), "arm")
    yield f"We ran {arms}{tasks}, with {_span(seeds, 'seed')} each."
    if standings.looks > 1:
        yield (
            f"Seeds were added {standings.meta['seeds_a_round']} at a time, up to "
            f"{standings.meta['max_seeds']}, to undecided arms and their baselines."
        )
    if len(standings.tuning):
        points = standings.tuning.groupby(["arm", *standings.strata], dropna=False).size()
        yield (
            f"For each tuned arm{' and task' * bool(standings.task)}, we chose "
            f"{joined(standings.tuned, 99)} as the best of {_span(points, 'point')} on "
            f"{counted(len(standings.meta['tuning']['seeds']), 'seed')} that no scored run uses."
        )


def _estimates(standings: Standings) -> Iterator[str]:
    yield (
        f"Scores are interquartile means (IQM) over seeds, with {CONFIDENCE:.0%} percentile "
        f"bootstrap intervals from {RESAMPLES:,} resamples."
    )
    if len(standings.tasks) > 1:
        given = [bool(standings.meta["tasks"].get(task)) for task in standings.tasks]
        ends = ["a fixed range"] * any(given) + ["its worst and best run"] * (not all(given))
        yield (
            f"Before pooling, each task's scores were scaled from 0 to 1 by {' or '.join(ends)}, "
            "and runs are resampled and ranked within tasks."
        )
    status = standings.runs["status"]
    if capped := int((status == "unconverged").sum()):
        yield f"{capped:,} of {len(status):,} runs never converged, and count at their cap."
    if failed := int((status == "failed").sum()):
        yield (
            f"{failed:,} of {len(status):,} runs failed. An estimate counts each as its arm's "
            "worst, and a verdict had to hold both with them as losses and without them."
        )


def _tests(standings: Standings) -> Iterator[str]:
    table = standings.differences
    if table.empty:
        return
    paired = {*table["paired"], *standings.differences_by_task["paired"]}
    design = "Runs were paired by seed" if True in paired else "Runs were not paired"
    yield (
        "A verdict rests on the probability that a run of an arm beats a run of its baseline "
        f"({joined(table['baseline'].unique())}), with ties counting half. {design}"
        f"{' where both had enough seeds in common' * (len(paired) > 1)}."
    )
    yield (
        "A two-sided permutation test of the ranks and the Brunner–Munzel test"
        f"{' (for pairs, that or the sign test)' * (True in paired)} both had to reject at a level "
        f"of {number(table['level'].iloc[0])}, which is {1 - CONFIDENCE:.0%} shared among "
        f"{counted(standings.comparisons, 'comparison')}"
        f"{f' and {standings.looks} looks' * (standings.looks > 1)} (Bonferroni)."
    )
    if first := standings.seeds_added_to:
        yield f"That does not allow for an earlier look at the results of {first} seeds."


def paper_table(standings: Standings) -> str:
    """A `table` with a row for each task and a column for each arm. It needs `booktabs`."""
    baselines = list(dict.fromkeys(b for of in standings.compared.values() for b in of))
    several = any(len(of) > 1 for of in standings.compared.values())
    names = [a + b for a in ["", *string.ascii_lowercase] for b in string.ascii_lowercase]
    letters = dict(zip(baselines, names, strict=False)) if several else {}
    shown = {*baselines, *standings.compared} or set(standings.summary["arm"])
    arms = [arm for arm in standings.summary["arm"] if arm in shown]
    rows = [(label, _cells(scores, marks, letters)) for label, scores, marks in _rows(standings)]
    lines = [r"\begin{table}[t]", r"\centering\small\setlength{\tabcolsep}{3pt}"]
    lines.append(rf"\caption{{{_caption(standings, baselines, letters)}}}\smallskip")
    size = math.ceil(len(arms) / math.ceil(len(arms) / ARMS_A_BLOCK))
    for start in range(0, len(arms), size):
        block = arms[start : start + size]
        heads = (_stacked(arm + (f" ({letters[arm]})" if arm in letters else "")) for arm in block)
        lines += [rf"\begin{{tabular}}{{l{'c' * len(block)}}}", r"\toprule"]
        lines += [" & ".join(["", *heads]) + r" \\", r"\midrule"]
        for label, cells in rows:
            estimates, intervals = zip(*(cells.get(arm, ("--", "")) for arm in block), strict=True)
            lines.append(" & ".join([_stacked(label, "l"), *estimates]) + r" \\")
            lines.append(" & ".join(["", *intervals]) + r" \\[2pt]")
        lines += [r"\bottomrule", r"\end{tabular}\par\smallskip"]
    return "\n".join([*lines, r"\end{table}", ""])


def _rows(standings: Standings) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Each row's label, estimates and verdicts."""
    if not standings.task:
        yield standings.meta["score_label"], standings.summary, standings.differences
        return
    scores = standings.summary_by_task
    verdicts = standings.differences_by_task
    for task in map(str, standings.tasks):
        own = scores[scores[standings.task].astype(str) == task]
        yield task, own, verdicts[verdicts["task"].astype(str) == task]
    if len(standings.tasks) > 1:
        shared = standings.pooled[standings.task].nunique()
        which = "all tasks" if shared == len(standings.tasks) else counted(shared, "shared task")
        yield f"{which}, normalised", standings.summary, standings.differences


def _cells(
    scores: pd.DataFrame, verdicts: pd.DataFrame, letters: dict[str, str]
) -> dict[Any, tuple[str, str]]:
    """For each arm, its marked estimate and its interval."""
    with_means = (verdicts["statistic"] == "mean").any()
    clear = verdicts[verdicts["verdict"] != "unclear"]
    cells = {}
    for row in scores.itertuples():
        own = clear[clear["arm"] == row.arm].itertuples()
        marks = [SIGNS[mark.verdict] + letters.get(mark.baseline, "") for mark in own]
        marks += [r"\dagger"] * bool(row.failed or row.unconverged)
        mean = f" ({_number(row.mean)})" * bool(with_means)
        ends = rf"{{\scriptsize [{_number(row.low)}, {_number(row.high)}]}}"
        marked = _number(row.iqm) + mean + f"$^{{{' '.join(marks)}}}$" * bool(marks)
        cells[row.arm] = marked, "" if pd.isna(row.low) else ends
    return cells


def _number(value: float) -> str:
    return escaped(number(value).replace("-", "−"))


def _stacked(label: str, align: str = "c") -> str:
    lines = [escaped(line) for line in textwrap.wrap(label, LABEL_WIDTH, break_long_words=False)]
    text = r"\\ ".join(lines)
    return text if len(lines) == 1 else rf"\shortstack[{align}]{{{text}}}"


def _caption(standings: Standings, baselines: list[str], letters: dict[str, str]) -> str:
    meta = standings.meta
    better = which_is_better(meta)
    turned = len(standings.tasks) > 1 and not meta["higher_is_better"]
    parts = [
        escaped(
            f"{meta['name']}: {meta['score_label']}, as the IQM over seeds with its "
            f"{CONFIDENCE:.0%} interval; {better}{', except when normalised' * turned}."
        )
    ]
    if baselines:
        rival = baselines[0] if len(baselines) == 1 else "the arm's baseline"
        rate = "nominal " * bool(standings.seeds_added_to) + f"{1 - CONFIDENCE:.0%}"
        parts.append(
            "$+$ and $-$ mark arms that are better and worse than "
            + escaped("the baseline of that letter" if letters else rival)
            + escaped(f", with a {rate} chance at most of any false mark.")
        )
    statistics = {*standings.differences["statistic"], *standings.differences_by_task["statistic"]}
    if "mean" in statistics:
        parts.append("Where IQMs cannot tell arms apart, means are in parentheses.")
    if (standings.runs["status"] != "ok").any():
        parts.append(r"$\dagger$ marks failed or unconverged runs.")
    return " ".join(parts)
