import ast
import re

import numpy as np
import pytest

import pertools as pt


def linked(**keywords):
    return pt.ReplayBuffer(200, seed=0, episodes=pt.Episodes(), **keywords)


def store(buffer, steps, one_by_one=False):
    """Columns enter by one `extend`, or by an `add` for each row."""
    if not one_by_one:
        buffer.extend(steps)
        return buffer
    for row in zip(*steps.values(), strict=True):
        buffer.add(dict(zip(steps, row, strict=True)))
    return buffer


def lengths(buffer):
    """The lengths of the stored episodes, oldest first."""
    mask = buffer.get(buffer.ids(), view=pt.Window(1, before=1))["mask"]
    return np.diff([*np.flatnonzero(~np.asarray(mask)[:, 0]), len(buffer)]).tolist()


def returns(buffer, n=3, gamma=0.5):
    data = buffer.get(buffer.ids(), view=pt.NStep(n, gamma))
    return data["reward"].tolist(), data["discount"].tolist()


def suggested(steps, **keywords):
    """The `end_flags` that the refusal of these steps ends with."""
    buffer = linked(**keywords)
    with pytest.raises(ValueError, match="end_flags=") as refusal:
        buffer.extend(steps)
    assert (len(buffer), buffer.layout) == (0, None)
    return ast.literal_eval(re.findall(r"end_flags=(\{.*?\})", str(refusal.value))[-1])
