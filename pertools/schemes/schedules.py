"""Values that move with the number of `sample` calls."""

from dataclasses import dataclass

from pertools.support.checks import real_number, whole_number


@dataclass(frozen=True)
class Schedule:
    """Base of schedules: a frozen dataclass that is called with the count of earlier samples."""

    def __call__(self, step: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(step)")


@dataclass(frozen=True)
class Linear(Schedule):
    """`start` on the first `sample`, `end` after `steps` of them, and `end` from then on.

    With `jumps` it moves in that many equal jumps instead of once a call.
    """

    start: float
    end: float
    steps: int
    jumps: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", real_number("start", self.start))
        object.__setattr__(self, "end", real_number("end", self.end))
        object.__setattr__(self, "steps", whole_number("steps", self.steps, 1))
        if self.jumps is not None:
            object.__setattr__(self, "jumps", whole_number("jumps", self.jumps, 1))

    def __call__(self, step: int) -> float:
        if step >= self.steps:
            return self.end
        if self.jumps is None:
            return self.start + (self.end - self.start) * (step / self.steps)
        return self.start + (self.end - self.start) * (step * self.jumps // self.steps / self.jumps)
