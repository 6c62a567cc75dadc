import numpy as np
import pytest

import pertools as pt


@pytest.mark.parametrize("alpha", [1e-9, 0.3, 0.5, 0.6, 0.7, 0.999, 1.0, 2.0, 7.3])
def test_masses_are_within_a_few_last_places_of_the_c_library(alpha):
    rng, reach = np.random.default_rng(0), 140 / max(alpha, 1)
    priorities = np.concatenate([10 ** rng.uniform(-reach, reach, 5000), rng.uniform(0, 3, 5000)])
    sampler = pt.Sampler(len(priorities) + 1, pt.Proportional(alpha=alpha, eps=0))
    sampler.extend(len(priorities), priorities)
    sampler.add(1.0)  # Its mass is exactly 1, so dividing by its probability removes the total.
    probabilities = sampler.columns()["probability"]
    masses = probabilities[:-1] / probabilities[-1]
    np.testing.assert_allclose(masses, priorities**alpha, rtol=8e-16 * max(alpha, 1))


def test_subnormal_priorities_have_their_mass():
    priorities = np.array([5e-324, 1e-310, 1e-300])
    sampler = pt.Sampler(3, pt.Proportional(alpha=0.1, eps=0))
    sampler.extend(3, priorities)
    expected = priorities**0.1 / (priorities**0.1).sum()
    np.testing.assert_allclose(sampler.columns()["probability"], expected, rtol=1e-14)


def test_a_mass_too_small_for_a_float_is_zero():
    sampler = pt.Sampler(2, pt.Proportional(alpha=50, eps=0), seed=0)
    sampler.extend(2, [1e-200, 1.0])
    assert sampler.columns()["probability"].tolist() == [0, 1]
