"""Random runs that combine the buffer's features, against the plain Python of `oracle/`.

A seed chooses a setup (`setups.py`) and some moves (`runs.py`). After each move all that can be
seen of the buffers must be as the oracle has it (`world.py`), also where the call was refused.
"""

from functools import cache

import pytest

from tests.combined.features import FEATURES
from tests.combined.runs import HAS_TORCH, check

SEEDS = range(60)
reached_by = cache(check)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_agrees_with_the_oracle(seed):
    assert reached_by(seed) <= FEATURES


def test_the_seeds_reach_every_feature():
    missing = FEATURES.difference(*map(reached_by, SEEDS))
    assert missing == (set() if HAS_TORCH else {"storage device"})
