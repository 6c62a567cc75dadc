import numpy as np

import pertools as pt
from experiments.examples.cliffwalk_njit import compiled_learn, learn


def test_the_compiled_loop_learns_what_its_python_twin_learns():
    updates, q = compiled_learn(pt.Sampler(128, seed=0), 6)
    np.testing.assert_equal((updates, q), learn(pt.Sampler(128, seed=0), 6))
    assert q.argmax(axis=1).tolist() == [0, 1, 0, 1, 0, 1]
