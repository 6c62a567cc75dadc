"""How often verdicts claim a difference that is not there, and find one that is.

python -m experiments.audits.study_claims

Each case is simulated with seeds that the arms share, as in a study, and with seeds of each arm's
own, which are never paired. A run's score has its own randomness unless the case says otherwise.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator

from pertools.study import Study, statistics
from pertools.study.running.choices import merit
from pertools.support.bootstrap import Floats

RESULT = Path(__file__).parents[1] / "results/study_claims.csv"
STUDIES = 2000
ERROR_RATE = 0.05
# One call judges this many studies, with as many times the error rate to share among them.
BATCH = 16
ROUND = 10
MAX_SEEDS = 50
# Its setting changes nothing, so a tuned arm's choice is pure luck.
TUNED = Study("cliffwalk", ["Uniform"], tune={"points": 8, "step_size": {"low": 0.1, "high": 1}})


def tuned(random: Generator) -> Floats:
    """The scores at the chosen point. Were a tuning seed also scored, its luck would be in them."""
    seeds = list(dict.fromkeys([*TUNED.seeds, *TUNED.tuning_seeds]))
    points = [
        dict(zip(seeds, random.normal(size=len(seeds)), strict=True))
        for _ in TUNED.points[0].candidates
    ]

    def on_tuning_seeds(scores: dict[int, float]) -> tuple[bool, float]:
        rows = [{"score": scores[seed], "status": "ok"} for seed in TUNED.tuning_seeds]
        return merit(rows, len(rows), higher_is_better=True)

    best = max(points, key=on_tuning_seeds)
    return np.array([best[seed] for seed in TUNED.seeds])


def capped(random: Generator, seeds: int) -> Floats:
    """At the cap on 60% of seeds."""
    return np.minimum(500, random.uniform(0, 500 / 0.4, seeds))


def successes(random: Generator) -> Floats:
    return (random.random((2, 30)) < [[0.1], [0.5]]).astype(float)


def small_gain(random: Generator) -> list[Floats]:
    base = random.normal(0, 100, 10)
    return [base, base + random.normal(5, 0.1, 10)]


# Each gives the scores of the baseline, and then of the other arms.
Scores = Sequence[Floats] | Floats
CASES: dict[str, Callable[[Generator], Scores]] = {
    "equal": lambda r: r.normal(size=(2, 10)),
    "equal, skewed": lambda r: r.lognormal(size=(2, 10)),
    "equal, capped": lambda r: [capped(r, 10), capped(r, 10)],
    "equal, 0 or 1": lambda r: r.integers(2, size=(2, 10)).astype(float),
    "equal, 5 seeds": lambda r: r.normal(size=(2, 5)),
    "equal, 20 seeds": lambda r: r.normal(size=(2, 20)),
    "equal, five arms": lambda r: r.normal(size=(5, 10)),
    "equal, one tuned": lambda r: [r.normal(size=10), tuned(r)],
    "equal, `max_seeds = 50`": lambda r: r.normal(size=(2, MAX_SEEDS)),
    "deviations 10 and 1, 20 seeds": lambda r: [r.normal(size=20), r.normal(0, 10, 20)],
    "deviations 10 and 1, 5 and 30 seeds": lambda r: [r.normal(size=30), r.normal(0, 10, 5)],
    "a shift of 1.5 deviations": lambda r: r.normal([[0.0], [1.5]], size=(2, 10)),
    "success rates of 50% and 10%, 30 seeds": successes,
    "capped on 100% and 60% of 20 seeds": lambda r: [capped(r, 20), np.full(20, 500.0)],
    "+5 ± 0.1 on seeds that vary by 100": small_gain,
}


def with_a_claim(studies: list[Scores], *, shared: bool, looks: int) -> set[int]:
    """The numbers of the studies in which some arm is called better or worse."""
    rows = [
        (f"{study} {arm}", study, seed if shared else 1000 * arm + seed, score)
        for study, arms in enumerate(studies)
        for arm, scores in enumerate(arms)
        for seed, score in enumerate(scores)
    ]
    runs = pd.DataFrame(rows, columns=["arm", "study", "seed", "score"])
    baselines = {arm: f"{study} 0" for arm, study, *_ in rows}
    confidence = 1 - ERROR_RATE * len(studies)
    table = statistics.differences(runs, baselines, confidence=confidence, looks=looks, resamples=0)
    assert np.allclose(table["level"], ERROR_RATE / (len(studies[0]) - 1) / looks)
    return set(table["study"][table["verdict"] != "unclear"])


def share_with_a_claim(name: str, studies: int, *, shared: bool) -> float:
    """With `max_seeds`, a claim in any round counts, since the study would stop there."""
    random = np.random.default_rng([list(CASES).index(name), shared])
    ends = range(ROUND, MAX_SEEDS + 1, ROUND) if "max_seeds" in name else [None]
    claims = 0
    for done in range(0, studies, BATCH):
        batch = [CASES[name](random) for _ in range(min(BATCH, studies - done))]
        claimed: set[int] = set()
        for end in ends:
            seen: list[Scores] = [[scores[:end] for scores in arms] for arms in batch]
            claimed |= with_a_claim(seen, shared=shared, looks=len(ends))
        claims += len(claimed)
    return claims / studies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=STUDIES)
    parser.add_argument("--out", default=RESULT)
    options = parser.parse_args()
    rows = []
    for name in CASES:
        shares = [share_with_a_claim(name, options.studies, shared=s) for s in (True, False)]
        print(f"| {name} | {shares[0]:.1%} | {shares[1]:.1%} |", flush=True)
        rows.append((name, options.studies, *shares))
    table = pd.DataFrame(rows, columns=["case", "studies", "shared_seeds", "own_seeds"])
    table.to_csv(options.out, index=False)


if __name__ == "__main__":
    main()
