"""Which arms differ from their baselines, at an error rate that holds for all of them at once."""

from collections.abc import Mapping
from functools import lru_cache, reduce
from statistics import NormalDist

import numpy as np
import pandas as pd

from pertools.study.statistics.runs import Names, checked, listed, pairs, with_settings
from pertools.support.bootstrap import CONFIDENCE, Floats

# Past this many pairs of runs the normal approximation is used; its tails are the heavier.
EXACT_PAIRS = 2500
# All pairs are formed, so only this many runs of an arm in a stratum are.
MAX_SEEDS = 1000


def differences(
    runs: pd.DataFrame,
    baseline: str | Mapping[str, str],
    *,
    by: str = "arm",
    strata: Names = (),
    ratio: bool = False,
    higher_is_better: bool = True,
    confidence: float = CONFIDENCE,
) -> pd.DataFrame:
    """A row per arm: its `difference` from the baseline, from `low` to `high`, and a `verdict`.

    The difference is the median of those between a run of each (Hodges–Lehmann). The intervals
    invert the rank-sum test and hold for all rows together (Bonferroni), at any number of seeds;
    with too few they are infinite. The verdict is "better" or "worse" if the interval leaves out
    no difference, and else "unclear". A failed run takes the worst score of the two arms, and
    an arm without a finished run is in no row.

    >>> import pandas as pd
    >>> runs = pd.DataFrame({"arm": ["a", "b"] * 5, "seed": 0, "score": [0, 7] * 4 + [1, 9]})
    >>> differences(runs, "a")["verdict"].item()
    'better'

    Args:
        strata: Columns, such as `"task"`, within which runs are compared. Normalise first.
        ratio: Divide scores instead of subtracting them. Default False.
        confidence: The chance that every interval holds. Default 0.95.
    """
    strata = listed(strata)
    runs = checked(runs, [by, *strata], confidence)
    if ratio and (runs["score"] <= 0).any():
        raise ValueError("ratio=True needs scores above 0")
    scores = (np.log(runs["score"]) if ratio else runs["score"]).to_numpy()
    finished, worst = ~np.isnan(scores), np.nanmin if higher_is_better else np.nanmax
    compared = [
        (other, ours[0], [(x, y) for x, y in sides if finished[[*x, *y]].any()])
        for other, ours, theirs, sides in pairs(runs, baseline, by, strata)
        if finished[ours].any() and finished[theirs].any()
    ]
    compared = [comparison for comparison in compared if comparison[2]]
    rows = []
    for other, _, sides in compared:
        parts = []
        for side in sides:
            failed = worst(scores[np.concatenate(side)])
            x, y = (np.nan_to_num(scores[members[:MAX_SEEDS]], nan=failed) for members in side)
            parts.append(np.subtract.outer(x, y))
        gaps = np.sort(np.concatenate(parts, axis=None))
        tail = (1 - confidence) / (2 * len(compared))
        cut = _rejected(tuple(part.shape for part in parts), tail)
        low, high = (gaps[cut - 1], gaps[-cut]) if cut else (-np.inf, np.inf)
        verdict = "better" if (low > 0) == higher_is_better else "worse"
        rows.append((other, np.median(gaps), low, high, "unclear" if low <= 0 <= high else verdict))
    table = pd.DataFrame(rows, columns=["baseline", "difference", "low", "high", "verdict"])
    if ratio and rows:
        table[["difference", "low", "high"]] = np.exp(table[["difference", "low", "high"]])
    return with_settings(table, runs, [by], [first for _, first, _ in compared])


@lru_cache(maxsize=64)
def _rejected(sizes: tuple[tuple[int, ...], ...], tail: float) -> int:
    """How many of the smallest values of Mann and Whitney's U have together at most this chance.

    U is summed over strata of these sizes (van Elteren). Ties only make the true chance smaller.
    """
    total = sum(m * n for m, n in sizes)
    if total > EXACT_PAIRS:
        spread = np.sqrt(sum(m * n * (m + n + 1) / 12 for m, n in sizes))
        return max(0, int(NormalDist(total / 2, spread).inv_cdf(tail) + 0.5)) if tail else 0
    chances = reduce(np.convolve, (_chances_of_u(m, n) for m, n in sizes))
    return int(np.count_nonzero(np.cumsum(chances) <= tail))


def _chances_of_u(m: int, n: int) -> Floats:
    """The coefficients of ∏ (1 − q^(n+i)) / (1 − q^i) count the orders that give each U."""
    m, n = sorted((m, n))
    counts = np.zeros(m * n + 1, object)  # Python's integers, since the terms cancel
    counts[0] = 1
    for i in range(1, m + 1):
        counts[n + i :] = counts[n + i :] - counts[: -(n + i)]
        for start in range(i):
            counts[start::i] = np.cumsum(counts[start::i])
    return (counts / counts.sum()).astype(float)
