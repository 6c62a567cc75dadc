import numpy as np
import pytest

import pertools as pt


def huber(errors, kappa=1.0):
    size = np.abs(errors)
    return np.where(size <= kappa, errors**2 / 2, kappa * (size - kappa / 2))


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def quantile(p, t):
    errors = t[:, None, :] - p[:, :, None]
    taus = (np.arange(p.shape[1], dtype=np.float32)[:, None] + 0.5) / p.shape[1]
    return (np.abs(taus - (errors < 0)) * huber(errors)).mean(2).sum(1)


RIGHT = {
    "mean": ((), lambda p, t, w: (w * (p - t) ** 2).mean()),
    "sum": ((), lambda p, t, w: w @ huber(p - t)),
    "weighted mean": ((), lambda p, t, w: np.average(huber(p - t), weights=w)),
    "scaled by the largest": ((), lambda p, t, w: (w / w.max() * huber(p - t, 10)).mean()),
    "root inside a square": ((), lambda p, t, w: ((np.sqrt(w) * (p - t)) ** 2).mean()),
    "inside an absolute value": ((), lambda p, t, w: np.abs(w * (p - t)).mean()),
    "root of the mean": ((), lambda p, t, w: np.sqrt((w * (p - t) ** 2).mean())),
    "clipped errors": ((), lambda p, t, w: (w * (p - t).clip(-1, 1) ** 2).mean()),
    "with a constant": ((), lambda p, t, w: 50 + (w * huber(p - t)).mean()),
    "log cosh": ((), lambda p, t, w: (w * np.log(np.cosh(p - t))).mean()),
    "column": ((1,), lambda p, t, w: (w[:, None] * (p - t) ** 2).mean()),
    "two critics": ((2,), lambda p, t, w: (w @ (p - t) ** 2).sum()),
    "logits": ((51,), lambda p, t, w: -(w * (t * log_softmax(p)).sum(1)).mean()),
    "probabilities": ((51,), lambda p, t, w: -(w * (t * np.log(p)).sum(1)).mean()),
    "renormalised": ((51,), lambda p, t, w: -w @ (t * np.log(p / p.sum(1, keepdims=True))).sum(1)),
    "binary": ((), lambda p, t, w: -w @ (t * np.log(p) + (1 - t) * np.log(1 - p))),
    "quantiles": ((8,), lambda p, t, w: (w * quantile(p, t)).mean()),
    "sequences": ((5, 3), lambda p, t, w: (w[:, None, None] * huber(p - t)).mean()),
}
WRONG = {
    "unused": ((), lambda p, t, w: huber(p - t).mean(), "unused"),
    "added": ((), lambda p, t, w: (w + huber(p - t)).mean(), "unused"),
    "inside the square": ((), lambda p, t, w: ((w * (p - t)) ** 2).mean(), "squared"),
    "twice": ((), lambda p, t, w: (w * w * huber(p - t)).mean(), "squared"),
    "root": ((), lambda p, t, w: (w**0.5 * huber(p - t)).mean(), "square root"),
    "divided": ((), lambda p, t, w: (huber(p - t) / w).mean(), "inverted"),
    "inside Huber": ((), lambda p, t, w: huber(w * (p - t)).mean(), "nonlinearity"),
    "root inside Huber": ((), lambda p, t, w: huber(w**0.5 * (p - t), 100).mean(), "nonlinearity"),
    "clipped after": ((), lambda p, t, w: (w * (p - t) ** 2).clip(0, 1).mean(), "nonlinearity"),
    "on predictions": ((), lambda p, t, w: ((w * p - t) ** 2).mean(), "nonlinearity"),
    "matrix": ((1,), lambda p, t, w: (w * (p - t) ** 2).mean(), "broadcast"),
    "column of weights": ((), lambda p, t, w: (w[:, None] * huber(p - t)).mean(), "broadcast"),
    "after the mean": ((), lambda p, t, w: (w * huber(p - t).mean()).mean(), "broadcast"),
    "wrong axis": ((8,), lambda p, t, w: (w * huber(p - t)).mean(), "broadcast"),
    "matrix of errors": ((), lambda p, t, w: (w * (p - t[:, None]) ** 2).mean(), "broadcast"),
    "reversed": ((), lambda p, t, w: (w[::-1] * huber(p - t)).mean(), "out of order"),
    "sorted": ((), lambda p, t, w: (np.sort(w) * huber(p - t)).mean(), "out of order"),
    "rolled": ((), lambda p, t, w: (np.roll(w, 1) * huber(p - t)).mean(), "out of order"),
    "one critic": ((2,), lambda p, t, w: w @ huber(p - t)[:, 0] + huber(p - t)[:, 1].sum(), "own"),
    "not reduced": ((), lambda p, t, w: w * huber(p - t), "one number"),
    "no result": ((), lambda p, t, w: None, "one number"),
    "constant": ((), lambda p, t, w: 1.0, "hardly change"),
    "random": ((), lambda p, t, w: w @ huber(p - t) + np.random.default_rng().random(), "random"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_loss_passes(name):
    shape, loss = RIGHT[name]
    report = pt.audit_loss(loss, shape)
    assert report.table["passed"].all(), report
    assert f"shape={shape}" in str(report)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_loss_fails_with_its_cause(name):
    shape, loss, cause = WRONG[name]
    report = pt.audit_loss(loss, shape)
    assert not report.passed
    assert report.table.query("status == 'failed'")["detail"].str.contains(cause).any(), report


@pytest.mark.parametrize("name", ["probabilities", "binary"])
def test_a_loss_with_a_narrow_domain_passes_at_every_seed(name):
    shape, loss = RIGHT[name]
    assert all(pt.audit_loss(loss, shape, batch_sizes=2, seed=seed) for seed in range(30))


def test_a_fixed_batch_size():
    def loss(p, t, w):
        return w.reshape(256) @ huber(p - t)

    assert not pt.audit_loss(loss)
    assert pt.audit_loss(loss, batch_sizes=256)
    assert not pt.audit_loss(lambda p, t, w: loss(p, t, w**1.5), batch_sizes=[256])


@pytest.mark.parametrize("options", [{"loss": 3}, {"shape": (0,)}, {"batch_sizes": [1]}])
def test_bad_arguments_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        pt.audit_loss(**{"loss": RIGHT["mean"][1]} | options)
