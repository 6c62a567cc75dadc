"""Stores what a release's users can store: `python -m tests.compatibility.frozen FOLDER`.

`release_0.1/` was written by version 0.1.0 (commit 283becc) and never changes. Each case is a
function that makes an object and one that goes on using it. `continuations.json` has what the
second returned for the object that was never stored.
"""

import dataclasses
import gzip
import json
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np

import pertools as pt
from tests.compatibility import names, own
from tests.compatibility.own import error_of, true_errors

CAPACITY, STORED_AT, END = 12, 20, 28
ANNEALED = pt.Linear(0.4, 1.0, steps=50)


def as_stored(name):
    """The name under which the stored files have a setting or a column that has been renamed."""
    return {"own_fade": "fade", "own_signals": "signals", "workload_task": "task"}.get(name, name)


def plain(value):
    """As JSON holds it, with the types that a user would see."""
    if isinstance(value, np.ndarray):
        return {"dtype": str(value.dtype), "values": plain(value.tolist())}
    if isinstance(value, dict):
        return {str(key): plain(part) for key, part in value.items()}
    if dataclasses.is_dataclass(value):
        fields = {as_stored(f.name): getattr(value, f.name) for f in dataclasses.fields(value)}
        return {"type": type(value).__name__, **plain(fields)}
    if hasattr(value, "_asdict"):
        return {"type": type(value).__name__, **plain(value._asdict())}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if hasattr(value, "columns"):
        return plain(value.to_dict("list"))
    if isinstance(value, Path):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def replay(buffer, t):
    """One learner's step. Returns what it drew."""
    if not buffer.sampler.drawable:
        return None
    batch = buffer.sample(min(3, buffer.sampler.drawable))
    buffer.update(batch.ids, error_of(t + np.arange(len(batch.ids))))
    return [batch.ids.tolist(), batch.weights.tolist(), batch.probabilities.tolist()]


def play(buffer, step, start, stop):
    drawn = []
    for t in range(start, stop):
        step(buffer, t)
        drawn.append(replay(buffer, t))
    return drawn


def go_on(buffer, step):
    found = {"scheme": plain(buffer.scheme), "stored": plain(buffer.snapshot())}
    if len(buffer):
        found["items"] = plain(buffer.at(slice(None)))
    found["drawn"] = play(buffer, step, STORED_AT, END)
    found["items_later"] = plain(buffer.at(slice(-4, None)))
    if buffer.recorder is not None:
        found["recorder"] = recorded(buffer.recorder)
    return found


def recorded(recorder):
    """Of later looks only the steps, since the point of the loop at which they fall may move."""
    tables = {"batches": recorder.batches(), "items": recorder.items()}
    for name in ("distribution", "staleness"):
        looks = getattr(recorder, name)()
        tables[name], tables[f"{name}_steps"] = looks[looks.step < STORED_AT], looks[["step"]]
    return plain(tables)


def add(buffer, t):
    buffer.add({"t": t, "done": t % 7 == 6}, error_of(t) if t % 3 else None)


def buffer_case(scheme=None, step=add, prepare=None, played=STORED_AT, **options):
    def make(**more):
        buffer = pt.ReplayBuffer(CAPACITY, scheme or pt.Proportional(), seed=0, **options | more)
        if prepare:
            prepare(buffer)
        play(buffer, step, 0, played)
        return buffer

    return make, partial(go_on, step=step)


# Schemes

SCHEMES = {
    "uniform": pt.Uniform(),
    "uniform_distinct": pt.Uniform(draw="without_replacement"),
    "proportional": pt.Proportional(alpha=pt.Linear(0.8, 0.2, 30, jumps=6), beta=ANNEALED),
    "clipped": pt.Proportional(clip=1.5, initial="mean", normalize="none", evict="lowest"),
    "share_of_total": pt.Proportional(initial=pt.ShareOfTotal(3, 50.0), normalize="buffer"),
    "rank": pt.RankBased(beta=ANNEALED),
    "deque": pt.DequePriority(),
    "dict": pt.DictPriority(),
    "lap": pt.LAP(kappa=0.5),
    "pser": pt.PSER(),
    "ere": pt.ERE(updates=5, min_window=3),
    "cer": pt.CER(),
    "relo": pt.ReLo(),
    "curious": pt.CuriousReplay(),
    "curious_alpha_1": pt.CuriousReplay(alpha=1),
    "mixing": pt.UniformMixing(share=0.3),
    "own_tiring": own.Tiring(beta=own.Approach(10.0)),
    "own_clashing": own.Clashing(own_fade=0.8, own_signals=3),
    "own_smoothed": own.Smoothed(),
}


# Storage


def film(t):
    return (np.arange(t, t + 2)[:, None, None] * 7 + np.arange(9).reshape(3, 3)).astype(np.uint8)


def add_nested(buffer, t):
    buffer.add(own.Step({"x": np.full(2, t, np.float32), "pair": (t, t % 2 == 0)}, t / 2))


def add_mixed(buffer, t):
    item = {"obs": film(t), "next_obs": film(t + 1), "wide": np.arange(3.0) + t}
    buffer.add(item | {"note": f"step №{t}", "moves": [t] * (t % 3)})


def add_and_remove(buffer, t):
    new = buffer.add({"t": t}, drawable=t % 5 != 0)
    if t % 4 == 3:
        buffer.remove(buffer.ids([1]))
    if t % 10 == 0:
        buffer.sampler.set_drawable([new])


MIXED = [pt.Frames(axis=0), pt.Objects("moves"), pt.Finite("wide")]
STORAGE = {
    "empty": buffer_case(played=0),
    "example": buffer_case(played=0, example={"t": np.float32(0), "done": False}),
    "nested": buffer_case(step=add_nested),
    "removed": buffer_case(pt.RankBased(), add_and_remove),
    "finite": buffer_case(storage=pt.Finite()),
    "objects": buffer_case(step=add_nested, storage=pt.Objects(copy=False)),
    "mixed": buffer_case(step=add_mixed, storage=MIXED),
}


# Writers, each with steps that are still pending


def write_step(buffer, t):
    step = {"obs": t, "state": -t, "reward": t / 4, "next_obs": t + 1, "terminated": t % 9 == 8}
    for writer in buffer.writers.values():
        writer.add(step | {"truncated": t == 13})


def write_vector_step(buffer, t):
    obs = np.array([t, 100 + t])
    step = {"obs": obs, "r": obs / 4, "s2": obs + 1, "done": obs % 7 == 3}
    buffer.writers["StepWriter"].add(step, mask=[True, t % 4 > 0])


def write_env_step(buffer, t):
    writer, obs = buffer.writers["EnvWriter"], np.array([[t], [100 + t]], np.float32)
    if t == 0:
        writer.reset(obs - 1)
    # The second environment's episode ends with the last step before it is stored.
    terminated, truncated = np.array([t % 8 == 7, False]), np.array([False, t % 5 == 4])
    info = {"final_obs": obs + 0.5}
    writer.step(np.array([t % 2, 1]), obs, obs[:, 0] / 4, terminated, truncated, info)
    if writer.autoreset == "disabled" and (terminated | truncated).any():
        writer.reset(-obs, terminated | truncated)


def two_writers(buffer):
    pt.StepWriter(buffer, pt.NStep(2, 0.5), name="short")
    pt.StepWriter(buffer, pt.NStep(4, 0.5), name="long")


def env_case(autoreset, scheme=None, **cutting):
    writer = partial(pt.EnvWriter, num_envs=2, autoreset=autoreset, **cutting)
    return buffer_case(scheme, write_env_step, writer)


N_STEP = pt.NStep(3, 0.5)
RENAMED = pt.NStep(3, 0.5, reward="r", from_last=("s2",))
SEQUENCES = pt.Sequences(4, overlap=2, first_only=("state",))
WRITERS = {
    "two_writers": buffer_case(None, write_step, two_writers),
    "sequences": buffer_case(None, write_step, partial(pt.StepWriter, sequences=SEQUENCES)),
    "vector": buffer_case(
        pt.PSER(), write_vector_step, partial(pt.StepWriter, n_step=RENAMED, num_envs=2)
    ),
    "next_step": env_case("next_step", pt.PSER(), n_step=N_STEP),
    "same_step": env_case("same_step", n_step=N_STEP, sequences=pt.Sequences(3, overlap=1)),
    "disabled": env_case("disabled", n_step=N_STEP),
}


# Recorders


def recorded_buffer():
    return buffer_case()[0](recorder=pt.Recorder(every=4, true_errors=true_errors))


def go_on_recording(buffer):
    buffer.recorder.connect(true_errors=true_errors)
    return go_on(buffer, add)


# Stored both as a checkpoint and as a pickle.
BUFFERS = {
    **{name: buffer_case(scheme) for name, scheme in SCHEMES.items()},
    **STORAGE,
    **WRITERS,
    "recorded": (recorded_buffer, go_on_recording),
}


# What only pickle stores


def play_sampler(sampler, start=STORED_AT, stop=END):
    drawn = []
    for t in range(start, stop):
        slot, draw = sampler.add(error_of(t)).slot, sampler.sample(3)
        sampler.update(draw.ids, error_of(t + draw.slots))
        drawn.append([plain(slot), plain(draw)])
    return drawn


def played_sampler(scheme, **options):
    sampler = pt.Sampler(CAPACITY, scheme, seed=0, **options)
    play_sampler(sampler, 0, STORED_AT)
    return sampler


def filled_tree():
    tree = pt.SumTree(40)
    tree.set(np.arange(0, 40, 3), abs(error_of(np.arange(14))))
    return tree


def go_on_with_tree(tree):
    before = tree.get(np.arange(40))
    tree.set([1, 3], [0.25, 0.0])
    return plain([before, tree.total, tree.min, tree.max, tree.find(np.linspace(0, 9, 10))])


def writer_case(name, writer):
    make, go_on_with_buffer = WRITERS[name]
    return lambda: make().writers[writer], lambda found: go_on_with_buffer(found.buffer)


def values():
    sampler = pt.Sampler(4, seed=0)
    parts = [*MIXED, pt.Disk("replay", flush_every=60), RENAMED, SEQUENCES]
    results = [sampler.add(), sampler.sample(2), BUFFERS["rank"][0]().sample(2)]
    return [*SCHEMES.values(), *parts, *results, pt.BatchPlan(0.5)]


def described(value):
    if isinstance(value, pt.Batch):
        return plain([value.data, value.ids, value.weights, value.probabilities])
    return plain(value)


PICKLES = {
    "sampler": (partial(played_sampler, SCHEMES["proportional"]), play_sampler),
    "sampler_rank": (partial(played_sampler, SCHEMES["rank"]), play_sampler),
    "sampler_own": (partial(played_sampler, SCHEMES["own_clashing"]), play_sampler),
    "sampler_recorded": (
        lambda: played_sampler(pt.DictPriority(), recorder=pt.Recorder(every=4)),
        lambda sampler: [play_sampler(sampler), plain(sampler.recorder.batches())],
    ),
    "sum_tree": (filled_tree, go_on_with_tree),
    "recorder": (lambda: recorded_buffer().recorder, recorded),
    "step_writer": writer_case("sequences", "StepWriter"),
    "env_writer": writer_case("next_step", "EnvWriter"),
    "laber": (
        lambda: pt.LaBER(BUFFERS["uniform"][0](), true_errors, 2),
        lambda laber: described(laber.sample(4)),
    ),
    "values": (values, lambda found: [described(value) for value in found]),
}


# Studies

STUDY = """seeds = 2
recorder = { enabled = false }
workload = { type = "tests.compatibility.own:train", episodes = 3, fade = 0.5 }
grid.task = ["near", "far"]

[[arms]]
scheme = "Uniform"

[[arms]]
name = "clashing"
scheme = { type = "tests.compatibility.own:Clashing", fade = 0.8, signals = 3 }
"""


def study_tables(results):
    runs = results.table("runs").drop(columns=["error", "ess_fraction", "weight_mean"])
    runs = runs.drop(columns=["fade"] if "own_fade" in runs else []).rename(columns=as_stored)
    return plain({"runs": runs.astype(object).where(runs.notna(), None)})


# Stable-Baselines3

AGENTS = {
    "dqn": {"scheme": pt.LAP(kappa=0.5, beta=ANNEALED), "n_steps": 3},
    "dqn_laber": {"laber": 2},
}


def trained_agent(name):
    from pertools.integrations.sb3 import PrioritizedDQN

    sizes = {"buffer_size": 32, "learning_starts": 16, "batch_size": 4}
    network = {"policy_kwargs": {"net_arch": [4]}, "device": "cpu"}
    model = PrioritizedDQN("MlpPolicy", "CartPole-v1", seed=0, **sizes, **network, **AGENTS[name])
    return model.learn(48)


def go_on_with_agent(model):
    items = model.buffer.at(slice(None))
    found = {"scheme": plain(model.scheme), "rewards": plain(items["reward"])}
    found["errors"] = plain(model.td_errors(items))
    return found | {"drawn": [replay(model.buffer, t) for t in range(4)]}


def write(folder):
    folder.mkdir()
    continuations = {}
    for name, (make, go_on_with) in (BUFFERS | PICKLES).items():
        made = make()
        if name in BUFFERS:
            made.save(folder / f"{name}.checkpoint")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(made))
        continuations[name] = go_on_with(made)
    for path in [*folder.glob("*recorded.*")]:  # A recorder's counters are mostly zeros.
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        path.unlink()

    BUFFERS["mixed"][0](storage=[*MIXED, pt.Disk(folder / "mixed.disk")]).close()
    BUFFERS["next_step"][0](storage=pt.Disk(folder / "next_step.disk")).close()

    priorities = BUFFERS["rank"][0]().priorities
    priorities.write(folder / "priorities.csv")
    priorities.write(folder / "priorities.txt", by="position")

    (folder / "study.toml").write_text(STUDY)
    results = pt.study.run(folder / "study.toml", folder / "results", report=False)
    continuations["study"] = study_tables(results)

    for name in AGENTS:
        model = trained_agent(name)
        model.save(folder / f"{name}.zip")
        model.save_replay_buffer(folder / f"{name}.pkl")
        continuations[name] = go_on_with_agent(model)

    for name, content in (("continuations", continuations), ("names", names.describe())):
        rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
