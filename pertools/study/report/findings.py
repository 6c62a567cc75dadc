"""What a study found, in plain sentences that are computed from its tables."""

from collections.abc import Iterator, Sequence

import pandas as pd

from pertools.plots.text import number
from pertools.study.report.scorecard import answers
from pertools.study.report.standings import Standings
from pertools.study.report.verdicts import cautions, verdicts
from pertools.study.report.wording import MAX_LISTED, joined, setting_text
from pertools.study.settings import counted

# Mean weights further apart than this factor are pointed out.
WEIGHT_RATIO = 1.25
STEP_SIZES = ("step_size", "learning_rate", "lr")
# These workloads divide each step by the gradient's running size, as Adam does.
ADAPTIVE = {"dqn", "sb3"}


def findings(standings: Standings) -> list[str]:
    judged = (answers,) if standings.asks_questions else (verdicts, _scale)
    parts = (cautions, *judged, _settings, _weights, _tuning, _tuning_effort)
    return [sentence for part in parts for sentence in part(standings)]


def _scale(standings: Standings) -> Iterator[str]:
    if not standings.task:
        return
    given = {task: ends for task, ends in standings.meta["tasks"].items() if ends}
    said = f"Scores are normalised within each {standings.task} before they are pooled."
    if unranged := [task for task in standings.tasks if task not in given]:
        said += (
            f" No range is given for {joined(unranged)}, so there the worst run counts as 0 and "
            "the best run as 1."
        )
    if turned := [
        t for t in standings.tasks if t in given and given[t][0] != standings.ranges[t][0]
    ]:
        said += (
            f" Lower is better but the range of {joined(turned)} rises, so the report takes "
            "1 − normalized there."
        )
    yield said


def _named(names: Sequence[str], noun: str) -> str:
    """The names, or where they are long and a `noun` is given, only how many."""
    text = joined(names, 5)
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
        f"The arms differ in {joined(settings, len(settings))}."
        + " A difference in score may come from any of these." * (len(settings) > 1)
    )


def _weights(standings: Standings) -> Iterator[str]:
    runs = standings.runs.dropna(subset=["weight_mean"])
    means = runs["weight_mean"].groupby([standings.rivals(runs)[0], runs["arm"]], sort=False).mean()
    rivals = [group.droplevel(0) for _, group in means[means > 0].groupby(level=0)]
    weights = max(rivals, key=lambda group: group.max() / group.min(), default=None)
    if weights is None or weights.max() <= WEIGHT_RATIO * weights.min():
        return
    spread = (
        f"Mean weights range from {number(weights.min())} ({weights.idxmin()}) to "
        f"{number(weights.max())} ({weights.idxmax()})."
    )
    if set(standings.workloads.values()) <= ADAPTIVE:
        yield (
            f"{spread} Adam and RMSprop cancel a constant factor, so that matters only as it "
            "changes during a run, or through their ε and any clipping of the gradient."
        )
        return
    arms = set(weights.index)
    names = [name for name in STEP_SIZES if name in standings.tuned]
    if not arms <= {arm for name in names for arm in standings.tried(name)["arm"]}:
        remedy = "Compare each arm at its own best step size, with [tune]."
    elif arms & {arm for name in names for arm in _at_edge(standings, name)["arm"]}:
        remedy = "Tuning does not rule that out, since a step size is at the edge of those tried."
    else:
        remedy = "Each arm's step size was tuned, which allows for that."
    yield (
        f"{spread} Under plain gradient descent that scales the step by up to "
        f"{weights.max() / weights.min():.1f} times; Adam would cancel a constant factor. {remedy}"
    )


def _at_edge(standings: Standings, name: str) -> pd.DataFrame:
    """The chosen points at which this setting is the smallest or largest that was tried."""
    tried = standings.tried(name)
    sizes = pd.to_numeric(tried[name], errors="coerce")
    if sizes.dtype.kind not in "fiu":
        return tried.iloc[:0]
    among = sizes.groupby(standings.cases(tried))
    edge = sizes.eq(among.transform("min")) | sizes.eq(among.transform("max"))
    return tried[tried["chosen"] & edge]


def _tuning(standings: Standings) -> Iterator[str]:
    if standings.tuning.empty:
        return
    seeds = counted(len(standings.meta["tuning"]["seeds"]), "seed")
    for name in standings.tuned:
        tried = standings.tried(name)
        chosen = tried[tried["chosen"]]
        if chosen.empty:
            continue
        values = _by_value(chosen, name, standings.cases(chosen), "case")
        untuned = standings.runs["arm"][~standings.runs["arm"].isin(chosen["arm"])].unique()
        lacking = f" It was not tuned for {_named(untuned, 'arm')}." * bool(len(untuned))
        yield f"Tuned on {seeds} that no scored run uses, {name} is {values}.{lacking}"
        if len(edge := _at_edge(standings, name)):
            yield (
                f"The tuned {name} is at the edge of those tried, so a better one may lie beyond: "
                f"{_by_value(edge, name, standings.cases(edge))}."
            )
    chosen = standings.tuning[standings.tuning["chosen"]]
    troubled = chosen[chosen["failed"] + chosen["unconverged"] > 0]
    if len(troubled):
        cases = joined(standings.cases(troubled))
        yield f"Every tuning point of {cases} had a failed or unconverged run."


def _tuning_effort(standings: Standings) -> Iterator[str]:
    if standings.tuning.empty:
        return
    runs = standings.tuning.groupby("arm", sort=False)["runs"].sum().reset_index()
    if runs["runs"].nunique() > 1:
        yield (
            f"The arms had different numbers of tuning runs ({_by_value(runs, 'runs', runs['arm'])}"
            "), which favours those with more. Ranges with `points` give each arm the same number."
        )
