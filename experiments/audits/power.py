"""How often the audit catches an α that is slightly off, against the number of draws.

python -m experiments.audits.power

β is 0, so that only the draws can tell: wrong weights are caught in the first batch.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from experiments.audits.plain_sampler import PlainSampler
from pertools.auditing import audit
from pertools.schemes import Proportional

OFFSETS = (0.01, 0.03, 0.1)
EFFORTS = (1 / 256, 1 / 64, 1 / 16, 1 / 4, 1, 2)


def measure(seeds: int) -> pd.DataFrame:
    settings = [("iid", offset, effort) for offset in OFFSETS for effort in EFFORTS]
    settings += [("stratified", 0.01, 1), ("stratified", 0.03, 1), ("without_replacement", 0.03, 1)]
    rows = []
    for draw, offset, effort in settings:
        claim = Proportional(beta=0, draw=draw)
        for seed in range(seeds):
            really = replace(claim, alpha=claim.alpha + (-1) ** seed * offset)
            report = audit(partial(PlainSampler, really), claim, seed=seed, effort=effort)
            setting = {"draw": draw, "offset": offset, "effort": effort, "seed": seed}
            rows.append(setting | {"draws": report.draws, "caught": not report})
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--out", default=Path(__file__).parents[1] / "results/audit_power.csv")
    options = parser.parse_args()
    table = measure(options.seeds)
    table.to_csv(options.out, index=False)
    print(table.groupby(["draw", "offset", "effort"])[["draws", "caught"]].mean())


if __name__ == "__main__":
    main()
