"""Ready-made `make` functions: our buffer, cpprb, Tianshou and TorchRL.

The peers' classes are factories as they stand, and carry the scheme that they claim as `expect`.
Other settings go through `functools.partial(Cpprb, alpha=0.5)`.
"""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from pertools.auditing.oracle import Floats
from pertools.auditing.probe import Drawn, Make, Subject
from pertools.schemes import Scheme, presets

__all__ = ["Cpprb", "Tianshou", "TorchRL", "pertools_subject"]


def library(name: str) -> Any:
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"this subject needs {package}: pip install {package}") from error


@contextmanager
def _as_global(stream: np.random.BitGenerator) -> Iterator[None]:
    """Seeds a library that draws from NumPy's global state, and leaves that state as it was."""
    legacy: Any = np.random
    previous = legacy.get_bit_generator()
    legacy.set_bit_generator(stream)
    try:
        yield
    finally:
        legacy.set_bit_generator(previous)


class _Pertools:
    def __init__(self, scheme: Scheme, capacity: int, seed: int):
        from pertools.buffer import ReplayBuffer

        # Where a scheme links steps, the items are one long episode.
        self.buffer = ReplayBuffer(capacity, scheme, seed=seed, end_flags={})

    def add(self, tag: int, signals: Any = None, pinned: bool = False) -> None:
        self.buffer.add({"tag": tag}, signals=signals, pinned=pinned)

    def pin(self, handles: Any, pinned: bool) -> None:
        self.buffer.pin(handles, pinned)

    def sample(self, n: int) -> Drawn:
        batch = self.buffer.sample(n)
        return batch.data["tag"], batch.ids, batch.weights

    def update(self, handles: Any, errors: Floats, signals: Any = None) -> None:
        self.buffer.update(handles, errors, signals=signals)


def pertools_subject(scheme: Scheme) -> Make:
    """The `make` for a `ReplayBuffer` that follows `scheme`, which may be your own."""
    if not isinstance(scheme, Scheme):
        raise TypeError(f"scheme must be a scheme, such as Proportional(), not {scheme!r}")
    return partial(_Pertools, scheme)


class Cpprb(Subject):
    """cpprb's PrioritizedReplayBuffer, as a subject of the audit.

    Args:
        capacity: The buffer's size.
        seed: Ignored, since cpprb takes none.
        beta: The β of every `sample`. Default 0.4.
        copy: Copy each batch, which shields those that are kept. Default False.
        **options: Passed to cpprb, such as `alpha` and `eps`.
    """

    expect = presets.cpprb()
    needs = "cpprb"

    def __init__(
        self, capacity: int, seed: int, *, beta: float = 0.4, copy: bool = False, **options: Any
    ):
        self.buffer = library(self.needs).PrioritizedReplayBuffer(
            capacity, {"tag": {"dtype": np.int64}}, **options
        )
        self.beta = beta
        self.copy = copy

    def add(self, tag: int) -> None:
        self.buffer.add(tag=tag)

    def sample(self, n: int) -> Drawn:
        batch = self.buffer.sample(n, beta=self.beta)
        if self.copy:
            batch = {name: values.copy() for name, values in batch.items()}
        return batch["tag"], batch["indexes"], batch["weights"]

    def update(self, handles: Any, errors: Floats) -> None:
        self.buffer.update_priorities(handles, np.abs(errors))


class Tianshou(Subject):
    """Tianshou's PrioritizedReplayBuffer, as a subject of the audit.

    Args:
        capacity: The buffer's size.
        seed: Seeds its draws.
        alpha: The priority exponent. Default 0.6.
        beta: The weights' exponent. Default 0.4.
        **options: Passed to Tianshou.
    """

    expect = presets.tianshou()
    needs = "tianshou.data"

    def __init__(
        self, capacity: int, seed: int, *, alpha: float = 0.6, beta: float = 0.4, **options: Any
    ):
        self.data = library(self.needs)
        self.buffer = self.data.PrioritizedReplayBuffer(capacity, alpha, beta, **options)
        self.stream = np.random.PCG64(seed)

    def add(self, tag: int) -> None:
        self.buffer.add(self.data.Batch(obs=tag, act=0, rew=0.0, terminated=False, truncated=False))

    def sample(self, n: int) -> Drawn:
        with _as_global(self.stream):
            batch, indices = self.buffer.sample(n)
        return batch.obs, indices, batch.weight

    def update(self, handles: Any, errors: Floats) -> None:
        self.buffer.update_weight(handles, errors)


class TorchRL(Subject):
    """TorchRL's ReplayBuffer with a PrioritizedSampler, as a subject of the audit.

    Args:
        capacity: The buffer's size.
        seed: Seeds its draws.
        alpha: The priority exponent. Default 0.6.
        beta: The weights' exponent. Default 0.4.
        **options: Passed to TorchRL.
    """

    expect = presets.torchrl()
    needs = "torchrl.data"

    def __init__(
        self, capacity: int, seed: int, *, alpha: float = 0.6, beta: float = 0.4, **options: Any
    ):
        data = library(self.needs)
        self.torch = library("torch")
        # It would announce each of the audit's storages.
        logging.getLogger("torchrl").setLevel(logging.WARNING)
        self.buffer = data.ReplayBuffer(
            storage=data.LazyTensorStorage(capacity),
            sampler=data.PrioritizedSampler(capacity, alpha, beta, **options),
        )
        self.stream = np.random.PCG64(seed)

    def add(self, tag: int) -> None:
        self.buffer.add(self.torch.tensor(tag))

    def sample(self, n: int) -> Drawn:
        with _as_global(self.stream):
            tags, info = self.buffer.sample(n, return_info=True)
        return tags, info["index"], info["priority_weight"]

    def update(self, handles: Any, errors: Floats) -> None:
        priorities = self.torch.as_tensor(np.abs(errors), dtype=self.buffer.sampler.dtype)
        self.buffer.update_priority(handles, priorities)


PEERS: dict[str, Any] = {"cpprb": Cpprb, "tianshou": Tianshou, "torchrl": TorchRL}
