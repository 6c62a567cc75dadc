"""Plays a seed's moves, and cuts a failing run down to the moves that matter.

`python -m tests.combined.runs 100 500` plays those seeds, which the test does not.
"""

import random
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from tests.combined import adding, drawing, editing, restoring
from tests.combined.setups import random_setup
from tests.combined.world import World

HAS_TORCH = find_spec("torch") is not None
LENGTH = 60
MOVES = {
    adding.add: 16,
    adding.write: 12,
    adding.end_episode: 3,
    adding.add_a_bad_step: 5,
    adding.add_shuffled_rows: 1,
    drawing.sample: 24,
    drawing.get: 5,
    editing.update: 12,
    editing.overwrite: 5,
    editing.change_a_flag: 3,
    editing.pin_or_remove: 6,
    editing.clear: 0.5,
    editing.set_scheme: 3,
    restoring.restore: 2.5,
}


@dataclass
class Outcome:
    log: list[str]
    reached: set[str]
    error: Exception | None


def plan(seed):
    """Each move has a seed of its own, so it stays much the same when others are left out."""
    rng = random.Random(seed)
    setup = random_setup(rng)
    if setup.storage == "device" and not HAS_TORCH:
        setup = replace(setup, storage="memory")
    moves = rng.choices(list(MOVES), list(MOVES.values()), k=LENGTH)
    return setup, [(move, rng.getrandbits(32)) for move in moves]


def play(seed, setup, moves):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*signal.*doubt")  # No call may have given it yet.
        world = World(setup, seed, Path(folder))
        try:
            for move, own_seed in moves:
                move(world, random.Random(own_seed))
                world.compare()
        except Exception as error:
            return Outcome(world.log, world.reached, error)
        finally:
            world.close()
    return Outcome(world.log, world.reached, None)


def _symptom(error):
    return type(error), str(error)[:8]


def shrunk(seed, setup, moves, outcome):
    """The outcome of a run that fails alike, and from which no single move can be left out."""
    size = len(moves) // 2
    while size:
        count = len(moves)
        for start in reversed(range(0, count, size)):
            fewer = moves[:start] + moves[start + size :]
            tried = play(seed, setup, fewer)
            if _symptom(tried.error) == _symptom(outcome.error):
                moves = fewer
                outcome = tried
        if size > 1 or len(moves) == count:
            size //= 2
    return outcome


def check(seed):
    """Returns the features that the seed reached."""
    setup, moves = plan(seed)
    outcome = play(seed, setup, moves)
    if outcome.error:
        outcome = shrunk(seed, setup, moves, outcome)
        lines = [f"seed {seed}", str(setup), *outcome.log, str(outcome.error)]
        raise AssertionError("\n".join(lines)) from outcome.error
    return outcome.reached


if __name__ == "__main__":
    failures = 0
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(seed)
        except AssertionError:
            failures += 1
            traceback.print_exc()
    sys.exit(f"{failures} seeds failed" if failures else 0)
