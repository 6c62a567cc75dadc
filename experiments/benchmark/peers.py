"""Other libraries, each through its public interface and in the fastest way that it documents."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from experiments.benchmark.contestants import BareGather, Contestant, NumPyUniform
from experiments.benchmark.work import ALPHA, BETA, Work, lognormal


class Cpprb(Contestant):
    def __init__(self, work: Work) -> None:
        import cpprb

        self.item = work.item()
        fields = {k: {"shape": v.shape or 1, "dtype": v.dtype} for k, v in self.item.items()}
        self.buffer = cpprb.PrioritizedReplayBuffer(work.capacity, fields, alpha=ALPHA)
        for part in work.parts():
            self.buffer.add(**part, priorities=lognormal(1, len(part["done"]))[0])

    def cycler(self, n: int) -> Callable[[Any], object]:
        buffer = self.buffer
        return lambda errors: buffer.update_priorities(buffer.sample(n, BETA)["indexes"], errors)

    def adder(self) -> Callable[[Any], object]:
        return lambda item: self.buffer.add(**item)


class Tianshou(Contestant):
    def __init__(self, work: Work) -> None:
        from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer

        def renamed(items: dict[str, Any]) -> dict[str, Any]:
            ended = items["done"] != 0
            fields = {"obs": items["obs"], "act": items["action"], "rew": items["reward"]}
            return fields | {"terminated": ended, "truncated": ended, "obs_next": items["next_obs"]}

        self.item = Batch(renamed(work.item()))
        self.buffer = PrioritizedReplayBuffer(work.capacity, ALPHA, BETA)
        for part in work.parts():
            source = ReplayBuffer.from_data(**renamed(part), done=part["done"] != 0)
            indices = self.buffer.update(source)
            self.buffer.update_weight(indices, lognormal(1, len(indices))[0])

    def cycler(self, n: int) -> Callable[[Any], object]:
        buffer = self.buffer
        return lambda errors: buffer.update_weight(buffer.sample(n)[1], errors)

    def adder(self) -> Callable[[Any], object]:
        return self.buffer.add


class TorchRL(Contestant):
    def __init__(self, work: Work) -> None:
        import torch
        from tensordict import TensorDict
        from torchrl._torchrl import SumSegmentTreeFp32  # noqa: F401  (fails without the C++ tree)
        from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

        self.torch = torch
        self.item = TensorDict({k: torch.as_tensor(v) for k, v in work.item().items()}, [])
        storage = LazyTensorStorage(work.capacity)
        self.buffer = PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=storage)
        for part in work.parts():
            n = len(part["done"])
            indices = self.buffer.extend(TensorDict(part, [n]))
            self.buffer.update_priority(indices, self.native(lognormal(1, n))[0])

    def native(self, errors: Any) -> Sequence[Any]:
        return self.torch.from_numpy(errors).float().unbind()

    def cycler(self, n: int) -> Callable[[Any], object]:
        def cycle(errors: Any) -> None:
            _, info = self.buffer.sample(n, return_info=True)
            self.buffer.update_priority(info["index"], errors)

        return cycle

    def adder(self) -> Callable[[Any], object]:
        return self.buffer.add


class Flashbax(Contestant):
    """Every call is jitted, and the state is donated so that it changes in place."""

    def __init__(self, work: Work) -> None:
        import flashbax
        import jax

        self.jax, self.key = jax, jax.random.key(0)
        self.make = partial(
            flashbax.make_prioritised_item_buffer, work.capacity, 1, priority_exponent=ALPHA
        )
        self.item = jax.device_put(work.item())
        buffer = self.make(1, add_batches=True)
        extend = jax.jit(buffer.add, donate_argnums=0)
        update = jax.jit(buffer.set_priorities, donate_argnums=0)
        self.state = buffer.init(self.item)
        for number, part in enumerate(work.parts()):
            n = len(part["done"])
            self.state = extend(self.state, part)
            self.state = update(self.state, number * n + np.arange(n), lognormal(1, n)[0])

    def native(self, errors: Any) -> Sequence[Any]:
        return self.jax.block_until_ready(self.jax.device_put(list(errors.astype(np.float32))))

    def wait(self) -> None:
        self.jax.block_until_ready(self.state)

    def cycler(self, n: int) -> Callable[[Any], object]:
        buffer, jax = self.make(n), self.jax

        @jax.jit
        def sample(state: Any, key: Any) -> Any:
            key, used = jax.random.split(key)
            batch = buffer.sample(state, used)
            weights = batch.probabilities**-BETA
            return key, batch.experience, batch.indices, weights / weights.max()

        update = jax.jit(buffer.set_priorities, donate_argnums=0)

        def cycle(errors: Any) -> None:
            self.key, _, indices, _ = sample(self.state, self.key)
            self.state = update(self.state, indices, errors)

        return cycle

    def adder(self) -> Callable[[Any], object]:
        add = self.jax.jit(self.make(1).add, donate_argnums=0)

        def step(item: Any) -> None:
            self.state = add(self.state, item)

        return step


PEERS: dict[str, Callable[[Work], Contestant]] = {
    "cpprb": Cpprb,
    "Tianshou": Tianshou,
    "TorchRL": TorchRL,
    "Flashbax": Flashbax,
}
NUMPY, FLOOR = "NumPy uniform", "bare gather"


def rivals() -> dict[str, Callable[[Work], Contestant]]:
    """The peers that are installed, and the two that only sample."""
    present = {name: make for name, make in PEERS.items() if find_spec(name.lower())}
    return {**present, NUMPY: NumPyUniform, FLOOR: BareGather}
