"""Kills and replaces actors while a learner draws and saves, and checks every item that arrives.

Each actor numbers its items. They must arrive whole, once, in order and linked to that actor's own,
and at least as far as its last call that returned. Run it with
`python -m experiments.audits.actor_soak`.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import pertools as pt

CAPACITY, WIDTH = 2**17, 64
PATIENCE = 300  # seconds for a new actor's first call


def items_of(actor: Any, serials: Any) -> dict[str, Any]:
    body = (np.asarray(actor) * 7919 + serials)[:, None] * np.arange(1, WIDTH + 1)
    return {"actor": actor + 0 * serials, "serial": serials, "body": body}


def act(client: Any, actor: int, added: Any) -> None:
    rng, serial = np.random.default_rng(actor), 0
    while True:
        for n in rng.choice([1, 7, 64, 2000], 3):  # The largest makes the spool grow.
            items = items_of(actor, np.arange(serial, serial := serial + n))
            if n < 2000 and rng.random() < 0.5:
                for i in range(n):
                    client.add({name: column[i] for name, column in items.items()})
                    added.value += 1
            else:
                client.extend(items, rng.random(n))
                added.value += n


def drain(buffer: pt.ReplayBuffer, arrived: Counter[int]) -> None:
    """Check the stored items, count them by actor, and remove them."""
    with buffer.lock:
        if not len(buffer):
            return
        pairs = buffer.get(buffer.ids(), view=pt.Window(2))
        added = buffer.sampler.added
        buffer.clear()
    actors, serials = pairs["actor"][:, 0], pairs["serial"][:, 0]
    assert np.array_equal(pairs["body"][:, 0], items_of(actors, serials)["body"]), "a torn item"
    for actor in np.unique(actors).tolist():
        rows = np.flatnonzero(actors == actor)
        due = arrived[actor] + np.arange(len(rows))
        assert np.array_equal(serials[rows], due), f"actor {actor}: an item is missing or doubled"
        following = pairs["mask"][rows, 1] & (pairs["actor"][rows, 1] == actor)
        following &= pairs["serial"][rows, 1] == due + 1
        assert following[:-1].all(), f"actor {actor}: a step is not linked to its next"
        arrived[actor] += len(rows)
    assert arrived.total() == added, "the buffer overflowed before it was checked"


def soak(kills: int, actors: int = 3, seed: int = 0, method: str = "forkserver") -> dict[str, int]:
    """Counts of what was checked. A fault raises an `AssertionError`."""
    context: Any = multiprocessing.get_context(method)
    if method == "forkserver":
        context.set_forkserver_preload(["pertools.serving"])
    buffer = pt.ReplayBuffer(CAPACITY, episodes=pt.Episodes(), end_flags={})
    rng = np.random.default_rng(seed)
    marks: list[Any] = []
    arrived, running = Counter[int](), {}
    # One draw an add is what keeps the actors from overflowing the buffer between two checks.
    with pt.serve(buffer, 1, gather=4096) as server, tempfile.TemporaryDirectory() as folder:

        def start() -> None:
            actor, mark = len(marks), context.RawValue("q")
            marks.append(mark)
            running[actor] = context.Process(target=act, args=(server.client(), actor, mark))
            running[actor].start()

        def learn() -> None:
            server.wait(4096, PATIENCE)
            buffer.update(buffer.sample(4096).ids, rng.random(4096))

        try:
            with suppress(TimeoutError):  # Adds are held only once the learner has begun.
                server.wait(4096, timeout=0)
            for _ in range(actors):
                start()
            for kill in range(kills):
                victim, deadline = int(rng.choice(list(running))), time.monotonic() + PATIENCE
                while True:
                    for _ in range(rng.integers(1, 8)):
                        learn()
                    if marks[victim].value:
                        break
                    assert time.monotonic() < deadline, f"actor {victim} is blocked"
                    drain(buffer, arrived)
                time.sleep(rng.exponential(0.002))
                assert running[victim].is_alive(), f"actor {victim} failed"
                running[victim].kill()
                running.pop(victim).join()
                start()
                if kill % 10 == 0:
                    buffer.save(path := Path(folder, "checkpoint"))
                    saved = pt.ReplayBuffer.load(path)
                    drain(saved, arrived.copy())
                drain(buffer, arrived)
        finally:
            for process in running.values():
                process.kill()
                process.join()
    drain(buffer, arrived)
    for actor, mark in enumerate(marks):
        assert arrived[actor] >= mark.value, f"actor {actor}: added items were lost"
    return {"kills": kills, "arrived": arrived.total(), "added": sum(m.value for m in marks)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--method", choices=("forkserver", "fork", "spawn"), default="forkserver")
    counts = soak(**vars(parser.parse_args()))
    print(", ".join(f"{count:,} {name}" for name, count in counts.items()), "and no fault")
