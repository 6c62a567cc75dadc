"""What the runner asks of a workload."""

import dataclasses
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from pertools.schemes import LearnerLoss, Scheme
from pertools.study.settings import BufferSettings, Labels, field_names
from pertools.study.trial import Trial
from pertools.support.frozen import Checked

# A slot's record, its share of the trees, and the recorder's working copies.
BYTES_PER_SLOT = 160


@dataclass(frozen=True, kw_only=True)
class Workload(Checked):
    """A frozen set of settings that can run one trial. A subclass's fields are its settings.

    Attributes:
        kind: Its `type` in a study file.
        labels: The defaults of `[report]`.
        packages: Those whose versions are stored with a run that has imported them.
        question: What it asks of a scheme, for its row of the scorecard.
    """

    kind: ClassVar[str]
    labels: ClassVar[Labels] = Labels()
    packages: ClassVar[tuple[str, ...]] = ()
    question: ClassVar[str] = ""

    def run(self, trial: Trial) -> Any:
        """The score, or a dict of `score`, perhaps `converged`, and any extras, of one `trial`."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        """What the report and `study.json` call it."""
        return self.kind

    @property
    def fresh_every(self) -> int:
        """The `refresh_every` of the control with fresh priorities; 0 if it has no true errors."""
        return 0

    def settings(self) -> dict[str, Any]:
        """Each setting's value, defaults included. They become columns of the tables."""
        return {name: getattr(self, name) for name in field_names(self)}

    def settings_known(self) -> list[str]:
        """The names that an arm, a task, the grid or `[tune]` may set."""
        return list(self.settings())

    def changed(self, settings: dict[str, Any]) -> Self:
        """A checked copy with these `settings`, by names of `settings_known`."""
        return dataclasses.replace(self, **settings)

    def identity(self) -> dict[str, Any]:
        """All that decides a run's results, as plain data."""
        return {"type": self.name, **self.settings()}

    def default_capacity(self) -> int | None:
        """The capacity where `[buffer]` has none, or None if the run names its own."""
        return None

    def check(self, scheme: Scheme, buffer: BufferSettings) -> None:
        """Refuse, before any run, what could not work under an arm's `scheme` and `buffer`."""

    def sizes(self, buffer: BufferSettings) -> dict[str, int]:
        """The bytes that each large part of a run with this `buffer` takes, by its name."""
        return buffer_sizes(buffer, item_bytes=0, batch_size=0)


def buffer_sizes(buffer: BufferSettings, *, item_bytes: int, batch_size: int) -> dict[str, int]:
    capacity = buffer.capacity or 0
    return {
        f"a capacity of {capacity:,}": capacity * (BYTES_PER_SLOT + item_bytes),
        # A batch is copied a few times on its way through a learner.
        f"a batch_size of {batch_size:,}": batch_size * (BYTES_PER_SLOT + 8 * item_bytes),
    }


def check_enough(scheme: Scheme, buffer: BufferSettings, *, items: int, batch_size: int) -> None:
    """Refuse a run that could never draw a batch, for a workload that adds `items` in all."""
    stored = min(buffer.capacity or items, items)
    if buffer.min_size > stored:
        raise ValueError(f"min_size is {buffer.min_size:,}, but only {stored:,} items get stored")
    if scheme.draw == "without_replacement" and batch_size > stored:
        raise ValueError(
            f"a batch_size of {batch_size:,} cannot be drawn without replacement "
            f"from {stored:,} items"
        )


def check_no_target_needed(scheme: Scheme) -> None:
    """For a workload whose learner has no target network."""
    if LearnerLoss.of(scheme).reducible:
        raise ValueError(
            f"{type(scheme).__name__} needs the loss under a target network, and this workload has "
            "none: use the dqn or sb3 workload"
        )


def enough_items(trial: Trial, batch_size: int) -> int:
    """How many items a workload that fills as it learns must add before its first batch."""
    distinct = trial.scheme.draw == "without_replacement"
    return max(trial.min_size, batch_size if distinct else 1)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Much training code draws from the global generators: seed them, and put them back after."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.manual_seed(seed)
        yield
