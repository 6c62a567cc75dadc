"""Small studies, and modules written as a user would write them."""

import sys
import textwrap
from importlib import invalidate_caches
from unittest import mock

import numpy as np
import pandas as pd

import pertools as pt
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


def assert_pser_spreads_within_episodes(workload, ends, envs=1):
    """After a run, a large error lifts the step before it, unless `ends(data)` marks that one."""
    definition = study.Study(workload, [pt.PSER(window=1, eta=0)], buffer={"capacity": 999})
    (point,) = definition.points
    trial = study.Trial(point.scheme, 0, point.buffer, definition.recorder)
    made, make = [], trial.buffer
    with mock.patch.object(trial, "buffer", lambda *a, **k: made.append(make(*a, **k)) or made[0]):
        workload.run(trial)
    (buffer,) = made
    ids = np.sort(buffer.sampler.columns()["id"])
    lifted = []
    for earlier, later in zip(ids, ids[envs:], strict=False):
        buffer.update(ids, np.zeros(len(ids)))
        buffer.update([later], [1000.0])
        columns = buffer.sampler.columns()
        lifted.append(columns["priority"][columns["id"] == earlier].item() > 1)
    ended = np.ravel(ends(buffer.get(ids)))[:-envs].astype(bool)
    assert 0 < ended.sum() < len(ended)
    assert lifted == (~ended).tolist()
