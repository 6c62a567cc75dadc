"""What a study found, in plain sentences that are computed from its tables."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pertools.plots.text import level, number
from pertools.study.report.standings import Standings
from pertools.study.settings import counted
from pertools.support.bootstrap import CONFIDENCE

MAX_LISTED = 6
# Mean weights further apart than this factor are pointed out.
WEIGHT_RATIO = 1.25
STEP_SIZES = ("step_size", "learning_rate", "lr")


def findings(standings: Standings) -> list[str]:
    parts = (_differences, _scale, _settings, _weights, _tuning)
    return [sentence for part in parts for sentence in part(standings)]


def setting_text(value: Any) -> str:
    return str(value) if isinstance(value, list | dict) else level(value)


def _listed(words: Iterable[object], most: int = MAX_LISTED) -> str:
    texts = [str(word) for word in words]
    if len(texts) > most:
        texts[most - 1 :] = [f"{len(texts) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def _differences(standings: Standings) -> Iterator[str]:
    table = standings.differences
    if table.empty:
        yield "Nothing is compared: no arm and baseline both have a finished run."
        return
    rivals = table["baseline"].unique()
    rival = rivals[0] if len(rivals) == 1 else "the baseline at the same grid values"
    comparisons = counted(len(table), "comparison")
    if np.isinf(table["high"]).all():
        yield (
            f"No arm can be told apart from {rival}, whatever the scores: that takes at least "
            f"{_seeds_needed(len(table), len(standings.tasks) or 1)} seeds with {comparisons}."
        )
        return
    counts = table["verdict"].value_counts()
    verdicts = [
        f"{counted(counts[verdict], 'arm')} {'is' if counts[verdict] == 1 else 'are'} {verdict}"
        for verdict in ("better", "worse")
        if verdict in counts
    ] or ["no arm is shown to be better or worse"]
    yield (
        f"Compared with {rival}, {' and '.join(verdicts)}. The intervals allow for {comparisons}: "
        f"together they hold with {CONFIDENCE:.0%} confidence."
    )
    size = (np.log(table["difference"]) if standings.ratio else table["difference"]).abs()
    clear = table.loc[size[table["verdict"] != "unclear"].nlargest(len(table)).index]
    for row in clear.head(MAX_LISTED).itertuples():
        yield (
            f"{row.arm} is {row.verdict} than {row.baseline} in {standings.scale['label']}: "
            f"{_amount(row, standings.ratio)}.{_caveat(standings, row.arm, row.baseline)}"
        )
    if len(clear) > MAX_LISTED:
        yield f"Smaller differences: {_listed(clear['arm'][MAX_LISTED:])}."
    unclear = table[table["verdict"] == "unclear"]
    if len(unclear):
        arms = (f"{row.arm} at {_amount(row, standings.ratio)}" for row in unclear.itertuples())
        yield f"Cannot be told apart from {rival} in {standings.scale['label']}: {_listed(arms)}."


def _seeds_needed(comparisons: int, tasks: int) -> int:
    """The fewest with which winning every pair of runs is too unlikely to be chance."""
    orders = 2 * comparisons / (1 - CONFIDENCE)
    return next(n for n in range(1, 100) if math.comb(2 * n, n) ** tasks >= orders)


def _amount(row: Any, ratio: bool) -> str:
    def signed(value: float) -> str:
        return "+" * (value > 0 and not ratio) + number(value)

    ends = f"{signed(row.low)} to {signed(row.high)}" if row.high < math.inf else "too few runs"
    return f"{signed(row.difference)}{' times as much' * ratio} ({ends})"


def _caveat(standings: Standings, *arms: str) -> str:
    status = standings.runs.loc[standings.runs["arm"].isin(arms), "status"]
    bad = int((status != "ok").sum())
    return f" That rests on {counted(bad, 'run')} that failed or never converged." * bool(bad)


def _scale(standings: Standings) -> Iterator[str]:
    if not standings.task:
        return
    given = {task: ends for task, ends in standings.meta["tasks"].items() if ends}
    said = f"Scores are normalised within each {standings.task} before they are pooled."
    if unranged := [task for task in standings.tasks if task not in given]:
        said += (
            f" No range is given for {_listed(unranged)}, so there the worst run counts as 0 and "
            "the best run as 1."
        )
    if turned := [
        t for t in standings.tasks if t in given and given[t][0] != standings.ranges[t][0]
    ]:
        said += (
            f" Lower is better but the range of {_listed(turned)} rises, so the report takes "
            "1 − normalized there."
        )
    yield said


def _named(names: Sequence[str], noun: str) -> str:
    """The names, or where they are long and a `noun` is given, only how many."""
    text = _listed(names, 5)
    return counted(len(names), noun) if noun and len(names) > 1 and len(text) > 90 else text


def _by_value(table: pd.DataFrame, name: str, labels: pd.Series, noun: str = "") -> str:
    """Such as "0 for a and b; 0.4 for c". A `noun` for the rows asks for a brief form."""
    has = table[name].map(lambda value: value == value)
    values = table[name][has].map(setting_text)
    groups = {value: arms.unique() for value, arms in labels[has].groupby(values, sort=False)}
    parts = {value: f"{value} for {_named(arms, noun)}" for value, arms in groups.items()}
    if len(parts) > MAX_LISTED:
        return f"one of {len(parts)} values"
    usual = max(groups, key=lambda value: len(groups[value]))
    if noun == "arm" and has.all() and len(groups) > 1 and len(groups[usual]) > 1:
        del parts[usual]
        parts[usual] = f"else {usual}"
    return "; ".join(parts.values())


def _settings(standings: Standings) -> Iterator[str]:
    table = standings.differing
    names = table.columns.drop(["arm", *standings.strata])
    if not len(names):
        return
    # The scheme and what the study varies on purpose need no spelling out.
    meant = ["scheme", *standings.factors, *standings.tuned]
    families = table["arm"].map(standings.runs.groupby("arm")["name"].first())
    spelt = []
    for name in names.drop(meant, errors="ignore"):
        # The grid's values only lengthen a label, unless the setting follows them.
        by_name = table[name].map(setting_text).groupby(families).nunique().max() == 1
        spelt.append(
            f"{name} ({_by_value(table, name, families if by_name else table['arm'], 'arm')})"
        )
    settings = [*(name for name in names if name in meant), *spelt]
    yield (
        f"The arms differ in {_listed(settings, len(settings))}."
        + " A difference in score may come from any of these." * (len(settings) > 1)
    )


def _weights(standings: Standings) -> Iterator[str]:
    runs = standings.runs.dropna(subset=["weight_mean"])
    means = runs["weight_mean"].groupby([standings.rivals(runs)[0], runs["arm"]], sort=False).mean()
    rivals = [group.droplevel(0) for _, group in means[means > 0].groupby(level=0)]
    weights = max(rivals, key=lambda group: group.max() / group.min(), default=None)
    if weights is None or weights.max() <= WEIGHT_RATIO * weights.min():
        return
    tuned = [standings.tried(name) for name in STEP_SIZES if name in standings.tuned]
    remedy = (
        "Each arm's step size was tuned, which allows for that."
        if set(weights.index) <= {arm for tried in tuned for arm in tried["arm"]}
        else "Compare each arm at its own best step size, with [tune]."
    )
    yield (
        f"Mean weights range from {number(weights.min())} ({weights.idxmin()}) to "
        f"{number(weights.max())} ({weights.idxmax()}). Weights scale the gradient, so that can "
        f"act as a step size up to {weights.max() / weights.min():.1f} times as large. {remedy}"
    )


def _tuning(standings: Standings) -> Iterator[str]:
    if standings.tuning.empty:
        return

    def cases(rows: pd.DataFrame) -> pd.Series:
        return rows["arm"] + (" on " + rows[standings.task].astype(str) if standings.task else "")

    seeds = counted(len(standings.meta["tuning"]["seeds"]), "seed")
    for name in standings.tuned:
        tried = standings.tried(name)
        chosen = tried[tried["chosen"]]
        if chosen.empty:
            continue
        values = _by_value(chosen, name, cases(chosen), "case")
        untuned = standings.runs["arm"][~standings.runs["arm"].isin(chosen["arm"])].unique()
        lacking = f" It was not tuned for {_named(untuned, 'arm')}." * bool(len(untuned))
        yield f"Tuned on {seeds} that no scored run uses, {name} is {values}.{lacking}"
        sizes = pd.to_numeric(tried[name], errors="coerce")
        if sizes.dtype.kind not in "fiu":
            continue
        among = sizes.groupby(cases(tried))
        edge = tried["chosen"] & (
            sizes.eq(among.transform("min")) | sizes.eq(among.transform("max"))
        )
        if edge.any():
            yield (
                f"The tuned {name} is at the edge of its grid, so a better one may lie beyond: "
                f"{_by_value(tried[edge], name, cases(tried[edge]))}."
            )
    chosen = standings.tuning[standings.tuning["chosen"]]
    troubled = chosen[chosen["failed"] + chosen["unconverged"] > 0]
    if len(troubled):
        yield f"Every tuning point of {_listed(cases(troubled))} had a failed or unconverged run."
