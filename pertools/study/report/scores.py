"""The opening of a report: what the study found, which arm wins, and on which tasks."""

from functools import partial

import pandas as pd

from pertools.plots import ablation, tasks
from pertools.study import statistics
from pertools.study.directions import which_is_better
from pertools.study.report import scorecard
from pertools.study.report.draft import MAX_LINES, MAX_ROWS, MAX_TASKS, Draft
from pertools.study.report.findings import findings
from pertools.study.report.wording import setting_text
from pertools.study.settings import counted

SCORES = "iqm", "low", "high", "runs", "failed", "unconverged"


def add_findings(draft: Draft) -> None:
    page = draft.page
    page.section("Findings")
    for sentence in findings(draft):
        page.text(sentence)
    for warning in _warnings(draft):
        page.text(warning, warning=True)


def add_differences(draft: Draft) -> None:
    page = draft.page
    page.section("Differences")
    if len(table := draft.differences):
        columns = "arm", "baseline", "verdict", "probability", "difference", "low", "high"
        heading = "ratio" if draft.ratio else "difference"
        printed = draft.export(
            "differences", table, *columns, "statistic", difference=heading, statistic="of the"
        )
        if draft.asks_questions:
            printed = scorecard.rows(draft)
        page.table(
            printed, "Against the baseline",
            "A verdict rests on the probability that a run of the arm wins, and allows for all "
            "comparisons. Each 95% interval is for its row alone.",
        )  # fmt: skip
    if len(draft.differing.columns) > 1 + len(draft.strata):
        shown = draft.differing.map(lambda value: "–" if value != value else setting_text(value))
        draft.export("settings", draft.differing, printed=shown)
        page.table(shown, "Settings that differ", "Defaults are included.")


def add_comparison(draft: Draft) -> None:
    page, runs = draft.page, draft.runs
    page.section("Comparison")
    shown = draft.ranked[draft.ranked["arm"].isin(draft.chosen(MAX_ROWS))]
    page.figure(
        "comparison", "Scores",
        f"{'Higher' if draft.higher else 'Lower'} is better, and the best is on top. A point is "
        f"the interquartile mean over seeds{' and tasks' * bool(draft.task)} and a bar its 95% "
        "interval.",
        [partial(ablation.comparison, shown, **draft.scale)],
        height=ablation.rows_height(shown["arm"].tolist()),
    )  # fmt: skip
    draft.say_if_chosen(len(shown), "The figure shows")
    means = {"ess_fraction": "ESS / N", "weight_mean": "mean weight"}
    recorded = draft.ranked.filter(means).dropna(axis=1, how="all")
    page.table(draft.export("summary", draft.ranked, "arm", *SCORES, *recorded, **means))
    failures = runs.loc[runs["status"] == "failed", ["arm", *draft.strata, "seed", "error"]]
    if len(failures):
        page.table(failures.assign(error=failures["error"].astype(str).str[-400:]), "Failed runs")


def _warnings(draft: Draft) -> list[str]:
    found, total, counts = [], len(draft.runs), draft.summary[["failed", "unconverged"]].sum()
    few = draft.summary[~draft.summary["enough_seeds"]]
    if len(few):
        which = "every arm has" if len(few) == len(draft.summary) else (
            f"{counted(len(few), 'arm')} {'has' if len(few) == 1 else 'have'}"
        )  # fmt: skip
        found.append(
            f"Too few seeds to conclude from the figures: {which} fewer than "
            f"{statistics.ENOUGH_SEEDS} finished runs. Bootstrap intervals from so few are too "
            "narrow, and a single run gives none. The verdicts allow for the number of seeds."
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
    return found


def add_improvement(draft: Draft) -> None:
    table = statistics.improvement(
        draft.pooled, draft.baselines, strata=draft.strata, higher_is_better=draft.higher
    )
    if table.empty:
        return
    columns = "arm", "baseline", "probability", "low", "high", "paired"
    draft.export("improvement", table, *columns, probability="P(better)", paired="same seed")
    chosen = set(draft.chosen(MAX_ROWS)) & set(table["arm"])
    shown = table.set_index("arm").loc[[a for a in draft.ranked["arm"] if a in chosen]]
    draft.page.figure(
        "improvement", "Probability of improvement",
        "The chance that a run of the arm beats a run of the baseline. Each bar is a 95% "
        "interval on its own: with few seeds or many arms, some miss 0.5 by chance.",
        [partial(ablation.improvement, shown.reset_index())],
        height=ablation.rows_height(shown.index.tolist()),
    )  # fmt: skip


def add_tasks(draft: Draft) -> None:
    if not draft.task:
        return
    arms = draft.chosen(MAX_LINES, finished=True)
    profile = statistics.performance_profile(
        draft.pooled[draft.pooled["arm"].isin(arms)], strata=draft.strata, resamples=500
    )
    draft.export("profile", profile)
    draft.page.figure(
        "performance_profile", "Performance profile",
        "The share of an arm's runs, on all tasks, that score above each threshold, with 95% "
        "bands. An arm whose line lies above another's everywhere is the better by any measure.",
        [partial(tasks.performance_profile, draft.styled(profile))], height=3.6,
    )  # fmt: skip
    draft.say_if_chosen(len(arms), "The figure shows")

    draft.page.section("Tasks")
    keys = [draft.task, "arm"]
    table = draft.summary_by_task
    table = table.sort_values(draft.task, key=lambda t: pd.factorize(t)[0], kind="stable")
    arms = draft.chosen(20)
    # Long names take most of half a page.
    columns = 2 if max(map(len, arms)) <= 20 and len(draft.tasks) > 1 else 1
    draw = partial(ablation.comparison, **draft.raw_scale)
    draft.page.figure(
        "tasks", "Each task's own scores",
        f"These scores are not normalised, and {which_is_better(draft.meta)}."
        + f" Figures show the first {MAX_TASKS} tasks." * (len(draft.tasks) > MAX_TASKS),
        draft.task_panels(table[table["arm"].isin(arms)], draw),
        columns=columns, height=0.2 + ablation.rows_height(arms),
    )  # fmt: skip
    draft.say_if_chosen(len(arms), "The figure shows")
    draft.page.table(draft.export("tasks", table, *keys, *SCORES))
