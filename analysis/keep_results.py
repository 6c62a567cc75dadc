"""Copies the small tables behind the documented figures into experiments/results/.

python -m analysis.keep_results results/cartpole results/minatar
"""

import json
import sys
from pathlib import Path

from pertools import study

KEPT = Path(__file__).parent.parent / "experiments/results"
# For each table, the studies whose figures or text need it; None stands for all.
TABLES = {
    "runs": None,
    "timings": None,
    "alphas": None,
    "tuning": None,
    "curves": ("cartpole", "minatar", "minatar_published", "sac", "td3"),
}


def keep(folder: Path) -> None:
    results, target = study.load(folder), KEPT / folder.name
    target.mkdir(parents=True, exist_ok=True)
    names = [
        name
        for name, studies in TABLES.items()
        if name in results.names and (studies is None or folder.name in studies)
    ]
    for name in names:
        (target / f"{name}.parquet").write_bytes((folder / f"{name}.parquet").read_bytes())
    meta = {**results.meta, "tables": names, "report_files": []}
    meta["tuning"] = {**meta["tuning"], "points": []}  # Their table has the same settings.
    (target / "study.json").write_text(json.dumps(meta, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        keep(Path(argument))
