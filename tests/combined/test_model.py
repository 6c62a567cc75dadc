"""Random runs that combine the buffer's features, against the plain Python of `oracle/`.

A seed chooses a setup (`setups.py`) and some moves (`runs.py`). After each move all that can be
seen of the buffers must be as the oracle has it (`world.py`), also where the call was refused.
"""

from tests.combined.features import FEATURES
from tests.combined.runs import HAS_TORCH, check

SEEDS = range(60)


def test_runs_agree_with_the_oracle_and_reach_every_feature():
    reached = set().union(*map(check, SEEDS))
    assert reached == (FEATURES if HAS_TORCH else FEATURES - {"storage device"})
