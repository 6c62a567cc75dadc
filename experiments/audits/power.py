"""How often the audit catches an α that is slightly off, with free sizes and with fixed ones.

python -m experiments.audits.power

β is 0, so that only the draws can tell: wrong weights are caught in the first batch. It also
puts the test suite's faulty samplers, all of which free sizes catch, under the fixed ones.
"""

import argparse
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd

from experiments.audits.plain_sampler import PlainSampler
from pertools.auditing import AuditReport, audit, runner
from pertools.auditing.scenarios import scenarios
from pertools.schemes import Proportional

CLAIM = Proportional(beta=0, draw="iid")
OFFSETS = (0.005, 0.01, 0.03)
FIXED: dict[str, Any] = {"capacities": [1000], "batch_sizes": [32]}
SIZES = {"free": {}, "fixed": FIXED}
OPT_IN = {
    "late updates": "late_updates",
    "seed": "seeded",
    "bad input": "bad_input",
    "pins": "pins",
}
RESULTS = Path(__file__).parents[1] / "results"


def measure(seeds: int) -> pd.DataFrame:
    rows = []
    for sizes, offset, seed in product(SIZES, OFFSETS, range(seeds)):
        really = replace(CLAIM, alpha=0.6 + (-1) ** seed * offset)
        report = audit(partial(PlainSampler, really), CLAIM, seed=seed, **SIZES[sizes])
        setting = {"sizes": sizes, "offset": offset, "seed": seed}
        rows.append(setting | {"draws": report.draws, "caught": not report})
    return pd.DataFrame(rows)


def _caught(report: AuditReport) -> bool:
    return "failed" in set(report.table["status"])


def specimens() -> pd.DataFrame:
    rows = []
    for name, (make, claim, check) in import_module("tests.auditing.specimens").SPECIMENS.items():
        options = dict(FIXED)
        if check in OPT_IN:
            options[OPT_IN[check]] = True
        # To save time, the whole audit runs only if the trials made for the fault miss it.
        planned = list(scenarios(claim, None))
        own = [scenario for scenario in planned if scenario.check == check] or planned[:1]
        with patch.object(runner, "scenarios", return_value=own[:2]):
            report = audit(make, claim, false_alarm=1e-5, **options)
        if not _caught(report):
            report = audit(make, claim, **options)
        rows.append({"specimen": name, "caught": _caught(report)})
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = parser.parse_args().seeds
    with patch.object(runner, "diagnose", return_value=None):
        table = specimens()
        table.to_csv(RESULTS / "audit_fixed_sizes.csv", index=False)
        print(f"{table['caught'].sum()} of {len(table)} caught:", table[~table["caught"]], sep="\n")
        table = measure(seeds)
    table.to_csv(RESULTS / "audit_power.csv", index=False)
    print(table.groupby(["sizes", "offset"])[["draws", "caught"]].mean())


if __name__ == "__main__":
    main()
