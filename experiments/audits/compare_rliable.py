"""Compare pertools' estimates with rliable's, on the same seeded scores.

rliable pins older packages than the rest of this project, so give it an environment of its own:

    python -m venv ../rliable && ../rliable/bin/pip install . rliable "pandas<3"
    ../rliable/bin/python experiments/audits/compare_rliable.py

This rewrites experiments/results/rliable.json, which tests/study/test_statistics.py reads.
"""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pertools.study import statistics

RESULT = Path(__file__).parents[1] / "results" / "rliable.json"
RESAMPLES = 20_000
THRESHOLDS = [-0.5, 1.0, 2.0, 3.5]
STEPS = [1.0, 2.0, 3.0]


def cases() -> dict[str, dict[str, Any]]:
    """Scores of two arms, as seeds × tasks."""
    random = np.random.default_rng(2021)
    tasks = np.array([0.0, 1.0, 3.0, 4.0])
    return {
        "one task, 10 seeds": {
            "ours": random.normal(1, 1, (10, 1)),
            "baseline": random.normal(0, 1, (10, 1)),
        },
        "heavy tails, 23 and 17 seeds": {
            "ours": random.lognormal(0.5, 1.5, (23, 1)),
            "baseline": random.lognormal(0, 1.5, (17, 1)),
        },
        "four tasks, 7 seeds": {
            "ours": random.normal(tasks + 0.3, 0.5, (7, 4)),
            "baseline": random.normal(tasks, 0.5, (7, 4)),
        },
        "ties, three tasks, 12 seeds": {
            "ours": random.integers(1, 8, (12, 3)),
            "baseline": random.integers(0, 7, (12, 3)),
        },
    }


def as_runs(scores: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(
        {"arm": arm, "seed": seed, "task": task, "score": score}
        for arm, matrix in scores.items()
        for (seed, task), score in np.ndenumerate(matrix)
    )


def curves_of(matrix: Any) -> Any:
    """Learning curves as seeds × tasks × steps, whose runs change places on the way."""
    return np.stack([np.sin(matrix * step) + step * matrix for step in STEPS], axis=-1)


def by_pertools(scores: dict[str, Any]) -> dict[str, list[Any]]:
    runs = as_runs(scores)
    summary = statistics.summary(runs, strata="task", resamples=RESAMPLES).iloc[0]
    better = statistics.improvement(runs, "baseline", strata="task", resamples=RESAMPLES).iloc[0]
    options: dict[str, Any] = {"strata": "task", "resamples": RESAMPLES}
    profile = statistics.performance_profile(runs[runs.arm == "ours"], THRESHOLDS, **options)
    curves = pd.DataFrame(
        {"arm": "ours", "seed": seed, "task": task, "step": STEPS[at], "value": value}
        for (seed, task, at), value in np.ndenumerate(curves_of(scores["ours"]))
    )
    efficiency = statistics.sample_efficiency(curves, STEPS, **options)
    return {
        "profile": profile[["share", "low", "high"]].to_numpy().T.tolist(),
        "efficiency": efficiency[["iqm", "low", "high"]].to_numpy().T.tolist(),
        "median": [summary["median"]],
        "iqm": summary[["iqm", "low", "high"]].tolist(),
        "improvement": better[["probability", "low", "high"]].tolist(),
    }


def by_rliable(scores: dict[str, Any]) -> dict[str, list[Any]]:
    from rliable import library, metrics

    np.random.seed(0)  # noqa: NPY002 - rliable resamples with the global generator
    inputs = {
        "iqm": (scores["ours"], metrics.aggregate_iqm),
        "improvement": ((scores["ours"], scores["baseline"]), metrics.probability_of_improvement),
    }
    found: dict[str, list[Any]] = {}
    for name, (data, metric) in inputs.items():
        point, interval = library.get_interval_estimates({name: data}, metric, reps=RESAMPLES)
        found[name] = [float(point[name]), *interval[name].ravel().tolist()]
    point, interval = library.create_performance_profile(
        {"ours": scores["ours"]}, THRESHOLDS, reps=RESAMPLES
    )
    found["profile"] = [point["ours"].tolist(), *interval["ours"].tolist()]
    point, interval = library.get_interval_estimates(
        {"ours": curves_of(scores["ours"])},
        lambda curves: np.array(
            [metrics.aggregate_iqm(step) for step in curves.transpose(2, 0, 1)]
        ),
        reps=RESAMPLES,
    )
    found["efficiency"] = [point["ours"].tolist(), *interval["ours"].tolist()]
    found["median"] = [float(metrics.aggregate_median(scores["ours"]))]
    return found


def main() -> None:
    stored = {}
    for case, drawn in cases().items():
        scores = {arm: matrix.round(4) for arm, matrix in drawn.items()}
        ours, theirs = by_pertools(scores), by_rliable(scores)
        stored[case] = {"scores": {arm: m.tolist() for arm, m in scores.items()}, **theirs}
        for name in ours:
            print(f"{case:30}{name:13}pertools {np.round(ours[name], 3).tolist()}", end="  ")
            print(f"rliable {np.round(theirs[name], 3).tolist()}")
    RESULT.parent.mkdir(exist_ok=True)
    RESULT.write_text(json.dumps({"rliable": version("rliable"), "cases": stored}) + "\n")


if __name__ == "__main__":
    main()
