"""Stores what version 0.2 added or changed: `python -m tests.compatibility.frozen_0_2 FOLDER`.

`release_0.2/` was written by version 0.2.0 (commit 9774c21) and never changes. Each case is a
function that makes an object and one that goes on using it, without drawing: a later release may
draw otherwise. `continuations.json` has what the second gave for the object that was never stored.
"""

import contextlib
import gzip
import json
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import pertools as pt
from docs import reference
from pertools import record
from tests.compatibility import frozen, names, own, own_0_2
from tests.compatibility.frozen import plain
from tests.compatibility.own import error_of

CAPACITY, STORED_AT, END = 12, 20, 26
WINDOW, N_STEP = pt.Window(3, before=1), pt.NStep(3, 0.5)


def on_host(data):
    if isinstance(data, dict):
        return {name: on_host(part) for name, part in data.items()}
    if isinstance(data, tuple):
        return tuple(map(on_host, data))
    return data.numpy() if hasattr(data, "numpy") else data


def contents(buffer, views):
    found = {"scheme": plain(buffer.scheme), "stored": plain(buffer.snapshot())}
    found["items"] = plain(on_host(buffer.get(buffer.ids())))
    return found | {"views": [plain(on_host(buffer.get(buffer.ids(), view=v))) for v in views]}


def go_on(buffer, step, views=()):
    found = {"at_first": contents(buffer, views)}
    if buffer.recorder is not None:
        found["batches"] = plain(buffer.recorder.batches())
        found["groups"] = plain(buffer.recorder.groups().query(f"step < {STORED_AT - 4}"))
    for t in range(STORED_AT, END):
        step(buffer, t)
        buffer.update(buffer.ids([-1, 2]), error_of([t, t + 5]) * 9)
    return found | {"later": contents(buffer, views)}


def case(scheme, step, views=(), prepare=None, signals=False, **options):
    def make(**more):
        buffer = pt.ReplayBuffer(CAPACITY, scheme, seed=0, **options | more)
        if prepare:
            prepare(buffer)
        for t in range(STORED_AT):
            step(buffer, t)
            if buffer.sampler.drawable:
                ids = buffer.sample(3).ids
                given = {"std": ids % 3 + 0.5} if signals else None
                buffer.update(ids, error_of(t + np.arange(3)), signals=given)
        return buffer

    return make, partial(go_on, step=step, views=views)


def transition(t):
    step = {"t": t, "obs": t, "reward": t / 4, "next_obs": t + 1}
    return step | {"terminated": t % 9 == 8, "truncated": t == 13}


def add(buffer, t):
    buffer.add(transition(t), error_of(t) if t % 3 else None)


def add_with_signal(buffer, t):
    buffer.add(transition(t), error_of(t), signals={"std": t / 8} if t % 2 else None)


def add_and_pin(buffer, t):
    buffer.add(transition(t), error_of(t), pinned=t in (1, 15))
    if t == 17:
        buffer.remove(buffer.ids([3]))


def add_unmarked(buffer, t):
    buffer.add({"t": t, "masks": float(t % 5 != 4), "episode_index": t // 7})
    if t % 7 == 6:
        buffer.end_episode()


def add_tuple(buffer, t):
    buffer.add((t, t / 4, t + 1, t % 6 == 5))


def add_row(buffer, t):
    row = pd.Series({"x": t * 1.0, "y": -t * 1.0})
    buffer.add({"t": t, "row": row[::-1] if t % 2 else row})


def add_goal(buffer, t):
    obs, next_obs = ({"achieved_goal": at, "desired_goal": 99} for at in (t, t + 1))
    buffer.add({"obs": obs, "reward": -1.0, "next_obs": next_obs, "truncated": t % 6 == 5})


def write_two(buffer, t):
    obs = np.array([t, 100 + t])
    step = {"obs": obs, "reward": obs / 4, "next_obs": obs + 1, "terminated": obs % 8 == 3}
    signals = {"std": obs / 50} if t % 2 else None
    buffer.writers["StepWriter"].add(step, error_of(obs), signals=signals, pinned=t == 19)


def write_with_piece(buffer, t):
    buffer.writers["StepWriter"].add(transition(t) | {"next_piece": t % 7})


def write_env(buffer, t, **extra):
    writer, obs = buffer.writers["EnvWriter"], np.array([[t], [100 + t]], np.float32)
    if t == 0:
        writer.reset(obs - 1)
    terminated, truncated = np.array([t % 8 == 7, False]), np.array([False, t % 5 == 4])
    extra = {name: np.array(values) for name, values in extra.items()}
    if "signals" in extra and not pt.__version__.startswith("0.2"):  # It is an argument now.
        extra["own_signals"] = extra.pop("signals")
    writer.step(np.array([t % 2, 1]), obs, obs[:, 0] / 4, terminated, truncated, {}, **extra)


def step_writer(*shapes, **options):
    return lambda buffer: pt.StepWriter(buffer, *shapes, **options)


def env_writer(*shapes):
    return lambda buffer: pt.EnvWriter(buffer, None, *shapes, num_envs=2, autoreset="next_step")


def recorded_buffer(**options):
    recorder = pt.Recorder(every=4, by={"even": own_0_2.is_even, "end": "terminated"}, **options)
    return case(pt.Proportional(), add)[0](recorder=recorder)


LINKED = {"episodes": pt.Episodes()}
BOTH = (WINDOW, N_STEP)
FINAL_GOAL = pt.Hindsight(own_0_2.reached, share=1, goal="final")
# Stored both as a checkpoint and as a pickle.
BUFFERS = {
    "plain": case(pt.Proportional(), add),
    "episodes": case(pt.Proportional(), add, BOTH, **LINKED),
    "horizon": case(pt.RankBased(), add, [WINDOW], episodes=pt.Episodes(3)),
    "across": case(pt.Uniform(), add, [WINDOW], episodes=pt.Episodes(4, across=True)),
    "horizon_lowest": case(pt.DictPriority(), add, [WINDOW], episodes=pt.Episodes(2)),
    "pser": case(pt.PSER(), add),
    "pser_episodes": case(pt.PSER(), add, BOTH, **LINKED),
    "pser_across": case(pt.PSER(), add, [WINDOW], episodes=pt.Episodes(2, across=True)),
    "unmarked": case(pt.Proportional(), add_unmarked, [WINDOW], **LINKED),
    "tuples": case(pt.Uniform(), add_tuple, [WINDOW], end_flags={"3": "done"}, **LINKED),
    "goals": case(pt.Uniform(), add_goal, [FINAL_GOAL], **LINKED),
    "signals": case(own_0_2.Uncertain(), add_with_signal, signals=True),
    "fade_by_adds": case(pt.Proportional(fade=pt.Fade(3)), add),
    "fade_by_samples": case(pt.Uniform(fade=pt.Fade(0.01, "sample")), add),
    "own_clashing": case(own.Clashing(own_fade=0.8, own_signals=3), add),
    "pins": case(pt.Proportional(), add_and_pin, BOTH, **LINKED),
    "pins_lowest": case(pt.DictPriority(), add_and_pin),
    "labels": case(pt.Uniform(), add_row),
    "device": case(pt.Proportional(), add, BOTH, storage=pt.Device("cpu"), **LINKED),
    "linked_writer": case(pt.PSER(), write_two, BOTH, step_writer(num_envs=2), **LINKED),
    "writer_options": case(
        own_0_2.Uncertain(), write_two, (), step_writer(N_STEP, num_envs=2), signals=True
    ),
    "next_piece": case(pt.Uniform(), write_with_piece, (), step_writer(N_STEP)),
    "env_episodes": case(
        pt.Uniform(), partial(write_env, terminal=[1, 0]), BOTH, env_writer(), **LINKED
    ),
    "env_sequences": case(pt.Uniform(), write_env, (), env_writer(N_STEP, pt.Sequences(3, 1))),
    "env_signals_field": case(
        pt.Uniform(), partial(write_env, signals=[0.5, 2.0]), (), env_writer(N_STEP)
    ),
    "recorded": (recorded_buffer, partial(go_on, step=add)),
}


def mix_case(first, second):
    def make():
        parts = {"demos": BUFFERS[first][0](), "online": case(second, add)[0]()}
        mix = pt.Mix(parts, {"demos": 0.25, "online": 0.75}, seed=0)
        mix.update(mix.sample(8).ids, error_of(np.arange(8)))
        return mix

    def go_on_with_mix(mix):
        parts = {name: go_on(part, add) for name, part in mix.buffers.items()}
        return {"shares": dict(mix.shares), "parts": parts}

    return make, go_on_with_mix


MIXES = {
    "mix": mix_case("pins", pt.RankBased()),
    "mix_disagreeing": mix_case("plain", pt.Proportional(normalize="none")),
}


def played_sampler():
    sampler = pt.Sampler(CAPACITY, pt.PSER(), seed=0, episodes=pt.Episodes(2))
    sampler.extend(STORED_AT, error_of(np.arange(STORED_AT)), ends=np.arange(STORED_AT) % 7 == 6)
    sampler.pin(sampler.ids([2]))
    return sampler


def go_on_with_sampler(sampler):
    first = plain(sampler.columns())
    sampler.update(sampler.extend(3).id, [0.5, 9.0, 30.0])
    return [first, plain(sampler.columns())]


def values():
    views = [WINDOW, N_STEP, FINAL_GOAL, pt.Episodes(3, across=True), pt.Sequences(4, 2)]
    return [*views, pt.Fade(3, "sample"), pt.LearnerLoss(kappa=2), pt.Device("cpu")]


def go_on_with_values(found):
    return [{k: v for k, v in plain(value).items() if not callable(v)} for value in found]


def linked_writer():
    return BUFFERS["linked_writer"][0]().writers["StepWriter"]


PICKLES = {
    "sampler": (played_sampler, go_on_with_sampler),
    "writer": (linked_writer, lambda writer: BUFFERS["linked_writer"][1](writer.buffer)),
    "values": (values, go_on_with_values),
}

STUDY = """seeds = 2
arms = ["Uniform", { scheme = "Proportional", fade = { type = "Fade", half_life = 50 } }]
workload = { type = "cliffwalk", batch_size = 4 }
recorder = { enabled = false }

[[tasks]]
name = "short"
states = 3
range = [200, 0]

[[tasks]]
name = "long"
states = 4

[tune]
seeds = 2
step_size = [0.5, 1]
"""


def study_tables(results):
    tables = {name: results.table(name) for name in ("runs", "tuning")}
    return plain({name: t.astype(object).where(t.notna(), None) for name, t in tables.items()})


def recording_tables(folder):
    return {name: plain(record.load(folder)[name]) for name in ("batches", "groups")}


# Stable-Baselines3: the class, the environment and further keywords.
AGENTS = {
    "dqn": ("PrioritizedDQN", "CartPole-v1", {"scheme": pt.LAP(beta=frozen.ANNEALED)}),
    "sac": ("PrioritizedSAC", "Pendulum-v1", {"n_steps": 3}),
    "td3": ("PrioritizedTD3", "Pendulum-v1", {"scheme": pt.PSER()}),
    "ddpg": ("PrioritizedDDPG", "Pendulum-v1", {"storage": pt.Disk("ddpg.disk")}),
    "her": ("PrioritizedDQN", None, {}),
}


def agent_class_and_env(name):
    import gymnasium
    from stable_baselines3.common.envs import BitFlippingEnv

    from pertools.integrations import sb3

    kind, env, _ = AGENTS[name]
    return getattr(sb3, kind), gymnasium.make(env) if env else BitFlippingEnv(4, max_steps=5)


def trained_agent(name):
    from stable_baselines3 import HerReplayBuffer

    kind, env = agent_class_and_env(name)
    settings = {"buffer_size": 32, "learning_starts": 16, "batch_size": 4, "device": "cpu"}
    settings |= {"policy_kwargs": {"net_arch": [4]}, "seed": 0, **AGENTS[name][2]}
    if name == "her":
        return kind("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **settings).learn(
            48
        )
    return kind("MlpPolicy", env, **settings).learn(48)


def go_on_with_agent(model):
    found = contents(model.buffer, [WINDOW] if model.buffer.sampler.episodes else [])
    weights = [part.flatten()[:2].tolist() for part in model.policy.state_dict().values()]
    return found | {"progress": list(model.buffer.sampler.progress), "weights": weights}


def public_names():
    names.MODULES = {topic.module: [] for topic in reference.TOPICS}
    for topic in reference.TOPICS:
        names.MODULES[topic.module] += reference.names_of(topic)

    return names.describe()


def write_agents(folder, continuations):

    with contextlib.chdir(folder):
        for name in AGENTS:
            model = trained_agent(name)
            model.save(f"{name}.zip")
            model.save_replay_buffer(f"{name}.pkl")
            continuations[name] = go_on_with_agent(model)
            model.buffer.close()


def write(folder):
    folder.mkdir()
    continuations = {}
    for name, (make, go_on_with) in (BUFFERS | MIXES | PICKLES).items():
        made = make()
        if name not in PICKLES:
            made.save(folder / f"{name}.checkpoint")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(made))
        continuations[name] = go_on_with(made)
    for path in [*folder.glob("recorded.*")]:  # A recorder's counters are mostly zeros.
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        path.unlink()
    for name in ("pins", "linked_writer"):
        BUFFERS[name][0](storage=pt.Disk(folder / f"{name}.disk")).close()

    recorded = recorded_buffer(folder=folder / "recording")
    recorded.recorder.flush()
    del recorded
    continuations["recording"] = recording_tables(folder / "recording")

    (folder / "study.toml").write_text(STUDY)
    results = pt.study.run(folder / "study.toml", folder / "results", report=False)
    continuations["study"] = study_tables(results)
    write_agents(folder, continuations)

    for name, content in (("continuations", continuations), ("names", public_names())):
        rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
