"""The checks, what speaks against them, and the outcome for a program, terminal or notebook."""

import base64
import html
import io
import textwrap
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from pertools.auditing.oracle import Floats
from pertools.schemes import Scheme

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDTH = 100
_MARKS = {"passed": "ok", "failed": "FAIL", "skipped": "skip"}
# In the order of the report: a fault of an earlier one often shows in the later ones too.
CHECKS = {
    "calls": "every call returned, with sensible values",
    "contents": "nothing evicted or never added came back",
    "reachable": "every item that should be drawn is, and no other",
    "draws": "draws fit the sampling distribution",
    "batches": "batches are of the claimed kind and independent of each other",
    "weights": "weights follow from the probabilities",
    "unbiased": "the weights correct as much of the bias as claimed",
    "updates": "an update reaches the item that was drawn",
    "duplicates": "of several errors for one item, the last wins",
    "new items": "new items get the claimed priority",
    "admission": "a full buffer takes the items that `admit` says",
    "eviction": "eviction takes the claimed item",
    "max replays": "an item leaves after the batch in which it reaches the limit",
    "revisit": "the claimed share of the draws goes by staleness",
    "schedules": "α and β move as claimed",
    "signals": "each signal reaches its item, and counts when it should",
    "fading": "masses halve with age as claimed",
    "pins": "a pinned item stays, and is drawn like any other",
    "drift": "nothing drifts after many updates",
    "arrays": "the caller's arrays and earlier batches are untouched",
    "isolation": "two buffers do not disturb each other",
    "late updates": "an update for an evicted item reaches no other",
    "seed": "the seed decides the draws, and NumPy's global state is left alone",
    "bad input": "bad input is refused and changes nothing",
    "real capacity": "no item is starved at the real capacity",
}


class Counts(NamedTuple):
    """How often each item was drawn in one state of a buffer, and how often it should have been."""

    situation: str
    expected: Floats
    observed: Floats


@dataclass(frozen=True, eq=False)
class Evidence:
    """One test's outcome. `p` is None for a plain contradiction, which needs no statistics."""

    check: str
    text: str
    p: float | None = None
    counts: Counts | None = None
    exponent: str | None = None
    """The same finding as a fitted α, where one fits."""

    def refutes(self, threshold: float) -> bool:
        return self.p is None or self.p < threshold


class Verdict(NamedTuple):
    check: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    p_value: float = float("nan")
    draws: int = 0

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @classmethod
    def of(cls, check: str, claim: str, fault: str | None, draws: int, why_not: str) -> "Verdict":
        """A check that found no `fault` has passed only if it judged some `draws`."""
        if fault is not None:
            return cls(check, "failed", fault, draws=draws)
        return cls(check, "passed", claim, draws=draws) if draws else cls(check, "skipped", why_not)


@dataclass(frozen=True, eq=False, repr=False)
class AuditReport:
    """What an audit found. Print it, show it in a notebook, or read `passed` and `table`.

    Args:
        expect: The scheme that was claimed; for returns or a loss, the claim in words.
        verdicts: One for each check, as in `table`.
        diagnosis: The one changed setting under which the sampler would have passed, or None.
        counts: The draws that `plot` shows.
        false_alarm: The most that a correct subject fails; 0 if no check uses statistics.
        seed: The audit's seed.
        draws: How many draws were judged; for a loss, how many gradients.
        seconds: How long the audit took.
    """

    expect: Scheme | str
    verdicts: tuple[Verdict, ...]
    diagnosis: str | None
    counts: Counts | None
    false_alarm: float
    seed: int
    draws: int
    seconds: float

    @property
    def passed(self) -> bool:
        """Whether some check passed and none failed. It is also the report's truth value."""
        return bool(self._checks("passed")) and not self._checks("failed")

    def _checks(self, status: str) -> list[str]:
        return [verdict.check for verdict in self.verdicts if verdict.status == status]

    def __bool__(self) -> bool:
        """So that `assert audit(...)` can fail."""
        return self.passed

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row a check: `check`, `passed`, `detail`, `p_value`, `draws` and `status`."""
        import pandas as pd

        table = pd.DataFrame(self.verdicts)
        table["passed"] = table["status"] == "passed"
        return table[["check", "passed", "detail", "p_value", "draws", "status"]]

    def _headline(self) -> str:
        total = len(self.verdicts)
        skipped = self._checks("skipped")
        untested = f"; untested: {', '.join(skipped)}" if skipped else ""
        if failed := self._checks("failed"):
            return f"FAILED {len(failed)} of {total} checks{untested}"
        if not self.passed:
            return f"NO VERDICT{untested}"
        share = f"{total - len(skipped)} of" if skipped else "all"
        return f"PASSED {share} {total} checks{untested}"

    def _claim(self) -> str:
        return self.expect if isinstance(self.expect, str) else repr(self.expect)

    def _footer(self) -> str:
        if not self.false_alarm:
            return f"{self.draws:,} gradients in {self.seconds:.1f} s, seed {self.seed}."
        return (
            f"{self.draws:,} draws in {self.seconds:.1f} s, seed {self.seed}. "
            f"A correct subject fails at most 1 audit in {1 / self.false_alarm:,.0f}."
        )

    def _advice(self) -> str | None:
        if self.diagnosis is None and len(self._checks("failed")) > 1:
            return "One fault often fails several checks: start with the first."
        return self.diagnosis

    def __repr__(self) -> str:
        def wrapped(head: str, text: str) -> str:
            return textwrap.fill(
                text, _WIDTH, initial_indent=head, subsequent_indent=" " * len(head)
            )

        lines = [wrapped("", self._headline()), wrapped("Claim: ", self._claim()), ""]
        for check, status, detail, *_ in self.verdicts:
            lines.append(wrapped(f"  {_MARKS[status]:4}  {check:13}  ", detail))
        return "\n".join([*lines, "", *filter(None, [self._advice()]), self._footer()])

    def _repr_html_(self) -> str:
        marks = self.table["status"].map(_MARKS)
        rows = self.table.assign(passed=marks)[["passed", "check", "detail"]]
        table = rows.to_html(index=False, header=False)
        picture = ""
        if self.counts is not None:
            image = io.BytesIO()
            self.figure().savefig(image, format="png", dpi=90)
            source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
            picture = f'<img alt="Expected against observed draws" src="{source}">'
        return (
            f"<div><p><b>{self._headline()}</b> <code>{html.escape(self._claim())}</code></p>"
            f"{table}<p><b>{html.escape(self._advice() or '')}</b></p>"
            f"{picture}<p>{self._footer()}</p></div>"
        )

    def figure(self) -> "Figure":
        """`plot` on a figure of its own, without pyplot."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(5.5, 4.5), layout="constrained")
        self.plot(figure.subplots())
        return figure

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """On `ax` or new axes: expected against observed draws, in the first state that failed."""
        import pandas as pd

        from pertools.plots import expected_vs_observed

        situation, expected, observed = self.counts or ("", [], [])
        ax = expected_vs_observed(pd.DataFrame({"expected": expected, "observed": observed}), ax)
        ax.set_title(textwrap.fill(situation, 60), fontsize="medium")
        return ax
