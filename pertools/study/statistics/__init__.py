"""Estimates, intervals and claims, as functions of a study's `runs` table.

They need the columns `arm`, `seed` and `score`, and read `status` where there is one. No run is
dropped: an unconverged one has its cap as its score, and a failed one ranks last.
"""

from pertools.study.statistics.claims import differences
from pertools.study.statistics.estimates import ENOUGH_SEEDS, factor_effects, improvement, summary
from pertools.study.statistics.tasks import normalize, performance_profile, sample_efficiency

__all__ = [
    "ENOUGH_SEEDS", "differences", "factor_effects", "improvement", "normalize",
    "performance_profile", "sample_efficiency", "summary",
]  # fmt: skip
