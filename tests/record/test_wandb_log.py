import json
import struct

import numpy as np
import pytest

wandb = pytest.importorskip("wandb", reason="needs the wandb extra")


def records_in(folder):
    """W&B's offline file is a LevelDB log, in blocks of 32 KiB, after a header of 7 bytes."""
    data = next(folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    at = 7
    parts = b""
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield wandb.proto.wandb_internal_pb2.Record.FromString(parts)
            parts = b""


def test_an_offline_run_gets_the_snapshots_and_keeps_its_own_step(loop, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True)
    with wandb.init(mode="offline", dir=tmp_path, settings=settings) as tracker:
        run = loop(every=10, wandb=tracker, step=lambda: 4 * run.added)
        for epoch in range(3):
            batches = run.run(10)
            tracker.log({"epoch": epoch}, step=epoch, commit=True)
    wandb.teardown()
    records = list(records_in(tmp_path))
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        for record in records
        if (items := record.history.item)
    ]
    assert [(row["_step"], row["epoch"]) for row in rows] == [(0, 0), (1, 1), (2, 2)]
    assert [row["replay/global_step"] for row in rows] == [640, 680, 720]
    gini = run.recorder.distribution().gini
    assert [row["distribution/gini"] for row in rows] == pytest.approx(gini)
    axes = {record.metric.name: record.metric.step_metric for record in records}
    assert axes["distribution/gini"] == axes["histograms/weight"] == "replay/global_step"
    assert not any(record.metric.glob_name for record in records)
    weights = np.concatenate([batch.weights for batch in batches])
    assert rows[-1]["histograms/weight._type"] == "histogram"
    counts, _ = np.histogram(weights, rows[-1]["histograms/weight.bins"])
    assert rows[-1]["histograms/weight.values"] == counts.tolist()


def test_only_a_run_is_taken(loop):
    with pytest.raises(TypeError, match=r"wandb\.init"):
        loop(wandb="project")
