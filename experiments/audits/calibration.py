"""How often the audit fails a correct sampler when it is allowed 20%.

python -m experiments.audits.calibration
"""

import argparse
from functools import partial
from pathlib import Path

import pandas as pd

from experiments.audits.plain_sampler import PlainSampler
from pertools.auditing import audit
from pertools.auditing.subjects import pertools_subject
from pertools.schemes import Proportional

FALSE_ALARM = 0.2
CASES = {
    "Proportional, stratified": Proportional(),
    "Proportional, iid, β = 1, unnormalised": Proportional(draw="iid", beta=1, normalize="none"),
    "Proportional, without replacement": Proportional(draw="without_replacement"),
    "reservoir": Proportional(draw="iid", evict="random", admit="reservoir"),
    "max_replays and revisit": Proportional(draw="iid", max_replays=3, revisit=0.3),
}


def measure(seeds: int) -> pd.DataFrame:
    rows = []
    for case, scheme in CASES.items():
        # The plain sampler has no rules of turnover.
        is_plain = scheme.evict == "oldest" and not scheme.max_replays
        make = partial(PlainSampler, scheme) if is_plain else pertools_subject(scheme)
        for seed in range(seeds):
            report = audit(make, scheme, seed=seed, false_alarm=FALSE_ALARM)
            p_value = report.table["p_value"].min()
            rows.append({"case": case, "seed": seed, "failed": not report, "p_value": p_value})
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument(
        "--out", default=Path(__file__).parents[1] / "results/audit_calibration.csv"
    )
    options = parser.parse_args()
    table = measure(options.seeds)
    table.to_csv(options.out, index=False, float_format="%.4g")
    print(table.groupby("case", sort=False)["failed"].agg(["sum", "count", "mean"]))


if __name__ == "__main__":
    main()
