"""The sentences on which arms differ, and the cautions that a reader must meet before them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from pertools.plots.text import number
from pertools.study import statistics
from pertools.study.report.standings import Standings
from pertools.study.report.wording import MAX_LISTED, joined
from pertools.study.settings import counted
from pertools.study.statistics.claims import fewest_seeds
from pertools.support.bootstrap import CONFIDENCE

# An arm that wins or loses this often seems to differ, though it may have no verdict.
LEANING = 0.7
# Such an arm's mean is pointed out if it moves the other way this many times as far as its IQM.
STARK = 3
# A larger count of seeds says only that the arms are close.
MOST_ADVISED = 1000


def cautions(standings: Standings) -> Iterator[str]:
    for part in (_failures, _unfinished, _missing, _added_seeds):
        yield from part(standings)
    for find, rest in ((_reversals, "differ by task"), (_means, "have a mean that disagrees")):
        found = list(find(standings))
        yield from (sentence for _, sentence in found[:MAX_LISTED])
        if arms := dict.fromkeys(arm for arm, _ in found[MAX_LISTED:]):
            yield f"Other results that {rest}: those of {joined(arms)}."


def _failures(standings: Standings) -> Iterator[str]:
    runs = standings.runs
    failed = runs["status"] == "failed"
    if not failed.any():
        return
    counts = failed.groupby(standings.cases(runs), sort=False).agg(["sum", "size", "mean"])
    worst = counts[counts["sum"] > 0].sort_values("mean", ascending=False, kind="stable")
    parts = (
        f"{'all' if row.sum == row.size else f'{row.sum} of'} {row.size} of {row.Index}"
        for row in worst.itertuples()
    )
    yield (
        f"{failed.sum():,} of {len(runs):,} runs failed: {joined(parts)}. A verdict is given only "
        "if it holds both with the failed runs as losses and without them."
    )


def _unfinished(standings: Standings) -> Iterator[str]:
    if standings.meta["planned"] > len(standings.runs):
        yield (
            f"The study is unfinished: {len(standings.runs):,} of {standings.meta['planned']:,} "
            "runs are here. Run it again on the same folder to go on."
        )


def _shared_tasks(standings: Standings) -> list[Any]:
    return standings.pooled[standings.task].unique().tolist() if standings.task else []


def _missing(standings: Standings) -> Iterator[str]:
    shared = _shared_tasks(standings)
    if len(shared) < len(standings.tasks):
        lacking = joined(task for task in standings.tasks if task not in shared)
        yield f"Not every arm has runs on {lacking}, so results pool only {joined(shared)}."


def _added_seeds(standings: Standings) -> Iterator[str]:
    if first := standings.seeds_added_to:
        yield (
            f"Seeds were added after this folder gave verdicts on {first} seeds, so the error "
            f"rate of {1 - CONFIDENCE:.0%} no longer holds. To add seeds and keep it, "
            "set max_seeds from the start."
        )


def _leaning(row: Any) -> int:
    """1 if the arm is or seems better, −1 if worse, else 0."""
    clear = row.verdict != "unclear" or max(row.probability, 1 - row.probability) >= LEANING
    return int(np.sign(row.probability - 0.5)) * clear


def _reversals(standings: Standings) -> Iterator[tuple[str, str]]:
    """Arms that are worse on a task but not over all, or better on one and worse over all."""
    if len(standings.tasks) < 2 or standings.asks_questions:
        return
    pooled = standings.differences.set_index(["arm", "baseline"])["verdict"]
    for pair, rows in standings.differences_by_task.groupby(["arm", "baseline"], sort=False):
        overall = pooled.get(pair, "unclear")
        other, sign = ("better", 1) if overall == "worse" else ("worse", -1)
        against = rows[rows["verdict"] == other]
        verb = "is"
        if against.empty and overall != "unclear":
            # One task has fewer runs than all together, so it may reverse without a verdict.
            against = rows[(sign * rows["low"] > 0) & (sign * rows["high"] > 0)]
            verb = "may be"
        if len(against):
            tasks = joined(f"{row.task} ({_raw(standings, row)})" for row in against.itertuples())
            arm, baseline = pair
            said = f"{arm} {verb} {other} than {baseline} on {tasks}"
            yield arm, f"The result differs by task: {said}."


def _raw(standings: Standings, row: Any) -> str:
    """The two arms' scores on the row's task, such as "10 against 100"."""
    table = standings.summary_by_task
    on_task = table[table[standings.task].astype(str) == str(row.task)]
    scores = on_task.set_index("arm")[row.statistic]
    return f"{number(scores[row.arm])} against {number(scores[row.baseline])}"


def _means(standings: Standings) -> Iterator[tuple[str, str]]:
    """Arms that win most comparisons of runs but have the worse mean, or the other way round."""
    by_task = standings.differences_by_task if standings.task else pd.DataFrame()
    pools = len(standings.tasks) != 1 and not standings.asks_questions
    pooled = standings.differences.assign(task=None) if pools else by_task[:0]
    for row in itertools.chain(pooled.itertuples(), by_task.itertuples()):
        change = row.mean_difference - standings.ratio
        if _leaning(row) * change * (1 if standings.higher else -1) >= 0:
            continue
        # Without a verdict, some would disagree by chance: on one of many tasks, or by a little.
        slight = abs(change) < STARK * abs(row.difference - standings.ratio)
        if row.verdict == "unclear" and (row.task is not None or slight):
            continue
        where = "" if row.task is None else f" on {row.task}"
        yield row.arm, (
            f"{row.arm} {'beats' if row.probability > 0.5 else 'loses to'} {row.baseline} in most "
            f"runs{where}, but its mean is {_mean_change(standings, row)}."
        )  # fmt: skip


def _mean_change(standings: Standings, row: Any) -> str:
    if row.task is not None:
        return _raw(standings, row._replace(statistic="mean"))
    theirs = standings.summary.set_index("arm")["mean"][row.baseline]
    change = (row.mean_difference - 1) * theirs if standings.ratio else row.mean_difference
    way = "higher" if change > 0 else "lower"
    if standings.task or min(theirs, theirs + change) <= 0:
        return f"{number(abs(change))} {way} in {standings.scale['label']}"
    return f"{number(float(f'{100 * abs(change) / theirs:.2g}'))}% {way}"


def verdicts(standings: Standings) -> Iterator[str]:
    table = standings.differences
    if table.empty:
        yield "Nothing is compared: no arm and baseline both have a finished run."
        return
    rivals = table["baseline"].unique()
    several = table["arm"].duplicated().any()
    rival = rivals[0] if len(rivals) == 1 else "the baseline at the same grid values"
    rival = joined(rivals) if several else rival
    family = counted(standings.comparisons, "comparison")
    family += f" and {standings.looks} looks" * (standings.looks > 1)
    level = table["level"].iloc[0]
    fewest = fewest_seeds(level, len(_shared_tasks(standings)) or 1)
    short = table["seeds"] < fewest
    if short.all():
        yield (
            f"No arm can be told apart from {rival}, whatever the scores: that takes at least "
            f"{fewest} seeds with {family}."
        )
        return
    noun = "comparison" if several else "arm"
    counts = table["verdict"].value_counts()
    tally = [
        f"{counted(counts[verdict], noun)} {'is' if counts[verdict] == 1 else 'are'} {verdict}"
        for verdict in ("better", "worse")
        if verdict in counts
    ] or ["no arm is shown to be better or worse"]
    scope = " over all tasks" * (len(standings.tasks) > 1)
    yield (
        f"Compared with {rival}{scope}, {' and '.join(tally)}. The chance of any false verdict"
        f"{' would be' if standings.seeds_added_to else ' is'} at most "
        f"{1 - CONFIDENCE:.0%}, allowing for {family}. Each interval is at {CONFIDENCE:.0%} for "
        "itself alone."
    )
    yield from _clear(standings, scope)
    unclear = table[table["verdict"] == "unclear"]
    for others, rows in unclear.groupby("baseline", sort=False) if several else [(rival, unclear)]:
        arms = [f"{row.arm} at {_amount(row, standings.ratio)}" for row in rows.itertuples()]
        if arms:
            label = standings.scale["label"]
            yield f"Cannot be told apart from {others} in {label}{scope}: {joined(arms)}."
    yield from _gains_on_tasks(standings, unclear)
    if short.any():
        names = joined(table["arm"][short].unique())
        yield f"No scores could give a verdict on {names}: that takes at least {fewest} seeds."
    on_one = fewest_seeds(level)
    if scope and (standings.differences_by_task["seeds"] < on_one).any():
        yield f"A verdict on a single task takes at least {on_one} seeds, which some arms lack."
    yield from _more_seeds(standings, unclear[unclear["failed"] == 0])


def _clear(standings: Standings, scope: str) -> Iterator[str]:
    table = standings.differences
    size = (np.log(table["difference"]) if standings.ratio else table["difference"]).abs()
    clear = table.loc[size[table["verdict"] != "unclear"].nlargest(len(table)).index]
    for row in clear.head(MAX_LISTED).itertuples():
        wins = (
            f"It wins on {row.probability:.0%} of the shared seeds"
            if row.paired
            else f"A run of it wins with probability {row.probability:.2f}"
        )
        ties = ", with ties counting half" * (row.statistic == "mean")
        yield (
            f"{row.arm} is {row.verdict} than {row.baseline} in {standings.scale['label']}{scope}: "
            f"{_amount(row, standings.ratio)}. {wins}{ties}.{_caveat(standings, row)}"
        )
    if len(clear) > MAX_LISTED:
        yield f"Smaller differences: {joined(clear['arm'][MAX_LISTED:].unique())}."


def _gains_on_tasks(standings: Standings, unclear: pd.DataFrame) -> Iterator[str]:
    rows = standings.differences_by_task.merge(unclear[["arm", "baseline"]])
    gains = rows[rows["verdict"] == "better"].groupby(["arm", "baseline"], sort=False)["task"]
    for (arm, baseline), tasks in itertools.islice(gains, MAX_LISTED):
        yield f"Task by task, {arm} is better than {baseline} on {joined(tasks)}."


def _amount(row: Any, ratio: bool) -> str:
    def signed(value: float) -> str:
        return "+" * (value > 0 and not ratio) + number(value)

    ends = "too few runs" if math.isnan(row.low) else f"{signed(row.low)} to {signed(row.high)}"
    of = " in the mean" * (row.statistic == "mean")
    return f"{signed(row.difference)}{' times as much' * ratio}{of} ({ends})"


def _caveat(standings: Standings, row: Any) -> str:
    status = standings.runs.loc[standings.runs["arm"].isin([row.arm, row.baseline]), "status"]
    capped = int((status == "unconverged").sum())
    said = f" That holds with and without the {counted(row.failed, 'failed run')}." * bool(
        row.failed
    )
    return said + f" It counts {counted(capped, 'run')} that never converged." * bool(capped)


def _more_seeds(standings: Standings, unclear: pd.DataFrame) -> Iterator[str]:
    """For the arms that come nearest to a verdict, the seeds that would likely bring one."""
    runs = standings.pooled[["arm", *standings.strata, "seed", "score", "status"]]
    if standings.ratio:
        runs = runs.assign(score=np.log(runs["score"]))
    needs = []
    for row in unclear[unclear["seeds"] > 1].nsmallest(3, "p_value").itertuples():
        shift = math.log(row.difference) if standings.ratio else row.difference
        if shift:
            (seeds,) = statistics.seeds_needed(
                runs, {row.arm: row.baseline}, shift, strata=standings.strata,
                comparisons=standings.comparisons, looks=standings.looks,
            )["seeds"]  # fmt: skip
            if row.seeds < seeds <= MOST_ADVISED:
                against = f" against {row.baseline}" * (len(standings.compared[row.arm]) > 1)
                needs.append(f"{seeds} for {row.arm}{against}")
    if needs:
        yield (
            "If those differences are real and of that size, an 80% chance of a verdict takes "
            f"about this many seeds in all: {joined(needs)}."
        )
