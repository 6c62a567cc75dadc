"""How concentrated the draws are, from one look at the stored items."""

import numpy as np
from numpy.typing import NDArray

from pertools.record import tables
from pertools.record.tables import Columns, Rows

Floats = NDArray[np.float64]

LORENZ_POINTS = np.linspace(0, 1, 101)


def gini(ascending: Floats) -> float:
    """0 when all values are equal, towards 1 when one holds everything."""
    count, total = len(ascending), ascending.sum()
    if total == 0 or ascending[0] == ascending[-1]:
        return 0.0
    return float((np.arange(1 - count, count, 2) * ascending).sum() / (count * total))


def lorenz_curve(ascending: Floats, fractions: Floats) -> Floats:
    """The share of the total that each smallest fraction of the values holds."""
    running = np.concatenate([[0.0], np.cumsum(ascending)])
    if running[-1] == 0:
        return fractions
    return np.interp(fractions * len(ascending), np.arange(len(running)), running / running[-1])


def normalized(masses: Floats) -> Floats:
    """Probabilities in proportion to the masses, and equal ones where all are 0."""
    largest = masses.max()
    scaled = masses / largest if largest > 0 else np.ones(len(masses))
    return scaled / scaled.sum()


def summary(items: Columns, step: int, size: int, share_seen: float) -> Rows:
    """A row of the `distribution` table. `items` is `share_seen` of those that can be drawn."""
    count = len(items["id"])
    probability = normalized(items["probability"])
    ascending = np.sort(probability)
    positive = ascending[np.searchsorted(ascending, 0, side="right") :]
    replays = np.sort(items["replays"])
    priorities = np.sort(items["priority"])
    ess = 1 / np.square(positive).sum()
    whole, part = divmod(count, 100)
    top = ascending[count - whole :].sum() + ascending[count - whole - 1] * part / 100
    row = {
        "step": step,
        "size": size,
        "looked": count,
        "entropy": abs((positive * np.log(positive)).sum()) - np.log(share_seen),
        "ess": ess / share_seen,
        "ess_fraction": ess / count,
        "gini": gini(ascending),
        "top1_mass": top,
        "zero_probability": 1 - len(positive) / count,
        "never_replayed": np.count_nonzero(replays == 0) / count,
        "replay_gini": gini(replays.astype(np.float64)),
        "age_drawn": (probability * items["age"]).sum(),
        "age_uniform": items["age"].mean(),
        "priority_median": priorities[(count - 1) // 2] / 2 + priorities[count // 2] / 2,
        "priority_max": priorities[-1],
    }
    return tables.make("distribution", row)


def lorenz(items: Columns) -> Rows:
    curves = {
        "items": LORENZ_POINTS,
        "replays": lorenz_curve(np.sort(items["replays"]).astype(np.float64), LORENZ_POINTS),
        "probability": lorenz_curve(np.sort(normalized(items["probability"])), LORENZ_POINTS),
    }
    return tables.make("lorenz", curves)
