"""Figures. Each takes a table or its source, and an optional `ax`, and returns the axes."""

from pertools.plots.ablation import (
    comparison,
    factor_effects,
    heat_map,
    improvement,
    score_by,
    score_vs_ess,
)
from pertools.plots.curves import bias, learning_curves, over_time, staleness, weights_over_time
from pertools.plots.groups import group_shares
from pertools.plots.histograms import (
    age_of_draws,
    histogram_over_time,
    priority_histogram,
    weight_histogram,
)
from pertools.plots.items import (
    expected_vs_observed,
    lifetimes,
    lorenz_curve,
    replays_by_eviction,
    stored_vs_true,
    time_to_first_replay,
)
from pertools.plots.report import run_report
from pertools.plots.style import scheme_color
from pertools.plots.tasks import performance_profile, sample_efficiency
from pertools.support.help import add_help

__all__ = [
    "age_of_draws", "bias", "comparison", "expected_vs_observed", "factor_effects", "group_shares",
    "heat_map", "histogram_over_time", "improvement", "learning_curves", "lifetimes",
    "lorenz_curve", "over_time", "performance_profile", "priority_histogram", "replays_by_eviction",
    "run_report", "sample_efficiency", "scheme_color", "score_by", "score_vs_ess", "staleness",
    "stored_vs_true", "time_to_first_replay", "weight_histogram", "weights_over_time",
]  # fmt: skip

_TABLES = ("histograms", "items", "batches", "bias", "staleness", "errors", "lorenz", "groups")
_SOURCES = "a recorder, its buffer or its folder, `Results`, or a dict of labels to any of these"
_HELP = {name: f"A table such as `recorder.{name}()`, {_SOURCES}." for name in _TABLES} | {
    "bins": "A number of bins, or their edges. By default the recorder's, or 40 linear ones.",
    "log": "A logarithmic axis and bins. Default True.",
    "colors": "One colour, a list with one an arm, or a dict by label. By default the scheme's.",
    "annotate": "Mark the median and the effective sample size. Default True.",
    "summary": "`Results`, a table from `statistics.summary`, or a dict of labels to these.",
    "ax": "The axes to draw on. By default a new pyplot figure's.",
    "label": "What the score is.",
    "step_label": "What the steps are.",
    "log_scale": "A logarithmic score axis, if all scores are positive. Default False.",
}
for _name in __all__:
    add_help(globals()[_name], _HELP)
