"""Which item a full buffer takes, and which it gives up. `setups.py` tries each of these rules.

A rule names all the items that may leave, so one that leaves the choice open needs no knowledge of
slots or of the random stream: the buffer's own choice is followed if it is among them.
"""

from math import isclose


def oldest(items):
    return [min(items, key=lambda item: item.number)]


def lowest(items):
    least = min(item.priority for item in items)
    return [item for item in items if isclose(item.priority, least, rel_tol=1e-12)]


EVICTIONS = {"oldest": oldest, "lowest": lowest, "random": list}
ADMISSIONS = {"oldest": "always", "lowest": "if_higher", "random": "reservoir"}  # by eviction


def may_take(law, item, unpinned):
    """The answers that a full buffer may give to a new item."""
    if item.pinned or law.admit == "always":
        return [True]
    if law.admit == "reservoir":
        return [True, False]
    least = lowest(unpinned)[0].priority
    if item.priority != least and isclose(item.priority, least, rel_tol=1e-12):
        return [True, False]
    return [item.priority > least]


def leaver(law, pools, kept):
    """The rule may apply to any of the `pools`. `kept` are the tags that the real buffer holds."""
    allowed = [item for pool in pools for item in EVICTIONS[law.evict](pool)]
    return next((item for item in allowed if item.tag not in kept), allowed[0])
