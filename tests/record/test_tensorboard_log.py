from pathlib import Path

import numpy as np
import pytest

import pertools as pt

events = pytest.importorskip(
    "tensorboard.backend.event_processing.event_accumulator", reason="needs the tensorboard extra"
)


@pytest.mark.parametrize("own_writer", [False, True])
def test_tensorboard_reads_the_scalars_and_histograms(loop, tmp_path, own_writer):
    target = tmp_path
    if own_writer:
        torch = pytest.importorskip("torch.utils.tensorboard", reason="needs the torch extra")
        target = torch.SummaryWriter(tmp_path)
    run = loop(every=10, tensorboard=target, by={"odd": lambda data: data["tag"] % 2})
    batches = run.run(25)
    run.recorder.flush()
    log = events.EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    gini = log.Scalars("distribution/gini")
    assert [event.step for event in gini] == [10, 20, 25]
    assert [event.value for event in gini] == pytest.approx(run.recorder.distribution().gini)
    odd = np.mean([batch.data["tag"] % 2 for batch in batches[10:20]])
    assert log.Scalars("groups/odd=1/drawn")[1].value == pytest.approx(odd)
    weights = np.concatenate([batch.weights for batch in batches[20:]])
    priorities = run.buffer.snapshot().priority
    for name, values in (("weight", weights), ("log10_priority", np.log10(priorities))):
        found = log.Histograms(f"histograms/{name}")[-1].histogram_value
        assert found.bucket == [0, *np.histogram(values, found.bucket_limit)[0]]
        assert found.num == len(values)


def test_something_else_is_refused():
    with pytest.raises(TypeError, match="folder or a SummaryWriter"):
        pt.Recorder(tensorboard=True)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_is_refused_and_makes_no_local_folder(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"is a URL.*SummaryWriter"):
        pt.Recorder(tensorboard=kind("gs://bucket/run"))
    assert not list(tmp_path.iterdir())
