"""The opening of a report: which arm wins, and how sure that is."""

from functools import partial

from pertools.plots import ablation
from pertools.study import statistics
from pertools.study.report.draft import MAX_ROWS, Draft, counted


def add_comparison(draft: Draft) -> None:
    page, runs = draft.page, draft.runs
    for warning in _warnings(draft):
        page.text(warning, warning=True)
    shown = draft.ranked[draft.ranked["arm"].isin(draft.chosen(MAX_ROWS))]
    page.figure(
        "comparison", "Scores",
        f"{'Higher' if draft.higher else 'Lower'} is better, and the best is on top. A point is "
        "the interquartile mean over seeds and a bar its 95% interval.",
        [partial(ablation.comparison, shown, **draft.scale)],
        height=ablation.rows_height(shown["arm"].tolist()),
    )  # fmt: skip
    draft.say_if_chosen(len(shown), "The figure shows")
    headings = {
        "arm": "arm", "iqm": "IQM", "low": "low", "high": "high", "runs": "runs",
        "failed": "failed", "unconverged": "unconverged", "ess_fraction": "ESS / N",
        "weight_mean": "mean weight",
    }  # fmt: skip
    printed = draft.ranked.reindex(columns=list(headings)).rename(columns=headings)
    unrecorded = [name for name in ("ESS / N", "mean weight") if printed[name].isna().all()]
    printed = printed.drop(columns=unrecorded)
    draft.export("summary", draft.ranked, printed)
    page.table(printed)
    failures = runs[runs["status"] == "failed"]
    if len(failures):
        page.table(
            failures[["arm", "seed"]].assign(error=failures["error"].astype(str).str[-400:]),
            "Failed runs",
        )


def _warnings(draft: Draft) -> list[str]:
    found, total, counts = [], len(draft.runs), draft.summary[["failed", "unconverged"]].sum()
    few = draft.summary[~draft.summary["enough_seeds"]]
    if len(few):
        which = "every arm has" if len(few) == len(draft.summary) else (
            f"{counted(len(few), 'arm')} {'has' if len(few) == 1 else 'have'}"
        )  # fmt: skip
        found.append(
            f"Too few seeds to conclude: {which} fewer than {statistics.ENOUGH_SEEDS} finished "
            "runs. Intervals from so few are too narrow, and a single run gives none."
        )
    if counts["failed"]:
        found.append(
            f"{counts['failed']:,} of {total:,} runs failed. Each counts as its arm's worst "
            "run, so an arm with many is worse than it looks."
        )
    if counts["unconverged"]:
        found.append(
            f"{counts['unconverged']:,} of {total:,} runs never converged. Each counts at the "
            "cap, so an arm with many is worse than it looks."
        )
    if draft.meta.get("planned", total) > total:
        found.append(
            f"The study is unfinished: {total:,} of {draft.meta['planned']:,} runs are here. "
            "Run it again on the same folder to go on."
        )
    return found


def _baselines(draft: Draft) -> dict[str, str]:
    present = set(draft.summary["arm"])
    wanted = draft.meta.get("baselines") or dict.fromkeys(present, draft.meta["baseline"])
    return {arm: other for arm, other in wanted.items() if other in present}


def add_improvement(draft: Draft) -> None:
    table = statistics.improvement(draft.runs, _baselines(draft), higher_is_better=draft.higher)
    if table.empty:
        return
    headings = {
        "arm": "arm", "baseline": "baseline", "probability": "P(better)", "low": "low",
        "high": "high", "paired": "same seed",
    }  # fmt: skip
    draft.export("improvement", table, table[list(headings)].rename(columns=headings))
    chosen = set(draft.chosen(MAX_ROWS)) & set(table["arm"])
    shown = table.set_index("arm").loc[[a for a in draft.ranked["arm"] if a in chosen]]
    draft.page.figure(
        "improvement", "Probability of improvement",
        "The chance that a run of the arm beats a run of the baseline. A bar that crosses "
        "0.5 leaves the question open.",
        [partial(ablation.improvement, shown.reset_index())],
        height=ablation.rows_height(shown.index.tolist()),
    )  # fmt: skip
