import pytest

pytest.importorskip("torch")

from experiments.examples.bit_flipping import SCHEMES, train


def test_a_small_task_is_learnt_only_with_hindsight():
    with_it, without = (train(SCHEMES["prioritized"], h, 12, 700, seed=0) for h in (True, False))
    assert with_it > 0.7 > 0.2 > without
