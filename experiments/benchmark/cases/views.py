"""Windows, n-step returns and hindsight, shaped as they are drawn.

There are 2^20 steps from 8 environments, in episodes of 50 steps. Ours lie interleaved, as
a writer stores them, and each of our cycles is prioritized and has its update. TorchRL's has too;
it gets each environment's steps in a row, and caches its episodes' ends. Stable-Baselines3's draws
are uniform and have no update. Windows are whole, so those of 64 go on over an episode's end, and
TorchRL is then told of no end. Hindsight relabels 80% of the rows, with goals of 3 numbers.

Two more races show whether cost follows the work: hindsight on episodes of up to 100,000 steps,
 and `add` to a full buffer of one endless episode at a horizon of 10,000 against 1.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil

import pertools as pt
from experiments.benchmark.contestants import BareGather, Contestant, Ours
from experiments.benchmark.table import OURS, Medians, Rows, Target, paired_ratio, row, timed
from experiments.benchmark.timing import Task, apart
from experiments.benchmark.work import ALPHA, BETA, STANDARD, lognormal

NEEDS = ("torchrl", "stable_baselines3")
CAPACITY, ENVS, LENGTH, GAMMA = STANDARD.capacity, 8, 50, 0.99
LONGER = (1000, 100_000)
TIMES = CAPACITY // ENVS
WINDOWS = {"256 windows of 4": (256, 4), "16 windows of 64": (16, 64)}
N_STEP, HINDSIGHT, PEER = "256 three-step returns", "256 hindsight steps", "peer"
BY_LENGTH = "256 hindsight steps, by episode length"
BY_HORIZON = "add, by horizon"


def ends_of(length: int) -> Any:
    """By time and environment."""
    return np.repeat(np.arange(TIMES)[:, None] % length == length - 1, ENVS, 1)


def with_goals(steps: dict[str, Any]) -> dict[str, Any]:
    """The same bytes, with the last six numbers of each observation as goals."""
    parts = {
        "observation": slice(11),
        "achieved_goal": slice(11, 14),
        "desired_goal": slice(14, 17),
    }
    split = {k: {name: steps[k][:, at] for name, at in parts.items()} for k in ("obs", "next_obs")}
    return steps | split


def reward_of(achieved: Any, desired: Any) -> Any:
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


class Viewed(Contestant):
    def __init__(self, length: int, episodes: pt.Episodes, view: Any) -> None:
        self.buffer, self.view = pt.ReplayBuffer(CAPACITY, seed=0, episodes=episodes), view
        ids, ends = [], ends_of(length).reshape(-1)
        for part, done in zip(STANDARD.parts(), np.split(ends, CAPACITY // 2**16), strict=True):
            steps = with_goals(part) if type(view) is pt.Hindsight else part
            steps["done"], none = done.astype(np.float32), np.full(len(done), -1)
            ids.append(
                self.buffer.extend(steps, lognormal(1, len(done))[0], follows=none, ends=done)
            )
        every = np.concatenate(ids)
        linked = np.flatnonzero(~ends[:-ENVS] | episodes.across)
        self.buffer.sampler.link(every[linked + ENVS], every[linked])

    def cycler(self, n: int) -> Any:
        buffer, view = self.buffer, self.view
        return lambda errors: buffer.update(buffer.sample(n, view=view).ids, errors)


class TorchRLSlices(Contestant):
    def __init__(self, length: int, width: int) -> None:
        import torch
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, PrioritizedSliceSampler, ReplayBuffer

        self.torch, self.width = torch, width
        keywords = {"slice_len": width, "end_key": "end", "cache_values": True}
        sampler = PrioritizedSliceSampler(CAPACITY, ALPHA, BETA, **keywords)
        self.buffer = ReplayBuffer(storage=LazyTensorStorage(CAPACITY), sampler=sampler)
        ends = ends_of(length).T.copy()
        ends[:, -1] = True
        for part, end in zip(STANDARD.parts(), ends.reshape(-1, 2**16, 1), strict=True):
            indices = self.buffer.extend(TensorDict(part | {"end": end}, [len(end)]))
            self.buffer.update_priority(indices, self.native(lognormal(1, len(end)))[0])

    def native(self, errors: Any) -> Any:
        return self.torch.from_numpy(errors).float().unbind()

    def cycler(self, n: int) -> Any:
        def cycle(errors: Any) -> None:
            _, info = self.buffer.sample(n * self.width, return_info=True)
            index = info["index"][0] if isinstance(info["index"], tuple) else info["index"]
            self.buffer.update_priority(index[:: self.width], errors)

        return cycle


def sb3_task(length: int, hindsight: bool) -> Task:
    """Its arrays are filled at once, as 2^17 calls of `add` would fill them."""
    from gymnasium import spaces
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.buffers import NStepReplayBuffer

    def box(array: Any) -> Any:
        return spaces.Box(0, 1, array.shape[1:])

    def fill(stored: Any, values: Any) -> None:
        for key, array in stored.items() if isinstance(stored, dict) else [(None, stored)]:
            given = values if key is None else values[key]
            array.reshape(-1, *given.shape)[:] = given

    steps: Any = STANDARD.items(2**16)
    if hindsight:
        steps = with_goals(steps)
        space = spaces.Dict({key: box(part) for key, part in steps["obs"].items()})
        env = SimpleNamespace(env_method=lambda _, *goals, indices: [reward_of(*goals[:2])])
        buffer = HerReplayBuffer(CAPACITY, space, box(steps["action"]), env, "cpu", ENVS)
        buffer.ep_start[:] = np.arange(TIMES)[:, None] // length * length
        buffer.ep_length[:] = np.minimum(length, TIMES - buffer.ep_start)
    else:
        shapes = box(steps["obs"]), box(steps["action"])
        buffer = NStepReplayBuffer(CAPACITY, *shapes, "cpu", ENVS, n_steps=3, gamma=GAMMA)
    names = {"observations": "obs", "next_observations": "next_obs", "actions": "action"}
    for theirs, ours in (names | {"rewards": "reward"}).items():
        fill(getattr(buffer, theirs), steps[ours])
    buffer.dones[:], buffer.full = ends_of(length), True
    return Task(lambda _: buffer.sample(256))


def fields(length: int, plain: Ours, gather: BareGather) -> Iterator[tuple[str, dict[str, Task]]]:
    """Each measure with its contestants, which are built only when their turn comes."""
    for name, (n, width) in WINDOWS.items():
        across = width > length
        ours = Viewed(length, pt.Episodes(width, across), pt.Window(width))
        peer = TorchRLSlices(TIMES if across else length, width)
        floor = {"plain": plain.cycle(n), "gather": gather.cycle(n * width)}
        yield name, {OURS: ours.cycle(n), PEER: peer.cycle(n), **floor}
    ours = Viewed(length, pt.Episodes(), pt.NStep(3, GAMMA))
    yield N_STEP, {OURS: ours.cycle(256), PEER: sb3_task(length, False), "plain": plain.cycle(256)}
    ours = Viewed(length, pt.Episodes(), pt.Hindsight(reward_of))
    yield HINDSIGHT, {OURS: ours.cycle(256), PEER: sb3_task(length, True)}


def add_task(horizon: int) -> Task:
    """Each add evicts a step, and lets the one that lies `horizon` back be drawn."""
    buffer = pt.ReplayBuffer(CAPACITY, episodes=pt.Episodes(horizon))
    obs = np.ones((2**16, 17), np.float32)
    steps = {"obs": obs, "reward": obs[:, 0], "next_obs": obs, "done": np.zeros(len(obs), bool)}
    while not buffer.full:
        buffer.extend(steps)
    step = buffer.at(0)
    return Task(lambda _: buffer.add(step))


def growth(rounds: int) -> Rows:
    view = pt.Hindsight(reward_of)
    tasks = {f"{n:,} steps": Viewed(n, pt.Episodes(), view).cycle(256) for n in (LENGTH, *LONGER)}
    yield from timed(BY_LENGTH, tasks, rounds)
    yield from timed(BY_HORIZON, {f"horizon {h:,}": add_task(h) for h in (1, 10_000)}, rounds)


def resident_bytes(episodes: pt.Episodes | None) -> Iterator[float]:
    """What a full buffer of four-byte steps adds to its process, for each step."""
    steps = {"done": np.zeros(4096, np.float32)}
    for capacity in (4096, 4 * CAPACITY):  # The first loads the kernels.
        before = psutil.Process().memory_info().rss
        buffer = pt.ReplayBuffer(capacity, episodes=episodes)
        while not buffer.full:
            buffer.extend(steps)
    yield (psutil.Process().memory_info().rss - before) / capacity


def measure(rounds: int) -> Rows:
    plain, gather = Ours(STANDARD), BareGather(STANDARD)
    for name, tasks in fields(LENGTH, plain, gather):
        yield from timed(name, tasks, rounds)
    yield from growth(rounds)
    for name, episodes in {"plain": None, OURS: pt.Episodes(horizon=64)}.items():
        yield row("memory", name, apart(resident_bytes, episodes), "bytes a step")


def targets(median: Medians) -> Iterator[Target]:
    def lead(*names: str) -> list[float]:
        return [median.ratios(name, PEER, OURS)[0] for name in names]

    def over_floor(name: str) -> float:
        floor = np.add(median.rounds(name, "plain"), median.rounds(name, "gather"))
        return paired_ratio(median.rounds(name, OURS), floor)

    windows = " / ".join(WINDOWS)
    yield Target(f"TorchRL ÷ `Window`, {windows}", lead(*WINDOWS), at_least=15)
    floors = [over_floor(name) for name in WINDOWS]
    yield Target("the same `Window` ÷ (plain cycle + bare gather)", floors, at_most=1.5)
    yield Target("`NStep(3)` as a view ÷ plain", median.ratios(N_STEP, OURS, "plain"), at_most=2)
    yield Target(
        "Stable-Baselines3 ÷ `NStep(3)` / `Hindsight`", lead(N_STEP, HINDSIGHT), at_least=2
    )
    longer = [median.ratios(BY_LENGTH, f"{n:,} steps", f"{LENGTH} steps")[0] for n in LONGER]
    yield Target("`Hindsight`, episodes of 1,000 / 100,000 steps ÷ of 50", longer, at_most=3)
    further = median.ratios(BY_HORIZON, "horizon 10,000", "horizon 1")
    yield Target("`add`, horizon 10,000 ÷ 1", further, at_most=2)
    links = median("memory", OURS) - median("memory", "plain")
    yield Target("bytes a step for the links, at a horizon of 64", [links])
