"""Moves that change what is stored: errors, fields, pins, the scheme."""

from math import nan

import numpy as np

from tests.combined.adding import random_error
from tests.combined.data import rows_of
from tests.combined.drawing import compare_row, random_source, random_window
from tests.combined.oracle.turnover import EVICTIONS
from tests.combined.setups import NORMALIZATIONS, SCHEMES, random_law, scheme_of


def _recent(world, rng, known):
    """Ids with duplicates among them, and some whose items have left."""
    return rng.choices(list(known)[-world.setup.capacity - 3 :], k=rng.randint(1, 5))


def _targets(world, rng, source):
    """Ids, and their mask if they are those of windows."""
    ids = _recent(world, rng, source.known)
    stored = [item_id for item_id in ids if source.known[item_id][1].is_stored]
    if not (world.setup.episodes and stored) or rng.random() < 0.5:
        return np.array(ids), None
    view = random_window(rng, ids=True)
    data = source.door.get(stored, view=view)
    for item_id, row in zip(stored, rows_of(data), strict=True):
        compare_row(world, source, *source.known[item_id], view, row)
    return np.array(data["ids"].tolist()), np.array(data["mask"].tolist())


def _values(ids, make):
    """With NaN at the padding, which must never be read."""
    return np.reshape([nan if item_id < 0 else make() for item_id in ids.flat], ids.shape)


def _log(world, source, method, ids, *values):
    tags = [source.known[item_id][1].tag if item_id >= 0 else None for item_id in ids.flat]
    shown = ", ".join(str(None if each is None else each.ravel().tolist()) for each in values)
    world.log.append(f"{source.name}.{method}(ids of {tags} in shape {ids.shape}, {shown})")


def update(world, rng):
    source = random_source(world, rng)
    if not source.known:
        return
    ids, mask = _targets(world, rng, source)
    doubts = _values(ids, lambda: rng.choice([0.5, 1.5])) if rng.random() < 0.4 else None
    is_signal_alone = doubts is not None and rng.random() < 0.4
    errors = None if is_signal_alone else _values(ids, lambda: random_error(rng))
    keywords = {} if doubts is None else {"signals": {"doubt": doubts}}
    _log(world, source, "update", ids, errors, doubts)
    if errors is not None and mask is None and rng.random() < 0.15:
        errors[-1] = nan
        world.refuses("one bad row", lambda: source.door.update(ids, errors, **keywords))
        return
    if mask is not None:
        keywords["mask"] = mask
        world.reach(f"mask on a {source.kind}")
    source.door.update(ids, errors, **keywords)
    for part in source.shares:
        own = np.reshape([i >= 0 and source.known[i][0] is part for i in ids.flat], ids.shape)
        items = [source.known[item_id][1] for item_id in ids[own]]
        given = [None if each is None else each[own].tolist() for each in (errors, doubts)]
        part.model.update(items, *given)
        if not all(item.is_stored for item in items):
            world.reach("a late update")
        if items and is_signal_alone and part.model.law.kind == "signal":
            world.reach("a signal alone")
    world.reach(f"update on a {source.kind}")


def overwrite(world, rng):
    source = random_source(world, rng)
    if not source.known or world.setup.sequences:
        return
    ids, mask = _targets(world, rng, source)
    name = rng.choice(["state", "reward"])
    values = _values(ids, lambda: rng.randrange(16) / 4)
    _log(world, source, f"set {name}", ids, values)
    if (ids < 0).any() and rng.random() < 0.3:
        flat = {name: np.nan_to_num(values).ravel()}
        world.refuses("padding without a mask", lambda: source.door.set(ids.ravel(), flat))
        return
    source.door.set(ids, {name: values}, **({} if mask is None else {"mask": mask}))
    for item_id, value in zip(ids[ids >= 0], values[ids >= 0].tolist(), strict=True):
        source.known[item_id][1].fields[name] = value
    world.reach(f"set on a {source.kind}")


def change_a_flag(world, rng):
    source = random_source(world, rng)
    stored = [item_id for item_id, (_, item) in source.known.items() if item.is_stored]
    if not (stored and world.setup.episodes and world.marks.end_fields):
        return
    ended = [item_id for item_id in stored if world.marks.ends(source.known[item_id][1].fields)]
    lowers = bool(ended) and rng.random() < 0.3
    item_id = rng.choice(ended if lowers else stored)
    _, item = source.known[item_id]
    names = world.marks.end_fields if lowers else [rng.choice(world.marks.end_fields)]
    fields = {name: float(lowers) if name == "masks" else not lowers for name in names}
    world.log.append(f"{source.name}.set(ids of [{item.tag}], {fields})")
    columns = {name: [value] for name, value in fields.items()}
    if lowers:
        world.refuses("taking an end back", lambda: source.door.set([item_id], columns))
        return
    source.door.set([item_id], columns)
    item.fields |= fields
    item.ends = True
    world.reach("a flag raised")


def pin_or_remove(world, rng):
    part = rng.choice(world.parts)
    if not part.known:
        return
    ids = _recent(world, rng, part.known)[:3]
    items = [part.known[item_id] for item_id in ids]
    action = rng.choice(["pin", "unpin", "remove"])
    world.log.append(f"{part.name}.{action}(ids of {[item.tag for item in items]})")
    if action == "remove":
        part.buffer.remove(ids)
        part.model.remove(items)
    else:
        part.buffer.pin(ids, action == "pin")
        for item in items:
            item.pinned = action == "pin"
    world.reach(action)


def clear(world, rng):
    part = rng.choice(world.parts)
    world.log.append(f"{part.name}.clear()")
    part.buffer.clear()
    part.model.remove(part.model.items)
    for actor in part.actors:
        for stream in actor.streams if actor.client is None else ():
            stream.discard()
    world.reach("clear")


def set_scheme(world, rng):
    part = rng.choice(world.parts)
    # Steps that were stored without links cannot be given any.
    kinds = [kind for kind in SCHEMES if kind != "pser" or part.model.links_steps]
    evictions = ["oldest"] if world.setup.must_evict_oldest else list(EVICTIONS)
    normalize = rng.choice([world.setup.laws[0].normalize] * 4 + NORMALIZATIONS)
    law = random_law(
        rng, kinds, evictions, normalize, not part.model.has_links or rng.random() < 0.2
    )
    scheme = scheme_of(law)
    world.log.append(f"{part.name}.set_scheme({scheme})")
    if world.allows(lambda: part.model.set_law(law), lambda: part.buffer.set_scheme(scheme)):
        part.buffer.set_scheme(scheme)
        world.reach("set_scheme")
