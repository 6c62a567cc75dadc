"""Losses as agents write them in torch and JAX, in float32. Each is (shape, loss)."""

import numpy as np
import pytest

import pertools as pt

torch = pytest.importorskip("torch", reason="needs the torch extra")
jax = pytest.importorskip("jax", reason="needs JAX")
F = torch.nn.functional
jnp = jax.numpy
ACTIONS = np.random.default_rng(0).integers(4, size=(512, 1))


def huber(p, t):
    return F.smooth_l1_loss(p, t, reduction="none")


def taken(values):
    return values.gather(1, torch.from_numpy(ACTIONS[: len(values)]))


def quantile(p, t):
    errors = t[:, None, :] - p[:, :, None]
    taus = (torch.arange(p.shape[1])[:, None] + 0.5) / p.shape[1]
    return ((taus - (errors < 0).float()).abs() * huber(errors, 0 * errors)).mean(2).sum(1)


def categorical(p, t):
    return -(t.softmax(1) * p.log_softmax(1)).sum(1)


def jax_huber(errors):
    inner = jnp.minimum(jnp.abs(errors), 1.0)
    return 0.5 * inner**2 + jnp.abs(errors) - inner


def jax_categorical(p, t):
    return -(jax.nn.softmax(t) * jax.nn.log_softmax(p)).sum(-1)


RIGHT = {
    "torch Huber": ((), lambda p, t, w: (w * huber(p, t)).mean()),
    "torch sum": ((), lambda p, t, w: (w * F.mse_loss(p, t, reduction="none")).sum()),
    "torch column": ((1,), lambda p, t, w: (w.unsqueeze(1) * huber(p, t)).mean()),
    "torch squeezed": ((1,), lambda p, t, w: (w * (p - t).squeeze(1).pow(2)).mean()),
    "torch normalised": ((), lambda p, t, w: (w / w.sum() * huber(p, t)).sum()),
    "torch taken action": ((4,), lambda p, t, w: (w * huber(taken(p), taken(t))[:, 0]).mean()),
    "torch quantiles": ((32,), lambda p, t, w: (w * quantile(p, t)).mean()),
    "torch categorical": ((51,), lambda p, t, w: (w * categorical(p, t)).mean()),
    "torch clamped": ((51,), lambda p, t, w: w @ -(t * p.clamp(1e-5, 1 - 1e-5).log()).sum(1)),
    "torch detached": ((), lambda p, t, w: -(w * (t - p).detach().clamp(-1, 1) * p).mean()),
    "jax Huber": ((), lambda p, t, w: jnp.mean(w * jax_huber(t - p))),
    "jax categorical": ((51,), lambda p, t, w: jnp.mean(w / w.max() * jax_categorical(p, t))),
}
WRONG = {
    "torch unused": ((), lambda p, t, w: F.smooth_l1_loss(p, t), "unused"),
    "torch reduced first": ((), lambda p, t, w: (w * F.mse_loss(p, t)).mean(), "same weight"),
    "torch column": ((1,), lambda p, t, w: (w * huber(p, t)).mean(), "broadcast"),
    "torch taken action": ((4,), lambda p, t, w: (w * huber(taken(p), taken(t))).mean(), "matrix"),
    "torch on both sides": ((), lambda p, t, w: F.mse_loss(w * p, w * t), "squared"),
    "torch inside Huber": ((), lambda p, t, w: F.smooth_l1_loss(w * p, w * t), "nonlinearity"),
    "torch on the logits": ((51,), lambda p, t, w: categorical(w[:, None] * p, t).mean(), "nonlin"),
    "torch quantiles": ((32,), lambda p, t, w: (w[:, None] * quantile(p, t)).mean(), "broadcast"),
    "torch softmax": ((), lambda p, t, w: w.softmax(0) @ huber(p, t), "own"),
    "torch integer": ((), lambda p, t, w: (w.long() * huber(p, t)).mean(), "own"),
    "torch flipped": ((), lambda p, t, w: (w.flip(0) * huber(p, t)).mean(), "out of order"),
    "torch flat targets": ((1,), lambda p, t, w: w @ (p - t[:, 0]).pow(2).mean(1), "matrix"),
    "jax column": ((1,), lambda p, t, w: jnp.mean(w * jax_huber(t - p)), "broadcast"),
    "jax inside Huber": ((), lambda p, t, w: jnp.mean(jax_huber(w * (t - p))), "nonlinearity"),
}


def audited(name, shape, loss, **options):
    def in_torch(*arrays):
        return loss(*map(torch.from_numpy, arrays))

    return pt.audit_loss(jax.jit(loss) if name.startswith("jax") else in_torch, shape, **options)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_loss_passes(name):
    report = audited(name, *RIGHT[name], batch_sizes=[2, 8])
    assert {verdict.status for verdict in report.verdicts} == {"passed"}, report


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_loss_fails_with_its_cause(name):
    shape, loss, cause = WRONG[name]
    report = audited(name, shape, loss, batch_sizes=[2, 8])
    assert any(v.status == "failed" and cause in v.detail for v in report.verdicts), report


def test_one_item_of_a_large_batch_shows_above_the_rounding():
    assert audited("torch", *RIGHT["torch categorical"], batch_sizes=[512])
