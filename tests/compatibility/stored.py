"""Writes one of everything that users store: `python -m tests.compatibility.stored FOLDER`.

Run it into a new folder beside this file when a format changes. Existing folders never change.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np

import pertools as pt

STEPS, CAPACITY, GAMMA = 30, 16, 0.5
SCHEMES = {
    "proportional": pt.Proportional(beta=pt.Linear(0.4, 1.0, steps=50)),
    "rank": pt.RankBased(draw="iid", normalize="buffer"),
    "pser": pt.PSER(),
}
STUDY = """version = 1
seeds = 2
workload = { type = "cliffwalk", states = 3, batch_size = 4 }
recorder = { enabled = false }
grid.alpha = [0.5, 1.0]

[[arms]]
scheme = "Uniform"

[[arms]]
scheme = "Proportional"
beta = { type = "Linear", start = 0.4, end = 1.0, steps = 100 }
"""


def frames(t):
    return (np.arange(t, t + 2)[:, None, None] * 7 + np.arange(12).reshape(3, 4)).astype(np.uint8)


def play(buffer, start, stop):
    """One long episode through the buffer's writer. Returns what was drawn."""
    drawn = []
    for t in range(start, stop):
        step = {"t": t, "obs": frames(t), "next_obs": frames(t + 1), "note": f"step №{t}"}
        buffer.writers["StepWriter"].add(step | {"reward": float(t), "terminated": False})
        if len(buffer):
            batch = buffer.sample(3)
            buffer.update(batch.ids, buffer.get(batch.ids)["t"] % 5 - 1.5)
            drawn.append([batch.ids.tolist(), batch.weights.tolist()])
    return drawn


def played(scheme, *parts, recorder=None):
    storage = [pt.Frames(axis=0), *parts]
    buffer = pt.ReplayBuffer(CAPACITY, scheme, seed=0, storage=storage, recorder=recorder)
    pt.StepWriter(buffer, pt.NStep(2, GAMMA))
    play(buffer, 0, STEPS)
    return buffer


def write(folder):
    folder.mkdir()
    continuations = {}
    for name, scheme in SCHEMES.items():
        recorder = pt.Recorder(folder=folder / "recording") if name == "proportional" else None
        buffer = played(scheme, recorder=recorder)
        buffer.save(folder / f"{name}.checkpoint")
        if recorder:
            recorder.flush()
        continuations[name] = play(pickle.loads(pickle.dumps(buffer)), STEPS, STEPS + 5)
    (folder / "continuations.json").write_text(json.dumps(continuations) + "\n")
    (folder / "rank.pickle").write_bytes(pickle.dumps(played(SCHEMES["rank"])))
    played(SCHEMES["rank"], pt.Disk(folder / "rank.disk")).close()
    objects = pt.ReplayBuffer(2, pt.DictPriority(), storage=pt.Objects())
    objects.extend([{1, 2}, None], [3.0, -4.0])
    objects.save(folder / "objects.checkpoint")
    (folder / "study.toml").write_text(STUDY)
    pt.study.run(folder / "study.toml", folder / "results", report=False)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
