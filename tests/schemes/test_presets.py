from functools import partial

import numpy as np
import pytest

import pertools as pt
from experiments.audits.peers import mean_weight, trace
from pertools.auditing.subjects import PEERS, Cpprb, pertools_subject


def installed(name):
    pytest.importorskip(PEERS[name].needs, reason=f"{name} is not installed")
    return PEERS[name]


@pytest.mark.parametrize("name", PEERS)
def test_the_real_library_follows_its_preset(name):
    make = partial(installed(name), copy=True) if name == "cpprb" else installed(name)
    # cpprb takes no seed, so a false alarm must be out of the question.
    pt.assert_sampler(make, getattr(pt.presets, name)(), effort=0.3, false_alarm=1e-9)


def test_the_audit_tells_one_library_from_anothers_preset():
    report = pt.audit(installed("cpprb"), pt.presets.tianshou(), effort=0.1)
    assert {"batches", "weights"} <= {v.check for v in report.verdicts if not v.passed}


def test_cpprb_overwrites_a_kept_batch():
    installed("cpprb")
    report = pt.audit(Cpprb, Cpprb.expect, effort=0.1, false_alarm=1e-9)
    assert [v.check for v in report.verdicts if not v.passed] == ["arrays"]


@pytest.mark.parametrize(("name", "expected"), [("cpprb", 0.15), ("tianshou", 0.51)])
def test_mean_weights_on_the_cartpole_errors(name, expected):
    make = pertools_subject(getattr(pt.presets, name)())
    assert mean_weight(make, trace()) == pytest.approx(expected, abs=0.01)


def test_dqn_zoo_mixes_in_uniform_draws_and_has_no_eps():
    buffer = pt.ReplayBuffer(3, pt.presets.dqn_zoo(alpha=0.5), seed=0)
    buffer.extend({"x": np.arange(3)}, errors=[0.0, -1.0, 9.0])
    expected = 0.999 * np.array([0, 0.25, 0.75]) + 0.001 / 3
    np.testing.assert_allclose(buffer.snapshot()["probability"], expected)
    batch = buffer.sample(64)
    weights = expected[batch.data["x"]] ** -0.4
    np.testing.assert_allclose(batch.weights, weights / weights.max(), rtol=1e-6)


def test_any_keyword_can_be_overridden():
    assert pt.presets.torchrl(eps=0.5, alpha=1) == pt.Proportional(
        eps=0.5, alpha=1, draw="iid", normalize="buffer"
    )
