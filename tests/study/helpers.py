"""Small studies, and modules written as a user would write them."""

import sys
import textwrap
from importlib import invalidate_caches

import pandas as pd

from pertools import study

QUIET = {"enabled": False}


def run(definition, out, **options):
    return study.run(definition, out, report=False, **options)


def tiny(arms=("Uniform", "Proportional"), **options):
    return study.Study(
        study.Cliffwalk(states=3, batch_size=2), list(arms), **{"seeds": 2, **options}
    )


def one_run(workload, scheme, out, **options):
    """The runs table's only row."""
    results = run(study.Study(workload, [scheme], seeds=1, **options), out)
    row = results.table("runs").iloc[0]
    assert row.status != "failed", row.error
    return row


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    if path.suffix == ".py":
        sys.modules.pop(path.stem, None)
        invalidate_caches()
    return path


def stored(folder):
    """Each run file, and when it was written."""
    return {path.name: path.stat().st_mtime_ns for path in (folder / "runs").glob("*.zip")}


def assert_same_tables(first, second):
    assert first.names == second.names
    for name in set(first.names) - {"timings"}:
        pd.testing.assert_frame_equal(first.table(name), second.table(name), check_exact=True)
