"""Estimates, intervals and claims, as functions of a study's `runs` table.

They need the columns `arm`, `seed` and `score`, and read `status` where there is one. No run is
dropped: an unconverged one has its cap as its score, and a failed one ranks last. Rows that share
a seed, and arms that are pooled over different tasks, are refused.
"""

from pertools.study.statistics.claims import differences, seeds_needed
from pertools.study.statistics.estimates import ENOUGH_SEEDS, factor_effects, improvement, summary
from pertools.study.statistics.tasks import normalize, performance_profile, sample_efficiency
from pertools.support.help import add_help

__all__ = [
    "ENOUGH_SEEDS", "differences", "factor_effects", "improvement", "normalize",
    "performance_profile", "sample_efficiency", "seeds_needed", "summary",
]  # fmt: skip

_HELP = {
    "runs": "A row per run, with `seed`, `score` and the columns named below.",
    "baseline": "One arm, a list of arms, or a mapping from each arm to its own.",
    "comparisons": "How many rows share the error rate, if this table has only some of them.",
    "looks": "How often, at most, the runs are judged as seeds are added. Default 1.",
    "by": 'The column that names the arms. Default `"arm"`.',
    "strata": 'Columns, such as `"task"`, within which runs are compared and resampled.',
    "higher_is_better": "Which way the score is better. Default True.",
    "confidence": "The intervals' level. Default 0.95.",
    "resamples": "Bootstrap resamples. Default 2,000.",
    "seed": "Of the resampling. Default 0.",
}
for _function in filter(callable, map(globals().get, __all__)):
    add_help(_function, _HELP)
