"""Made-up steps, and the way between pertools' nested arrays and the oracle's flat lists."""

from math import isclose

import numpy as np

from tests.combined.oracle.episodes import MARKINGS

MOST_GAPS = 6  # A stream is refused for more than 8 in 64 links.


def image(position):
    """Two frames, of which the next position shares one."""
    return [[[at % 251, 1], [at // 251 % 251, 2]] for at in (position, position + 1)]


def keys_of(setup):
    numbers = range(-setup.capacity, setup.capacity)
    return list(map(str, numbers) if setup.key == "text" else numbers)


class Environment:
    def __init__(self, setup, tags):
        self.setup = setup
        self.tags = tags
        self.episode = 0
        self.gaps = 0
        self.reset()

    def reset(self):
        self.episode += 1
        self.is_first = True
        self.position = 100 * next(self.tags)

    def jump(self):
        """Move on without a step or a marker, while the gaps are few enough to be taken."""
        if self.gaps < MOST_GAPS:
            self.gaps += 1
            self.position += 3

    def step(self, rng):
        end = rng.choices([None, "terminated", "truncated", "gap"], [16, 2, 2, 1])[0]
        marks = {
            "terminated": end == "terminated",
            "truncated": end == "truncated",
            "done": end in ("terminated", "truncated"),
            "continues": float(end != "terminated"),
            "starts": self.is_first,
            "episode": self.episode,
        }
        meanings = MARKINGS[self.setup.marking]
        step = {"tag": next(self.tags), "reward": rng.randrange(-8, 9) / 4, "state": 0.5}
        for name, at in (("obs", self.position), ("next_obs", self.position + 1)):
            step[f"{name}.achieved_goal"] = at
            step[f"{name}.desired_goal"] = -1
            step[f"{name}.image"] = image(at)
        step |= {name: marks[meaning] for name, meaning in meanings.items()}
        if self.setup.key:
            step["key"] = rng.choice(keys_of(self.setup))
        if self.setup.has_objects:
            step["moves"] = list(range(rng.randrange(3)))
        self.position += 1
        self.is_first = False
        if end == "gap" or (end and not meanings):
            self.jump()
        elif end:
            self.reset()
        return step


def _nested(leaves):
    item = {}
    for name, value in leaves.items():
        outer, _, inner = name.rpartition(".")
        (item.setdefault(outer, {}) if outer else item)[inner] = value
    return item


def _leaf(name, value):
    return np.array(value, np.uint8) if name.endswith("image") else value


def item_of(step):
    return _nested({name: _leaf(name, value) for name, value in step.items()})


def columns_of(steps):
    return item_of({name: [step[name] for step in steps] for name in steps[0]})


def _listed(value):
    """A sequence of objects is an array within an array."""
    if isinstance(value, list | np.ndarray) and len(value) and isinstance(value[0], np.ndarray):
        return [row.tolist() for row in value]
    return value


def _flat(data, prefix=""):
    for name, value in data.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{name}.")
        else:
            yield prefix + name, _listed(value.tolist())


def rows_of(data):
    columns = dict(_flat(data))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_close(got, wanted, tolerance):
    if got == wanted:
        return True
    if isinstance(got, list) and isinstance(wanted, list) and len(got) == len(wanted):
        return all(_is_close(*pair, tolerance) for pair in zip(got, wanted, strict=True))
    are_numbers = isinstance(got, float) and isinstance(wanted, float | int)
    return are_numbers and isclose(got, wanted, rel_tol=tolerance)


def agree(what, got, wanted, tolerance=1e-9):
    assert _is_close(got, wanted, tolerance), f"{what}:\n  pertools {got}\n  oracle   {wanted}"


def rows_agree(what, got, wanted):
    agree(f"{what}: fields", sorted(got), sorted(wanted))
    for name in wanted:
        agree(f"{what}: {name}", got[name], wanted[name])
