"""Frozen dataclasses whose fields are declared together with their checks."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

REQUIRED = dataclasses.MISSING  # in place of a default


def store(frozen: object, **checked: object) -> None:
    """Keep checked values on a frozen dataclass, so that 1e3 and 1000 are the same setting."""
    for name, value in checked.items():
        object.__setattr__(frozen, name, value)


def setting(default: Any, check: Callable[..., Any], *limits: Any, **options: Any) -> Any:
    """A field of a `Checked` class, which keeps `check(name, value, *limits, **options)`."""
    return dataclasses.field(default=default, metadata={"check": (check, limits, options)})


@dataclass(frozen=True)
class Checked:
    """Checks each field that is a `setting`. One whose default is None may stay None."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if "check" in field.metadata:
                check, limits, options = field.metadata["check"]
                value = getattr(self, field.name)
                if value is not None or field.default is not None:
                    store(self, **{field.name: check(field.name, value, *limits, **options)})
