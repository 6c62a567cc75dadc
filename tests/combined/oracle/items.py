"""What the oracle stores. Nothing in this folder imports pertools or NumPy."""

from dataclasses import dataclass, field


class Refused(Exception):
    """The specification refuses the call. The argument says why."""


@dataclass(eq=False)
class Item:
    fields: dict  # by dotted name, as numbers and lists
    error: float | None = None
    pinned: bool = False
    doubt: float | None = None  # the signal, once it has been given
    priority: float = 0.0
    replays: int = 0
    draws: int = 0  # of its replays, those in which it was the drawn step
    visited: int = 0  # how many batches had come when it was last drawn or added
    number: int = 0  # how many items came before it
    born: int = 0  # how many batches came before it
    id: int | None = None  # opaque, so it is learnt from the buffer
    is_stored: bool = False
    holder: "Item | None" = field(default=None, repr=False)  # itself, or the one it overwrote
    ends: bool = False
    earlier: "Item | None" = field(default=None, repr=False)
    later: "Item | None" = field(default=None, repr=False)

    @property
    def tag(self):
        return tag_of(self.fields)


def tag_of(fields):
    """Each step has its own, and a sequence goes by that of its first step."""
    return fields["tag"][0] if isinstance(fields["tag"], list) else fields["tag"]
