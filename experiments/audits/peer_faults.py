"""Confirms each fault that the manual names in another library, with that library alone.

python -m experiments.audits.peer_faults > experiments/results/audit_faults.txt

It needs the environment of experiments/benchmark/run, and imports nothing from pertools.
"""

import logging
from collections.abc import Callable
from typing import Any

import cpprb
import flashbax
import jax
import numpy as np
import tianshou.data
import torch
import torchrl.data
from tensordict import TensorDict
from torchrl.envs import MultiStepTransform
from torchrl.objectives.value import TD0Estimator

MILLION = 2**20
MASSES = np.where(np.random.default_rng(0).random(MILLION) < 0.5, 0.02, 1.0)


def _starved(sample: Callable[[int], Any]) -> str:
    seen = np.zeros(MILLION, bool)
    for _ in range(16 * MILLION // 4096):
        seen[np.asarray(sample(4096))] = True
    unseen = ~seen[MILLION // 2 :][MASSES[MILLION // 2 :] < 1]
    due = np.exp(-16 * 0.02 / MASSES.mean())
    return f"{unseen.mean():.1%} of the newer small items are never drawn; {due:.1%} is right"


def cpprb_starves_small_items() -> str:
    buffer = cpprb.PrioritizedReplayBuffer(MILLION, {"x": {}}, alpha=1, eps=0)
    buffer.add(x=np.zeros(MILLION), priorities=MASSES)
    return _starved(lambda n: buffer.sample(n)["indexes"])


def torchrl_starves_small_items() -> str:
    storage = torchrl.data.LazyTensorStorage(MILLION)
    buffer = torchrl.data.PrioritizedReplayBuffer(alpha=1, beta=0, storage=storage)
    buffer.update_priority(buffer.extend(torch.arange(MILLION)), torch.tensor(MASSES).float())
    return _starved(buffer.sample)


def cpprb_overwrites_a_kept_batch() -> str:
    buffer = cpprb.PrioritizedReplayBuffer(1000, {"x": {}})
    buffer.add(x=np.arange(1000))
    kept = buffer.sample(4)["indexes"]
    before = kept.tolist()
    buffer.sample(4)
    return f"the indexes {before} became {kept.tolist()}"


def cpprb_updates_the_next_item() -> str:
    buffer = cpprb.PrioritizedReplayBuffer(2, {"x": {}})
    buffer.add(x=[0, 1, 2])
    buffer.update_priorities([0], [1e9])
    return f"an update for the evicted item 0 favours item {buffer.sample(1)['x'].item():g}"


def tianshou_updates_the_next_item() -> str:
    buffer: Any = tianshou.data.PrioritizedReplayBuffer(2, 0.6, 0.4)
    for x in range(3):
        buffer.add(tianshou.data.Batch(obs=x, act=0, rew=0, terminated=False, truncated=False))
    buffer.update_weight(np.array([0]), np.array([1e9]))
    return f"an update for the evicted item 0 favours item {buffer.sample(1)[0].obs.item()}"


def torchrl_updates_the_next_item() -> str:
    storage = torchrl.data.LazyTensorStorage(2)
    buffer = torchrl.data.PrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage)
    handles = [buffer.add(torch.tensor(x)) for x in range(3)]
    buffer.update_priority(handles[0], 1e9)
    return f"an update for the evicted item 0 favours item {buffer.sample(1).item()}"


def cpprb_loses_next_states_at_a_truncation() -> str:
    fields: dict[str, Any] = {name: {} for name in ("rew", "next_obs", "done")}
    buffer = cpprb.ReplayBuffer(8, fields, Nstep={"size": 3, "rew": "rew", "next": "next_obs"})
    for state in (11, 12, 13, 14):
        buffer.add(rew=0, next_obs=state, done=False)
    buffer.on_episode_end()
    states = buffer.get_all_transitions()["next_obs"].ravel().tolist()
    return f"the next states are {states}; [13, 14, 14, 14] is right"


def cpprb_bootstraps_a_terminal_state() -> str:
    fields: dict[str, Any] = {name: {} for name in ("rew", "next_obs", "done")}
    buffer = cpprb.ReplayBuffer(8, fields, Nstep={"size": 3, "rew": "rew", "next": "next_obs"})
    for state in (11, 12, 13, 14):
        buffer.add(rew=0, next_obs=state, done=state == 14)
    buffer.on_episode_end()
    item = {name: values[1].item() for name, values in buffer.get_all_transitions().items()}
    return f"the item that reaches the terminal state 14 is {item}; done 1 is right"


def torchrl_bootstraps_a_terminal_state() -> str:
    storage = torchrl.data.LazyTensorStorage(8)
    buffer = torchrl.data.ReplayBuffer(storage=storage, transform=MultiStepTransform(3, 0.5))
    ends = torch.arange(6)[:, None] == 2
    after = {"reward": torch.zeros(6, 1), "done": ends, "terminated": ends}
    buffer.extend(TensorDict({"next": after}, [6]))
    estimator = TD0Estimator(gamma=0.5, value_network=None)
    targets = estimator.value_estimate(buffer[:], next_value=torch.ones(3, 1)).ravel().tolist()
    return f"an episode without rewards has the targets {targets}; all 0 is right"


def flashbax_rounds_new_priorities_down() -> str:
    buffer: Any = flashbax.make_prioritised_item_buffer(64, 1, 64, priority_exponent=1)
    state = buffer.add(buffer.init(np.int32(0)), np.int32(0))
    state = buffer.set_priorities(state, np.array([0]), np.array([1.9]))
    batch = buffer.sample(buffer.add(state, np.int32(1)), jax.random.key(0))
    chance = batch.probabilities[batch.experience == 1][0]
    return f"beside a priority of 1.9, a new item has the probability {chance:.3f}; 0.5 is right"


def flashbax_sums_drift() -> str:
    buffer: Any = flashbax.make_prioritised_item_buffer(1000, 1, 1000, priority_exponent=1)
    state = buffer.init(np.int32(0))
    for x in range(1, 6):
        state = buffer.add(state, np.int32(x))
    counts = []
    for priority in (1e-3, 1e5, 1e-3):
        state = buffer.set_priorities(state, np.arange(5), np.full(5, priority))
        counts.append(int((buffer.sample(state, jax.random.key(0)).experience == 0).sum()))
    return f"at priorities of 0.001, 1e5 and 0.001 again, {counts} of 1,000 draws are empty slots"


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    for name, confirm in list(globals().items()):
        if name.startswith(("cpprb_", "tianshou_", "torchrl_", "flashbax_")):
            print(f"{name}: {confirm()}", flush=True)
